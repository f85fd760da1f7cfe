// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * The memory through which a dedicated guest and its VMM talk. It is ours and stays private, so the host cannot read
 * it, and only that guest's VMPL gets to read and write it.
 */

#include "internal.h"

#include "rmp.h"

#define PIECE_ORDER (PMD_SHIFT - PAGE_SHIFT)

int nsvsm_arena_alloc(struct nsvsm_arena *arena)
{
	gfp_t flags = GFP_KERNEL_ACCOUNT | __GFP_ZERO | __GFP_COMP | __GFP_RETRY_MAYFAIL;

	for (unsigned int i = 0; i < NSVSM_ARENA_PIECES; i++) {
		arena->pieces[i] = alloc_pages(flags, PIECE_ORDER);
		if (!arena->pieces[i])
			return -ENOMEM;
	}
	return 0;
}

int nsvsm_arena_open(struct nsvsm_arena *arena, unsigned int vmpl)
{
	int error = 0;

	arena->vmpl = vmpl;
	for (unsigned int i = 0; !error && i < NSVSM_ARENA_PIECES; i++)
		error = nsvsm_set_mask(page_address(arena->pieces[i]), PMD_SIZE, vmpl, NSVSM_READ_WRITE);
	return error;
}

/* The mapping holds its pages, so it may outlast the guest. */
int nsvsm_arena_mmap(struct nsvsm_arena *arena, struct vm_area_struct *area)
{
	int error = 0;

	if (!(area->vm_flags & VM_SHARED) || vma_pages(area) != NSVSM_ARENA_PIECES << PIECE_ORDER)
		return -EINVAL;
	vm_flags_set(area, VM_DONTEXPAND | VM_DONTDUMP | VM_DONTCOPY);
	for (unsigned long i = 0; !error && i < vma_pages(area); i++)
		error = vm_insert_page(area, area->vm_start + i * PAGE_SIZE,
				       arena->pieces[i >> PIECE_ORDER] + i % BIT(PIECE_ORDER));
	return error;
}

/* Before another guest can have the VMPL. */
void nsvsm_arena_free(struct nsvsm_arena *arena)
{
	for (unsigned int i = 0; i < NSVSM_ARENA_PIECES && arena->pieces[i]; i++) {
		if (arena->vmpl && nsvsm_revoke(page_address(arena->pieces[i]), PMD_SIZE, arena->vmpl))
			pr_err("leaking 2 MiB that may still be open to VMPL%u\n", arena->vmpl);
		else
			put_page(arena->pieces[i]);
	}
}
