// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * To start a CPU or to reboot, Linux writes a BIOS vector into page 0, and never reads it back. A page has
 * one owner and one address, so a Linux guest cannot have a page 0 of its own. It borrows ours, zeroed, for
 * the one run after it has faulted there. Neither we nor the next borrower see what it wrote.
 */

#include "internal.h"

#include "rmp.h"

#include <linux/cpu.h>

/* Held from nsvsm_page_zero_lend() to nsvsm_page_zero_take_back(). */
static DEFINE_MUTEX(loan_lock);
static u8 own_contents[PAGE_SIZE];
/* A revoke failed, so the page may be open to a guest and nothing goes into it again. */
static bool lost;

static void unlock(void)
{
	mutex_unlock(&loan_lock);
	cpus_read_unlock();
}

/* Opens a zeroed page 0 to one VMPL. After a success, the caller must take it back. */
int nsvsm_page_zero_lend(unsigned int vmpl)
{
	int error;

	/* Our own kernel writes the page when it starts a CPU. */
	cpus_read_lock();
	mutex_lock(&loan_lock);
	if (lost) {
		unlock();
		return -EPERM;
	}
	memcpy(own_contents, __va(0), PAGE_SIZE);
	memset(__va(0), 0, PAGE_SIZE);
	error = nsvsm_set_mask(__va(0), PAGE_SIZE, vmpl, NSVSM_READ_WRITE);
	if (error)
		nsvsm_page_zero_take_back();
	return error;
}

void nsvsm_page_zero_take_back(void)
{
	if (nsvsm_revoke(__va(0), PAGE_SIZE, snp_vmpl + 1))
		lost = true;
	if (lost)
		pr_err("cannot take page 0 back: no Linux guest can start a CPU until reboot\n");
	else
		memcpy(__va(0), own_contents, PAGE_SIZE);
	unlock();
}
