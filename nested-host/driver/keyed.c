// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * Guests with a key of their own. The SVSM turns their one claim into shared memory, and this file assigns
 * its pages to the guest in the RMP, as a host does. See docs/reference/driver.md and docs/reference/host-contract.md.
 */

#include "internal.h"

#include "host.h"

#include <linux/io.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#define MSR_NESTED_SNP_REQUEST 0xe02
#define MSR_NESTED_SNP_RESPONSE 0xe03
#define CALL_BLOCK_VERSION 1
#define MAX_CALLS 127
#define OPERATION_RMPUPDATE 0xc001f001
#define OPERATION_PSMASH 0xc001f002

struct rmp_entry {
	u64 address;
	u8 assigned, size, immutable, reserved;
	u32 asid;
};

struct call_block {
	u32 version, count, done, reserved[5];
	struct {
		u32 operation, status;
		u64 address;
		struct rmp_entry entry;
	} calls[MAX_CALLS];
};

static_assert(sizeof(struct call_block) == PAGE_SIZE);

/* Makes one call for each of `count` pages in a row. The caller holds the guest's shared_lock. */
static int call_host(struct nsvsm_guest *guest, u32 operation, u64 pfn, u32 count, struct rmp_entry entry)
{
	struct call_block *block = guest->calls;

	block->version = CALL_BLOCK_VERSION;
	block->count = count;
	for (u32 i = 0; i < count; i++) {
		block->calls[i].operation = operation;
		block->calls[i].address = PFN_PHYS(pfn + i);
		block->calls[i].entry = entry;
		entry.address += entry.assigned ? PAGE_SIZE : 0;
	}
	if (nsvsm_ask_host(__pa(block) | MSR_NESTED_SNP_REQUEST) != MSR_NESTED_SNP_RESPONSE)
		return -EPROTO;
	return READ_ONCE(block->done) == count ? 0 : -EPROTO;
}

static int smash(struct nsvsm_guest *guest, u64 pfn)
{
	return call_host(guest, OPERATION_PSMASH, ALIGN_DOWN(pfn, PTRS_PER_PMD), 1, (struct rmp_entry){});
}

static const struct nsvsm_keyed_range *find_range(const struct nsvsm_guest *guest, u64 address)
{
	for (unsigned int i = 0; i < guest->range_count; i++)
		if (address - guest->ranges[i].address < guest->ranges[i].size)
			return &guest->ranges[i];
	return NULL;
}

/* The last page of the claim is the real AMD-SP's. Only a keyed guest whose launch has started has an ASID. */
static bool is_for_guest(const struct nsvsm_guest *guest, u64 address, u64 size)
{
	return guest->asid && guest->bytes && size < nsvsm_pool_end &&
	       nsvsm_find_claim(guest, address, size + PAGE_SIZE);
}

int nsvsm_keyed_map(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	const struct nsvsm_keyed_range *range = &arg->keyed_map.range, *last;

	if (guest->range_count == NSVSM_MAX_RANGES)
		return -ENOSPC;
	if (!range->size || !IS_ALIGNED(range->guest | range->address | range->size, PMD_SIZE) ||
	    range->guest >> 52 || !is_for_guest(guest, range->address, range->size))
		return -EINVAL;
	last = guest->range_count ? &guest->ranges[guest->range_count - 1] : NULL;
	if (last && (range->guest < last->guest + last->size || range->address < last->address + last->size))
		return -EINVAL;
	guest->ranges[guest->range_count++] = *range;
	return 0;
}

int nsvsm_keyed_add_page(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	const struct nsvsm_keyed_page page = arg->keyed_page;
	struct rmp_entry entry = { .address = page.guest, .assigned = 1, .size = page.page_size, .immutable = 1 };
	const u64 size = page.page_size ? PMD_SIZE : PAGE_SIZE;
	u64 pfn = PHYS_PFN(page.address);
	int error;

	if (page.page_size > 1 || !IS_ALIGNED(page.address | page.guest, size) ||
	    !is_for_guest(guest, page.address, size))
		return -EINVAL;
	for (u64 i = 0; i < PHYS_PFN(size); i++)
		if (!nsvsm_is_shared(pfn + i))
			return -EINVAL;
	/* The guest's lock is held for writing, so the page stays shared meanwhile. */
	if (copy_from_user(guest->bytes + (page.address - guest->claims[0]->start),
			   u64_to_user_ptr(page.data), size))
		return -EFAULT;
	if (!page.page_type)
		return 0;

	entry.asid = guest->asid;
	scoped_guard(mutex, &guest->shared_lock) {
		nsvsm_shared_mark(guest, pfn, pfn + PHYS_PFN(size), false);
		error = call_host(guest, OPERATION_RMPUPDATE, pfn, 1, entry);
		/* The host may have no 2 MiB page there. Nothing has changed, so the caller can add small ones. */
		if (error && page.page_size) {
			nsvsm_shared_mark(guest, pfn, pfn + PHYS_PFN(size), true);
			return -EMSGSIZE;
		}
	}
	arg->update = (struct nsvsm_launch_update){
		.address = page.address,
		.page_type = page.page_type,
		.page_size = page.page_size,
	};
	return error ?: nsvsm_launch_update(guest, arg);
}

