// SPDX-License-Identifier: GPL-2.0 OR MIT
/* The calls of the nested protocol. */

#include "internal.h"

#include "call.h"

#include <linux/delay.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>

#define NESTED_VERSION 1
#define NESTED_MAGIC 0x0050532d444d4176ULL /* "vAMD-SP" */

#define SVSM_NEEDS_ONE_PAGE 0x40000001
#define FIRMWARE_RESOURCE_LIMIT 0x17

/* How long the SVSM may stay busy, or the host may decline to run it, before a call fails. */
#define PATIENCE (30 * HZ)

/* Every retry takes the SVSM's lock, so many waiting guests must not retry often. */
#define MIN_PAUSE_US 100
#define MAX_PAUSE_US 20000

/*
 * Repeats a call until it is complete. Only a run yields to signals, since the rest must not stop halfway,
 * and only a run waits without limit, since any number of guests may be ahead of it at its VMPL.
 */
static int repeat(u64 rax, struct nsvsm_registers *regs, struct nsvsm_status *status)
{
	enum nsvsm_call call = rax >> 32 == NESTED_PROTOCOL ? (u32)rax : NSVSM_CALL_QUERY;
	unsigned long deadline = jiffies + PATIENCE;
	bool is_run = call == NSVSM_CALL_RUN_VCPU || call == NSVSM_CALL_BEGIN_RUN;
	struct nsvsm_registers next = *regs;
	unsigned long pause = MIN_PAUSE_US;
	u32 result;

	for (;;) {
		*regs = next;
		result = nsvsm_call_once(rax, regs);
		if (result == SVSM_ERR_INCOMPLETE) {
			deadline = jiffies + PATIENCE;
			cond_resched();
		} else if (result == SVSM_ERR_BUSY && (is_run || time_before(jiffies, deadline))) {
			usleep_range(pause, 2 * pause);
			pause = min(2 * pause, MAX_PAUSE_US);
		} else {
			break;
		}
		if (call == NSVSM_CALL_GIVE_MEMORY || call == NSVSM_CALL_TAKE_MEMORY ||
		    call == NSVSM_CALL_SHARE_MEMORY || call == NSVSM_CALL_UNSHARE_MEMORY ||
		    call == NSVSM_CALL_LAUNCH_MEMORY || call == NSVSM_CALL_SET_ACCESS) {
			next.rdx = regs->rdx;
			next.r8 = regs->r8;
		}
		/* A guest that left while moving in would keep its VMPL's turn. */
		if ((is_run || call == NSVSM_CALL_ACQUIRE_VCPU) && result == SVSM_ERR_BUSY && signal_pending(current))
			return -EINTR;
	}
	*status = (struct nsvsm_status){ .svsm = result };
	return result ? -EIO : 0;
}

int nsvsm_svsm_call(enum nsvsm_call call, struct nsvsm_registers *regs, struct nsvsm_status *status)
{
	return repeat(NESTED_PROTOCOL << 32 | call, regs, status);
}

int nsvsm_svsm_core_call(u32 call, struct nsvsm_registers *regs, struct nsvsm_status *status)
{
	return repeat(SVSM_CORE_CALL(call), regs, status);
}

/* Once, without sleeping. Returns the SVSM's status. */
u32 nsvsm_svsm_try(enum nsvsm_call call, struct nsvsm_registers *regs)
{
	return nsvsm_call_once(NESTED_PROTOCOL << 32 | call, regs);
}

int nsvsm_svsm_probe(void)
{
	struct nsvsm_registers regs = {};
	struct nsvsm_status status;

	if (!nsvsm_under_svsm())
		return -ENODEV;
	if (nsvsm_svsm_call(NSVSM_CALL_QUERY, &regs, &status) || regs.rcx != NESTED_MAGIC || regs.rdx < NESTED_VERSION)
		return -EPROTONOSUPPORT;
	return 0;
}

int nsvsm_svsm_command_with(enum nsvsm_command command, const void *buffer, size_t size, u64 r8,
			    struct nsvsm_status *status)
{
	/*
	 * The stack is not in the direct map. A power of two keeps the copy within one page, and a
	 * teardown must not fail for want of so little memory.
	 */
	void *copy = kzalloc(roundup_pow_of_two(size), GFP_KERNEL | __GFP_NOFAIL);
	struct nsvsm_registers regs = { .rcx = command, .rdx = __pa(copy), .r8 = r8 };
	int error;

	memcpy(copy, buffer, size);
	error = nsvsm_svsm_call(NSVSM_CALL_COMMAND, &regs, status);
	kfree(copy);
	if (error)
		return error;
	status->firmware = regs.rcx;
	return status->firmware ? -EIO : 0;
}

int nsvsm_svsm_give(phys_addr_t context, phys_addr_t start, u64 pages, u64 *given,
		    struct nsvsm_status *status)
{
	struct nsvsm_registers regs = { .rcx = context, .rdx = start, .r8 = pages };
	int error = nsvsm_svsm_call(NSVSM_CALL_GIVE_MEMORY, &regs, status);

	*given = error ? pages - min(regs.r8, pages) : pages;
	return error;
}

int nsvsm_svsm_take(phys_addr_t start, u64 pages, struct nsvsm_status *status)
{
	struct nsvsm_registers regs = { .rdx = start, .r8 = pages };

	return pages ? nsvsm_svsm_call(NSVSM_CALL_TAKE_MEMORY, &regs, status) : 0;
}

/* Whether a call that failed to hand over a page may still have cost us our access to it. */
bool nsvsm_svsm_may_hold_page(const struct nsvsm_status *status)
{
	return status->svsm != SVSM_ERR_BUSY && status->svsm != SVSM_ERR_INVALID_PARAMETER &&
	       status->svsm != SVSM_ERR_INVALID_REQUEST && status->svsm != SVSM_NEEDS_ONE_PAGE &&
	       status->firmware != FIRMWARE_RESOURCE_LIMIT;
}
