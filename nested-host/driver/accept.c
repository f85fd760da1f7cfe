// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * With accept_memory=lazy, our firmware leaves most RAM below 4 GiB unaccepted too. The kernel accepts only its own,
 * so we accept the pool's, when it is first claimed.
 */

#include "internal.h"

#include <linux/cleanup.h>
#include <linux/efi.h>
#include <linux/sizes.h>

#include "call.h"

/* A bit for each 2 MiB below 4 GiB. */
static DECLARE_BITMAP(unaccepted, SZ_4G / SZ_2M);
static DEFINE_MUTEX(accept_lock);

/* A list for the SVSM must lie within one page. */
#define MOST_ENTRIES 256
static union {
	struct svsm_pvalidate_call call;
	u8 page[PAGE_SIZE];
} list __aligned(PAGE_SIZE);

void nsvsm_accept_init(void)
{
	const struct efi_unaccepted_memory *table = __va(efi.unaccepted);

	if (!IS_ENABLED(CONFIG_UNACCEPTED_MEMORY) || efi.unaccepted == EFI_INVALID_TABLE_ADDR)
		return;
	for (u64 address = table->phys_base; address < SZ_4G; address += SZ_2M) {
		u64 unit = (address - table->phys_base) / table->unit_size;

		if (unit < table->size * BITS_PER_BYTE && test_bit(unit, table->bitmap))
			set_bit(address / SZ_2M, unaccepted);
	}
}

bool nsvsm_is_unaccepted(u64 address)
{
	return address >= SZ_4G || test_bit(address / SZ_2M, unaccepted);
}

/* The pages may be valid already, if this module was loaded before. The flag also has the SVSM ask the host for them. */
static int validate(u64 pfn, unsigned int count, unsigned int page_size, struct nsvsm_status *status)
{
	struct nsvsm_registers regs = { .rcx = slow_virt_to_phys(&list) };

	list.call.num_entries = count;
	list.call.cur_index = 0;
	for (unsigned int i = 0; i < count; i++)
		list.call.entry[i] = (struct svsm_pvalidate_entry){
			.page_size = page_size, .action = 1, .ignore_cf = 1, .pfn = pfn + i
		};
	return nsvsm_svsm_core_call(SVSM_CORE_PVALIDATE, &regs, status);
}

static int accept_huge_page(u64 pfn)
{
	struct nsvsm_status status;
	int error = validate(pfn, 1, RMP_PG_SIZE_2M, &status);

	if (!error || status.svsm != SVSM_PVALIDATE_FAIL_SIZEMISMATCH)
		return error;
	return validate(pfn, MOST_ENTRIES, RMP_PG_SIZE_4K, &status) ?:
	       validate(pfn + MOST_ENTRIES, MOST_ENTRIES, RMP_PG_SIZE_4K, &status);
}

/* Accepts each 2 MiB below 4 GiB that the range touches. */
int nsvsm_accept(u64 start, u64 size)
{
	guard(mutex)(&accept_lock);
	for (u64 address = ALIGN_DOWN(start, SZ_2M); address < min_t(u64, start + size, SZ_4G); address += SZ_2M) {
		if (nsvsm_is_unaccepted(address) && accept_huge_page(PHYS_PFN(address)))
			return -ENOMEM;
		clear_bit(address / SZ_2M, unaccepted);
		cond_resched();
	}
	return 0;
}
