// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * The memory that goes to the SVSM. Touching it while it is away ends the whole VM.
 *
 * A guest's addresses are ours and are fixed by its image, so its window cannot come from the page
 * allocator. It comes from RAM that memmap= gave an e820 type of our own. The kernel neither allocates
 * from such a range nor has it in the direct map, and /dev/mem refuses it.
 */

#include "internal.h"

#include <linux/io.h>
#include <linux/module.h>
#include <linux/mutex.h>
#include <linux/sizes.h>
#include <linux/slab.h>

#include <asm/e820/api.h>

/* Above this, firmware leaves memory unaccepted, and the kernel accepts only its own. */
#define POOL_LIMIT SZ_4G

static LIST_HEAD(claims);
static DEFINE_MUTEX(claims_lock);

static bool in_pool(u64 start, u64 size)
{
	if (start >= POOL_LIMIT || size > POOL_LIMIT - start)
		return false;
	for (u64 page = start; page < start + size; page += PAGE_SIZE)
		if (!e820__mapped_any(page, page + 1, NSVSM_E820_POOL))
			return false;
	/* If the kernel was loaded into the pool, it has taken that part back. */
	return region_intersects(start, size, IORESOURCE_SYSTEM_RAM, IORES_DESC_NONE) == REGION_DISJOINT;
}

static bool is_claimed(u64 start, u64 size)
{
	struct nsvsm_claim *other;

	lockdep_assert_held(&claims_lock);
	list_for_each_entry(other, &claims, link)
		if (start < other->start + other->size && other->start < start + size)
			return true;
	return false;
}

static bool enlist(struct nsvsm_claim *claim)
{
	guard(mutex)(&claims_lock);
	if (is_claimed(claim->start, claim->size))
		return false;
	list_add(&claim->link, &claims);
	return true;
}

int nsvsm_find_room(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	u64 run = 0;

	arg->range.address = arg->range.size = 0;
	guard(mutex)(&claims_lock);
	for (u64 start = POOL_LIMIT - SZ_2M; start; start -= SZ_2M) {
		run = !is_claimed(start, SZ_2M) && in_pool(start, SZ_2M) ? run + SZ_2M : 0;
		if (run > arg->range.size) {
			arg->range.address = start;
			arg->range.size = run;
		}
	}
	return 0;
}

/* Takes a range of the pool for one guest, maps it and zeroes it. */
struct nsvsm_claim *nsvsm_pool_claim(u64 start, u64 size)
{
	struct nsvsm_claim *claim;

	if (!size || !PAGE_ALIGNED(start | size))
		return ERR_PTR(-EINVAL);
	if (!in_pool(start, size))
		return ERR_PTR(-EADDRNOTAVAIL);
	claim = kzalloc(sizeof(*claim), GFP_KERNEL_ACCOUNT);
	if (!claim)
		return ERR_PTR(-ENOMEM);
	claim->start = start;
	claim->size = size;
	if (!enlist(claim)) {
		kfree(claim);
		return ERR_PTR(-EADDRINUSE);
	}

	/* memremap() would leave the C-bit clear, since this is not System RAM. */
	claim->mapping = (void __force *)ioremap_encrypted(start, size);
	if (!claim->mapping) {
		nsvsm_pool_release(claim);
		return ERR_PTR(-ENOMEM);
	}
	for (u64 offset = 0; offset < size; offset += PAGE_SIZE) {
		memset(claim->mapping + offset, 0, PAGE_SIZE);
		cond_resched();
	}
	return claim;
}

/* Takes the highest free range of the pool in whole 2 MiB pages, since windows are low. It is not mapped. */
struct nsvsm_claim *nsvsm_pool_claim_anywhere(u64 size)
{
	struct nsvsm_claim *claim;
	u64 run = 0;

	if (!size || !IS_ALIGNED(size, SZ_2M))
		return ERR_PTR(-EINVAL);
	claim = kzalloc(sizeof(*claim), GFP_KERNEL_ACCOUNT);
	if (!claim)
		return ERR_PTR(-ENOMEM);
	claim->size = size;
	for (claim->start = POOL_LIMIT - SZ_2M; claim->start; claim->start -= SZ_2M) {
		run = in_pool(claim->start, SZ_2M) ? run + SZ_2M : 0;
		if (run >= size && enlist(claim))
			return claim;
	}
	kfree(claim);
	return ERR_PTR(-ENOSPC);
}

void nsvsm_pool_unmap(struct nsvsm_claim *claim)
{
	if (claim->mapping)
		iounmap((void __iomem __force *)claim->mapping);
	claim->mapping = NULL;
}

void nsvsm_pool_release(struct nsvsm_claim *claim)
{
	nsvsm_pool_unmap(claim);
	if (claim->lost) {
		pr_err("the SVSM did not return %#llx bytes at %pa: they are lost until reboot\n",
		       claim->size, &claim->start);
		/* Only the list remembers the loss, so the module has to stay. */
		__module_get(THIS_MODULE);
		return;
	}
	scoped_guard(mutex, &claims_lock)
		list_del(&claim->link);
	kfree(claim);
}

/*
 * A context page may lie anywhere, so it is ordinary memory and stays in the direct map. The page
 * before it is kept unused, because load_unaligned_zeropad() reads past the end of a page. Marking it
 * offline keeps /proc/kcore and crash dumps away.
 */
struct page *nsvsm_context_alloc(void)
{
	struct page *pair = alloc_pages(GFP_KERNEL | __GFP_ZERO, 1);

	if (!pair)
		return NULL;
	page_offline_begin();
	__SetPageOffline(pair + 1);
	page_offline_end();
	return pair + 1;
}

void nsvsm_context_free(struct page *context)
{
	__ClearPageOffline(context);
	__free_pages(context - 1, 1);
}
