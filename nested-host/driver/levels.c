// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * Who has which spare VMPL. The SVSM parks a guest for another at its level, but not while it has an
 * acquired vCPU. So a Linux guest owns its level, and the others take turns at theirs.
 */

#include "internal.h"

#include "call.h"

#include <linux/cleanup.h>
#include <linux/delay.h>
#include <linux/io.h>
#include <linux/mutex.h>

#define LAST_VMPL 3
/* How long a run waits for a level that has an owner, before it tells its caller. */
#define WAIT_MS 100

struct level {
	/* These two are changed under levels_lock. */
	unsigned int guests;
	struct nsvsm_guest *owner;
	/* Shared by the runs that the SVSM makes, and exclusive for a nested run. */
	struct rw_semaphore turn;
	/* The guest whose vCPU stays acquired between its nested runs, until another wants the level. */
	struct nsvsm_guest *holder;
	u64 held_vmsa;
};

#define LEVEL(vmpl) [vmpl] = { .turn = __RWSEM_INITIALIZER(levels[vmpl].turn) }

/* The first is for guests that have no level yet, whose runs the SVSM refuses. */
static struct level levels[LAST_VMPL + 1] = { LEVEL(0), LEVEL(1), LEVEL(2), LEVEL(3) };
static DEFINE_MUTEX(levels_lock);

static int call_for_holder(enum nsvsm_call call, const struct nsvsm_guest *guest, u64 vmsa,
			   struct nsvsm_status *status)
{
	struct nsvsm_registers regs = { .rcx = page_to_phys(guest->context), .rdx = vmsa };

	return nsvsm_svsm_call(call, &regs, status);
}

/* With the turn held exclusively. If the SVSM cannot stop the vCPU, it retires the level and says so to all. */
static void release_holder(struct level *level)
{
	struct nsvsm_status status;

	if (level->holder)
		call_for_holder(NSVSM_CALL_RELEASE_VCPU, level->holder, level->held_vmsa, &status);
	level->holder = NULL;
}

/* Of the levels without an owner, the one with the fewest guests. 0 if there is none. */
static unsigned int choose(void)
{
	unsigned int best = 0;

	for (unsigned int vmpl = snp_vmpl + 1; vmpl <= LAST_VMPL; vmpl++)
		if (!levels[vmpl].owner && (!best || levels[vmpl].guests < levels[best].guests))
			best = vmpl;
	return best;
}

static int own(struct nsvsm_guest *guest)
{
	struct level *level = &levels[guest->vmpl];

	if (level->owner)
		return -EBUSY;
	WRITE_ONCE(level->owner, guest);
	guard(rwsem_write)(&level->turn);
	release_holder(level);
	return 0;
}

/* LAUNCH_START. The SVSM may give another level than we wish for: it has retired that one, or is older. */
int nsvsm_level_start(struct nsvsm_guest *guest, const void *command, size_t size, struct nsvsm_status *status)
{
	unsigned int vmpl;
	int error;

	guard(mutex)(&levels_lock);
	vmpl = choose();
	if (!vmpl && guest->hosted)
		return -EBUSY;
	error = nsvsm_svsm_command_with(NSVSM_CMD_LAUNCH_START, command, size, vmpl, status) ?:
		nsvsm_guest_vmpl(guest, &vmpl, status);
	if (error || !vmpl || vmpl > LAST_VMPL)
		return error ?: -EPROTO;
	guest->vmpl = vmpl;
	levels[vmpl].guests++;
	return guest->hosted ? own(guest) : 0;
}

/* A guest that has no level yet gets one of its own at LAUNCH_START. */
int nsvsm_level_own(struct nsvsm_guest *guest)
{
	guard(mutex)(&levels_lock);
	return guest->vmpl ? own(guest) : 0;
}

/* After the guest has been decommissioned. */
void nsvsm_level_end(struct nsvsm_guest *guest)
{
	struct level *level = &levels[guest->vmpl];

	guard(mutex)(&levels_lock);
	if (guest->vmpl)
		level->guests--;
	if (level->owner == guest)
		WRITE_ONCE(level->owner, NULL);
	guest->vmpl = 0;
}

static bool is_anothers(const struct level *level, const struct nsvsm_guest *guest)
{
	const struct nsvsm_guest *owner = READ_ONCE(level->owner);

	return owner && owner != guest;
}

static int wait_for_owner(void)
{
	msleep_interruptible(WAIT_MS);
	return -EAGAIN;
}

/* RUN_VCPU. Returns -EAGAIN while another guest owns the level. */
int nsvsm_level_run(struct nsvsm_guest *guest, u64 vmsa, void *run_page, struct nsvsm_status *status)
{
	struct level *level = &levels[guest->vmpl];
	int error = down_read_killable(&level->turn);

	if (!error && level->holder) {
		up_read(&level->turn);
		error = down_write_killable(&level->turn);
		if (!error) {
			release_holder(level);
			downgrade_write(&level->turn);
		}
	}
	if (error)
		return error;
	if (is_anothers(level, guest))
		error = -EAGAIN;
	else
		error = nsvsm_svsm_run(page_to_phys(guest->context), vmsa, run_page, status);
	up_read(&level->turn);
	return error == -EAGAIN ? wait_for_owner() : error;
}

/* Has the vCPU acquired until nsvsm_level_leave(). Returns -EAGAIN while another guest owns the level. */
int nsvsm_level_enter(struct nsvsm_guest *guest, u64 vmsa, struct nsvsm_status *status)
{
	struct level *level = &levels[guest->vmpl];
	int error = down_write_killable(&level->turn);

	if (error || level->holder == guest)
		return error;
	release_holder(level);
	error = is_anothers(level, guest) ? -EAGAIN : call_for_holder(NSVSM_CALL_ACQUIRE_VCPU, guest, vmsa, status);
	if (error) {
		up_write(&level->turn);
		return error == -EAGAIN ? wait_for_owner() : error;
	}
	level->holder = guest;
	level->held_vmsa = vmsa;
	return 0;
}

void nsvsm_level_leave(struct nsvsm_guest *guest)
{
	up_write(&levels[guest->vmpl].turn);
}

/* Releases the guest's vCPU, if it is still acquired from its last turn. */
void nsvsm_level_yield(struct nsvsm_guest *guest)
{
	struct level *level = &levels[guest->vmpl];

	guard(rwsem_write)(&level->turn);
	if (level->holder == guest)
		release_holder(level);
}
