// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * The memory that goes to the SVSM. Touching it while it is away ends the whole VM.
 *
 * A guest's addresses are ours, in large pieces that its image may fix, so its window cannot come from the
 * page allocator. It comes from RAM that memmap= gave an e820 type of our own. The kernel neither allocates
 * from such a range nor has it in the direct map, and /dev/mem refuses it.
 *
 * Above 4 GiB, firmware leaves memory unaccepted, and the kernel accepts only its own. We never touch that
 * part of the pool: a guest validates what it uses. So every vmpl guest's image lies below.
 */

#include "internal.h"

#include <linux/io.h>
#include <linux/module.h>
#include <linux/mutex.h>
#include <linux/sizes.h>
#include <linux/slab.h>

#include <asm/e820/api.h>

#define LOW_LIMIT SZ_4G
/* A Linux guest takes no RAM above this. */
#define POOL_LIMIT (512ULL << 30)

u64 nsvsm_pool_end;

static LIST_HEAD(claims);
static DEFINE_MUTEX(claims_lock);

void nsvsm_pool_init(void)
{
	nsvsm_pool_end = LOW_LIMIT;
	while (nsvsm_pool_end < POOL_LIMIT && e820__mapped_any(nsvsm_pool_end, POOL_LIMIT, NSVSM_E820_POOL))
		nsvsm_pool_end += SZ_1G;
}

