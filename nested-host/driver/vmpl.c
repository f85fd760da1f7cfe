// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * Who has which spare VMPL. The SVSM parks a guest for another at its VMPL, but not while it has an
 * acquired vCPU. So a Linux guest owns its VMPL, and the others take turns at theirs.
 */

#include "internal.h"

#include "rmp.h"

#include <linux/cleanup.h>
#include <linux/delay.h>
#include <linux/mutex.h>

/* How long a run waits for a VMPL that has an owner, before it tells its caller. */
#define WAIT_MS 100

struct spare {
	/* These two are changed under spares_lock. */
	unsigned int guests;
	struct nsvsm_guest *owner;
	/* Shared by the time slices of one guest's vCPUs, and exclusive for a change of guest. It is fair. */
	struct rw_semaphore turn;
	/* Whose turn it is, or was last. It is only compared. */
	const struct nsvsm_guest *current_guest;
};

#define SPARE(vmpl) [vmpl] = { .turn = __RWSEM_INITIALIZER(spares[vmpl].turn) }

/* The first stands for no VMPL. A guest that is counted there never runs. */
static struct spare spares[NSVSM_LAST_VMPL + 1] = { SPARE(0), SPARE(1), SPARE(2), SPARE(3) };
static DEFINE_MUTEX(spares_lock);

/* Of the VMPLs without an owner, the one with the fewest guests. 0 if there is none. */
static unsigned int choose(void)
{
	unsigned int best = 0;

	for (unsigned int vmpl = snp_vmpl + 1; vmpl <= NSVSM_LAST_VMPL; vmpl++)
		if (!spares[vmpl].owner && (!best || spares[vmpl].guests < spares[best].guests))
			best = vmpl;
	return best;
}

static int own(struct nsvsm_guest *guest)
{
	struct spare *spare = &spares[guest->vmpl];

	if (spare->owner)
		return -EBUSY;
	WRITE_ONCE(spare->owner, guest);
	/* Waits for the time slices that have begun. */
	guard(rwsem_write)(&spare->turn);
	return 0;
}

/* LAUNCH_START. The SVSM may give another VMPL than we wish for: it has retired that one, or is older. */
int nsvsm_vmpl_start(struct nsvsm_guest *guest, const void *command, size_t size, struct nsvsm_status *status)
{
	unsigned int vmpl;
	int error;

	guard(mutex)(&spares_lock);
	vmpl = choose();
	if (!vmpl && guest->has_board)
		return -EBUSY;
	if (guest->dedication && !guest->has_board)
		return -EINVAL;
	error = (guest->vmpl ? 0 : nsvsm_vcpu_choose(guest)) ?:
		nsvsm_svsm_command_with(NSVSM_CMD_LAUNCH_START, command, size, vmpl, status) ?:
		nsvsm_guest_asid(guest, &vmpl, status);
	if (error || !vmpl || vmpl > NSVSM_LAST_VMPL)
		return error ?: -EPROTO;
	guest->vmpl = vmpl;
	spares[vmpl].guests++;
	return guest->has_board ? own(guest) : 0;
}

/* A guest that has no VMPL yet gets one of its own at LAUNCH_START. */
int nsvsm_vmpl_own(struct nsvsm_guest *guest)
{
	guard(mutex)(&spares_lock);
	return guest->vmpl ? own(guest) : 0;
}

/* After the guest has been decommissioned. */
void nsvsm_vmpl_end(struct nsvsm_guest *guest)
{
	struct spare *spare = &spares[guest->vmpl];

	guard(mutex)(&spares_lock);
	if (guest->vmpl)
		spare->guests--;
	if (spare->owner == guest)
		WRITE_ONCE(spare->owner, NULL);
	guest->vmpl = 0;
}

/* For a guest that cannot be stopped. Its VMPL keeps an owner, which no later file can be mistaken for. */
void nsvsm_vmpl_abandon(struct nsvsm_guest *guest)
{
	guard(mutex)(&spares_lock);
	WRITE_ONCE(spares[guest->vmpl].owner, ERR_PTR(-EBUSY));
	guest->vmpl = 0;
}

/* Waits for the guest's turn. Returns -EAGAIN, after a pause, while another guest owns the VMPL. */
int nsvsm_vmpl_enter(struct nsvsm_guest *guest)
{
	struct spare *spare = &spares[guest->vmpl];
	const struct nsvsm_guest *owner;

	if (down_read_killable(&spare->turn))
		return -EINTR;
	if (spare->current_guest != guest) {
		up_read(&spare->turn);
		if (down_write_killable(&spare->turn))
			return -EINTR;
		spare->current_guest = guest;
		downgrade_write(&spare->turn);
	}
	owner = READ_ONCE(spare->owner);
	if (!owner || owner == guest)
		return 0;
	up_read(&spare->turn);
	msleep_interruptible(WAIT_MS);
	return -EAGAIN;
}

void nsvsm_vmpl_leave(struct nsvsm_guest *guest)
{
	up_read(&spares[guest->vmpl].turn);
}
