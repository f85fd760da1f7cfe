// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * DMA through the arena, in place of Linux's bounce buffer, which the host could read. A device's addresses are offsets
 * in the arena. A buffer that the device only writes is not copied in, so L1 never sees what it held before.
 */

#include "guest.h"

#include <linux/dma-map-ops.h>
#include <linux/genalloc.h>
#include <linux/vmalloc.h>

#define SLOT_SHIFT 9
#define SLOTS (ARENA_PIECES * PIECE_SIZE >> SLOT_SHIFT)
/* As with Linux's own. */
#define LARGEST_MAPPING SZ_256K

static struct gen_pool *pool;

/* For each slot that is mapped: the guest's byte that its start stands for, and how many bytes follow. */
static struct origin {
	void *start;
	size_t left;
} *origins;

static void *bounced(dma_addr_t address)
{
	return arena[address / PIECE_SIZE] + address % PIECE_SIZE;
}

static void copy(dma_addr_t address, size_t size, bool to_device)
{
	const struct origin *origin = address >> SLOT_SHIFT < SLOTS ? &origins[address >> SLOT_SHIFT] : NULL;
	size_t offset = address % BIT(SLOT_SHIFT);

	if (!origin || offset >= origin->left)
		return;
	/* The size may be one that the device has reported. */
	size = min(size, origin->left - offset);
	if (to_device)
		memcpy(bounced(address), origin->start + offset, size);
	else
		memcpy(origin->start + offset, bounced(address), size);
}

static void sync_for_device(struct device *device, dma_addr_t address, size_t size, enum dma_data_direction direction)
{
	if (direction != DMA_FROM_DEVICE)
		copy(address, size, true);
}

static void sync_for_cpu(struct device *device, dma_addr_t address, size_t size, enum dma_data_direction direction)
{
	if (direction != DMA_TO_DEVICE)
		copy(address, size, false);
}

static dma_addr_t map_page(struct device *device, struct page *page, unsigned long offset, size_t size,
			   enum dma_data_direction direction, unsigned long attributes)
{
	dma_addr_t address = size <= LARGEST_MAPPING ? gen_pool_alloc(pool, max(size, 1UL)) : 0;

	if (!address)
		return DMA_MAPPING_ERROR;
	for (size_t done = 0; done < size; done += BIT(SLOT_SHIFT))
		origins[(address + done) >> SLOT_SHIFT] = (struct origin){ page_address(page) + offset + done, size - done };
	sync_for_device(device, address, size, direction);
	return address;
}

/* A packed ring keeps a private record of each chain, so it unmaps exactly what it has mapped. */
static void unmap_page(struct device *device, dma_addr_t address, size_t size, enum dma_data_direction direction,
		       unsigned long attributes)
{
	if (!(attributes & DMA_ATTR_SKIP_CPU_SYNC))
		sync_for_cpu(device, address, size, direction);
	memset(&origins[address >> SLOT_SHIFT], 0, DIV_ROUND_UP(size, BIT(SLOT_SHIFT)) * sizeof(*origins));
	gen_pool_free(pool, address, max(size, 1UL));
}

static void *alloc_ring(struct device *device, size_t size, dma_addr_t *address, gfp_t flags, unsigned long attributes)
{
	struct genpool_data_align alignment = { PAGE_SIZE };

	*address = gen_pool_alloc_algo(pool, size, gen_pool_first_fit_align, &alignment);
	return *address ? memset(bounced(*address), 0, size) : NULL;
}

static void free_ring(struct device *device, size_t size, void *memory, dma_addr_t address, unsigned long attributes)
{
	gen_pool_free(pool, address, size);
}

static size_t max_mapping_size(struct device *device)
{
	return LARGEST_MAPPING;
}

static const struct dma_map_ops operations = {
	.alloc = alloc_ring,
	.free = free_ring,
	.map_page = map_page,
	.unmap_page = unmap_page,
	.sync_single_for_cpu = sync_for_cpu,
	.sync_single_for_device = sync_for_device,
	.max_mapping_size = max_mapping_size,
};

int bounce_init(struct device *device)
{
	origins = vzalloc(SLOTS * sizeof(*origins));
	pool = gen_pool_create(SLOT_SHIFT, NUMA_NO_NODE);
	if (!origins || !pool)
		return -ENOMEM;
	/* One chunk for each piece, since they do not lie in a row here. */
	for (unsigned int i = 0; i < ARENA_PIECES; i++) {
		size_t taken = i ? 0 : sizeof(struct control);

		if (gen_pool_add(pool, i * PIECE_SIZE + taken, PIECE_SIZE - taken, NUMA_NO_NODE))
			return -ENOMEM;
	}
	set_dma_ops(device, &operations);
	return dma_coerce_mask_and_coherent(device, DMA_BIT_MASK(64));
}