static bool in_pool(u64 start, u64 size)
{
	/* The kernel accepts memory of its own in whole 2 MiB, and the next 2 MiB with it. */
	u64 first = nsvsm_is_unaccepted(start) ? ALIGN_DOWN(start, SZ_2M) - SZ_2M : start;
	u64 end = nsvsm_is_unaccepted(start + size - 1) ? ALIGN(start + size, SZ_2M) : start + size;

	/* With the ends swapped, this asks for one entry that holds both the first byte and the last. */
	if (!e820__mapped_any(start + size - 1, start + 1, NSVSM_E820_POOL))
		return false;
	/* If the kernel was loaded into the pool, it has taken that part back. */
	return region_intersects(first, end - first, IORESOURCE_SYSTEM_RAM, IORES_DESC_NONE) == REGION_DISJOINT;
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

static bool is_free(u64 huge_page)
{
	return in_pool(huge_page, SZ_2M) && !is_claimed(huge_page, SZ_2M);
}

/* For the self-test, which uses the pool without claiming it. */
int nsvsm_pool_accept_free(void)
{
	guard(mutex)(&claims_lock);
	for (u64 start = 0; start < LOW_LIMIT; start += SZ_2M)
		if (is_free(start) && nsvsm_accept(start, SZ_2M))
			return -ENOMEM;
	return 0;
}
EXPORT_SYMBOL_GPL(nsvsm_pool_accept_free);

/* Whole 2 MiB pages that nobody has claimed. None spans 4 GiB, since the devices lie just below. */
struct gap {
	u64 start, end;
};

/* Moves to the next gap downward, if there is one. */
static bool next_gap(struct gap *gap)
{
	for (gap->end = gap->start; gap->end && !is_free(gap->end - SZ_2M);)
		gap->end -= SZ_2M;
	for (gap->start = gap->end; gap->start && is_free(gap->start - SZ_2M);)
		gap->start -= SZ_2M;
	return gap->end;
}

/* Highest first, since images that cannot move are built for the pool's start. */
#define for_each_gap(gap, top) for (struct gap gap = { .start = top }; next_gap(&gap);)

static struct nsvsm_claim *enlist(u64 start, u64 size)
{
	struct nsvsm_claim *claim = kzalloc(sizeof(*claim), GFP_KERNEL_ACCOUNT | __GFP_NOFAIL);

	lockdep_assert_held(&claims_lock);
	claim->start = start;
	claim->size = size;
	list_add(&claim->link, &claims);
	return claim;
}

/* Claims the highest free range of this size below `top`, if there is one. */
static struct nsvsm_claim *enlist_below(u64 top, u64 size)
{
	for_each_gap(gap, top)
		if (gap.end - gap.start >= size)
			return enlist(gap.end - size, size);
	return NULL;
}

int nsvsm_find_room(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	arg->range.address = arg->range.size = 0;
	guard(mutex)(&claims_lock);
	for_each_gap(gap, LOW_LIMIT) {
		if (gap.end - gap.start > arg->range.size) {
			arg->range.address = gap.start;
			arg->range.size = gap.end - gap.start;
		}
	}
	return 0;
}

int nsvsm_pool_status(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	struct nsvsm_pool *pool = &arg->pool;

	*pool = (struct nsvsm_pool){};
	for (u64 start = 0; start < nsvsm_pool_end; start += SZ_2M)
		pool->size += in_pool(start, SZ_2M) ? SZ_2M : 0;
	guard(mutex)(&claims_lock);
	for_each_gap(gap, nsvsm_pool_end) {
		pool->free += gap.end - gap.start;
		pool->largest = max(pool->largest, gap.end - gap.start);
		if (gap.end <= LOW_LIMIT)
			pool->largest_low = max(pool->largest_low, gap.end - gap.start);
	}
	return 0;
}

/* Accepts a claim below 4 GiB, then maps its start and zeroes that. */
static int open_for_image(struct nsvsm_claim *claim, u64 size)
{
	if (nsvsm_accept(claim->start, claim->size))
		return -ENOMEM;
	/* memremap() would leave the C-bit clear, since this is not System RAM. */
	claim->mapping = (void __force *)ioremap_encrypted(claim->start, size);
	if (!claim->mapping)
		return -ENOMEM;
	claim->image_size = size;
	for (u64 offset = 0; offset < size; offset += PAGE_SIZE) {
		clear_page(claim->mapping + offset);
		cond_resched();
	}
	return 0;
}

/* Takes a range of the pool for one guest, maps it and zeroes it. */
struct nsvsm_claim *nsvsm_pool_claim(u64 start, u64 size)
{
	struct nsvsm_claim *claim = NULL;

	if (!size || !PAGE_ALIGNED(start | size))
		return ERR_PTR(-EINVAL);
	if (start >= LOW_LIMIT || size > LOW_LIMIT - start || !in_pool(start, size))
		return ERR_PTR(-EADDRNOTAVAIL);
	scoped_guard(mutex, &claims_lock)
		if (!is_claimed(start, size))
			claim = enlist(start, size);
	if (!claim)
		return ERR_PTR(-EADDRINUSE);
	if (open_for_image(claim, size)) {
		nsvsm_pool_release(claim);
		return ERR_PTR(-ENOMEM);
	}
	return claim;
}

/* All in one hold of the lock, so that two guests cannot each take a part of what one needs. */
static int enlist_room(const struct nsvsm_room *room, struct nsvsm_claim **found, unsigned int most)
{
	struct gap high[NSVSM_MAX_RANGES];
	unsigned int count = 0;
	u64 left = room->size;

	guard(mutex)(&claims_lock);
	for_each_gap(gap, nsvsm_pool_end) {
		u64 size = min(gap.end - gap.start, left - room->first_size);

		if (gap.start < LOW_LIMIT || !size || count + 1 == most)
			break;
		high[count++] = (struct gap){ gap.end - size, gap.end };
		left -= size;
	}
	found[count] = enlist_below(LOW_LIMIT, left);
	if (!found[count])
		return -ENOSPC;
	for (unsigned int i = 0; i < count; i++)
		found[i] = enlist(high[i].start, high[i].end - high[i].start);
	return count + 1;
}

/*
 * Takes as much as it may from above 4 GiB, and the rest in one piece from below. Returns the number of claims,
 * which are in descending order.
 */
int nsvsm_pool_claim_room(const struct nsvsm_room *room, struct nsvsm_claim **found, unsigned int most)
{
	int count;

	if (!IS_ALIGNED(room->size | room->first_size | room->image_size, SZ_2M) || !room->image_size ||
	    room->image_size > room->first_size || room->first_size > room->size)
		return -EINVAL;
	count = enlist_room(room, found, most);
	if (count < 0 || !open_for_image(found[count - 1], room->image_size))
		return count;
	while (count)
		nsvsm_pool_release(found[--count]);
	return -ENOMEM;
}

/* Takes the highest free range for a keyed guest. It is not mapped, and lending it destroys what it held. */
struct nsvsm_claim *nsvsm_pool_claim_anywhere(u64 size)
{
	struct nsvsm_claim *claim;

	if (!size || !IS_ALIGNED(size, SZ_2M))
		return ERR_PTR(-EINVAL);
	guard(mutex)(&claims_lock);
	claim = enlist_below(nsvsm_pool_end, size);
	if (!claim)
		return ERR_PTR(-ENOSPC);
	claim->image_size = size;
	return claim;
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