/* Changes pages within one 2 MiB range, and returns how many. A whole range gets a single entry. */
static long convert_some(struct nsvsm_guest *guest, u64 pfn, u64 end, bool shared)
{
	const struct nsvsm_keyed_range *range = find_range(guest, PFN_PHYS(pfn));
	u64 count = min(end, ALIGN(pfn + 1, PTRS_PER_PMD)) - pfn;
	struct rmp_entry entry = {};

	if (!range)
		return -EINVAL;
	if (!shared) {
		entry.address = range->guest + (PFN_PHYS(pfn) - range->address);
		entry.assigned = 1;
		entry.asid = guest->asid;
	}
	entry.size = count == PTRS_PER_PMD;
	if (entry.size && !call_host(guest, OPERATION_RMPUPDATE, pfn, 1, entry))
		return count;
	entry.size = 0;
	count = min_t(u64, count, MAX_CALLS);
	if (!call_host(guest, OPERATION_RMPUPDATE, pfn, count, entry))
		return count;
	return smash(guest, pfn) ?: call_host(guest, OPERATION_RMPUPDATE, pfn, count, entry) ?: (long)count;
}

/* Pages leave every mapping before they become the guest's. */
static int convert(struct nsvsm_guest *guest, u64 first, u64 end, bool shared, struct nsvsm_status *status)
{
	if (!shared)
		nsvsm_shared_mark(guest, first, end, false);
	while (first < end) {
		long count = convert_some(guest, first, end, shared);

		if (count < 0)
			return count;
		if (shared)
			nsvsm_shared_mark(guest, first, first + count, true);
		first += count;
		cond_resched();
	}
	return 0;
}

int nsvsm_keyed_smash(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	if (!guest->asid || !find_range(guest, arg->range.address))
		return -EINVAL;
	guard(mutex)(&guest->shared_lock);
	return smash(guest, PHYS_PFN(arg->range.address));
}

int nsvsm_keyed_endorse(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	/* A power of two keeps it within one page. */
	void *out __free(kfree) = kzalloc(roundup_pow_of_two(sizeof(arg->endorsement.data)), GFP_KERNEL);
	struct nsvsm_registers regs = { .rcx = page_to_phys(guest->context) };
	int error;

	if (!out)
		return -ENOMEM;
	regs.rdx = __pa(out);
	error = nsvsm_svsm_call(NSVSM_CALL_ENDORSE, &regs, &arg->status);
	memcpy(arg->endorsement.data, out, sizeof(arg->endorsement.data));
	return error;
}

/* The SVSM's DECOMMISSION then takes the claim's pages from the guest. */
static void end(struct nsvsm_guest *guest)
{
	struct nsvsm_claim *claim = guest->claims[0];

	scoped_guard(mutex, &guest->shared_lock)
		nsvsm_shared_mark(guest, PHYS_PFN(claim->start), PHYS_PFN(claim->start + claim->size), false);
	if (guest->bytes)
		memunmap(guest->bytes);
	nsvsm_host_page_free(guest->calls);
	guest->bytes = guest->calls = NULL;
}

static const struct nsvsm_kind keyed_kind = { .number = 1, .convert = convert, .end = end };

/* A claim, NSVSM_CREATE and NSVSM_GIVE_MEMORY in one. After a failure, NSVSM_DESTROY undoes what was done. */
int nsvsm_keyed_create(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	struct nsvsm_claim *claim;
	int error;

	if (!nsvsm_host_offers(NSVSM_NESTED_SNP))
		return -EOPNOTSUPP;
	if (guest->context || guest->claim_count)
		return -EEXIST;
	claim = nsvsm_pool_claim_anywhere(arg->range.size);
	if (IS_ERR(claim))
		return PTR_ERR(claim);
	guest->claims[guest->claim_count++] = claim;
	guest->kind = &keyed_kind;
	arg->range.address = claim->start;

	guest->calls = nsvsm_host_page_alloc();
	error = guest->calls ? nsvsm_create(guest, arg) ?: nsvsm_give_memory(guest, arg) : -ENOMEM;
	if (error)
		return error;
	guest->bytes = memremap(claim->start, claim->size, MEMREMAP_WB | MEMREMAP_DEC);
	if (!guest->bytes)
		return -ENOMEM;
	guard(mutex)(&guest->shared_lock);
	nsvsm_shared_mark(guest, PHYS_PFN(claim->start), PHYS_PFN(claim->start + claim->size) - 1, true);
	return 0;
}
