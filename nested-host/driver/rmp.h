/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/* Opening our own pages to a guest's VMPL, and closing them again. */
#ifndef NESTED_SVSM_RMP_H
#define NESTED_SVSM_RMP_H

#include "call.h"

#include <linux/cleanup.h>
#include <linux/sched.h>

#define NSVSM_LAST_VMPL 3
#define NSVSM_READ_WRITE (3 << 8)

/* RAX of INVLPGB: match the ASID, global pages included. Hardware fills in our own ASID. */
#define INVLPGB_WHOLE_ASID (BIT(2) | BIT(3))

/* Sets one VMPL's mask on a page of 4 KiB or 2 MiB, whichever way the host has that in the RMP. */
static inline int nsvsm_set_mask(void *page, size_t size, unsigned int vmpl, unsigned long mask)
{
	unsigned long address = (unsigned long)page;

	if (size == PMD_SIZE && !rmpadjust(address, RMP_PG_SIZE_2M, vmpl | mask))
		return 0;
	for (size_t offset = 0; offset < size; offset += PAGE_SIZE) {
		if (rmpadjust(address + offset, RMP_PG_SIZE_4K, vmpl | mask))
			return -EPERM;
		cond_resched();
	}
	return 0;
}

/* Closes a page to `vmpl`, and then to those below it: the guest may have granted the page downward. */
static inline int nsvsm_revoke(void *page, size_t size, unsigned int vmpl)
{
	int error = 0;

	for (; vmpl <= NSVSM_LAST_VMPL; vmpl++)
		error = nsvsm_set_mask(page, size, vmpl, 0) ?: error;

	/*
	 * A TLB entry keeps its permissions after RMPADJUST, and an IPI would not reach a guest's VMPL. Both
	 * instructions run on one CPU, since TLBSYNC waits only for that CPU's INVLPGB.
	 */
	guard(preempt)();
	asm volatile(".byte 0x0f, 0x01, 0xfe; .byte 0x0f, 0x01, 0xff" /* INVLPGB; TLBSYNC */
		     :
		     : "a"(INVLPGB_WHOLE_ASID), "c"(0), "d"(0)
		     : "memory");
	return error;
}

#endif
