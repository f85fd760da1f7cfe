// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * The pages that a guest shares with its VMM. Touching any other page of its window ends the whole VM, so a page
 * is in a user's page tables only while the host has it as shared and the SVSM keeps it so.
 */

#include "internal.h"

#include "host.h"

#include <linux/fs.h>
#include <linux/io.h>
#include <linux/slab.h>

/* Guests' windows do not overlap, so one bit for each page of ours serves them all. */
static unsigned long *shared_pages;

int nsvsm_shared_init(void)
{
	shared_pages = kvcalloc(BITS_TO_LONGS(PHYS_PFN(nsvsm_pool_end)), sizeof(long), GFP_KERNEL);
	return shared_pages ? 0 : -ENOMEM;
}

void nsvsm_shared_exit(void)
{
	kvfree(shared_pages);
}

bool nsvsm_is_shared(u64 pfn)
{
	return test_bit(pfn, shared_pages);
}

/* For a keyed guest, under its shared_lock. Its claim has whole words of the bitmap to itself. */
void nsvsm_shared_mark(struct nsvsm_guest *guest, u64 first, u64 end, bool shared)
{
	if (shared) {
		bitmap_set(shared_pages, first, end - first);
		return;
	}
	bitmap_clear(shared_pages, first, end - first);
	if (guest->mapping)
		unmap_mapping_range(guest->mapping, PFN_PHYS(first), PFN_PHYS(end - first), true);
}

static int change_page_state(u64 pfn, enum psc_op operation)
{
	return nsvsm_ask_host(GHCB_MSR_PSC_REQ_GFN(pfn, operation)) == GHCB_MSR_PSC_RESP ? 0 : -EPROTO;
}

static int tell_svsm(enum nsvsm_call call, struct nsvsm_guest *guest, u64 first, u64 end,
		     struct nsvsm_status *status)
{
	struct nsvsm_registers regs = { page_to_phys(guest->context), PFN_PHYS(first), end - first };

	return nsvsm_svsm_call(call, &regs, status);
}

/* The SVSM refuses a page that the guest still has validated, and from then on refuses to validate it. */
static int share(struct nsvsm_guest *guest, u64 first, u64 end, struct nsvsm_status *status)
{
	int error = tell_svsm(NSVSM_CALL_SHARE_MEMORY, guest, first, end, status);

	for (u64 pfn = first; !error && pfn < end; pfn++) {
		error = change_page_state(pfn, SNP_PAGE_STATE_SHARED);
		if (!error)
			set_bit(pfn, shared_pages);
		cond_resched();
	}
	return error;
}

static int unshare(struct nsvsm_guest *guest, u64 first, u64 end, struct nsvsm_status *status)
{
	if (guest->mapping)
		unmap_mapping_range(guest->mapping, PFN_PHYS(first), PFN_PHYS(end - first), true);
	for (u64 pfn = first; pfn < end; pfn++) {
		clear_bit(pfn, shared_pages);
		if (change_page_state(pfn, SNP_PAGE_STATE_PRIVATE))
			return -EPROTO;
		cond_resched();
	}
	return tell_svsm(NSVSM_CALL_UNSHARE_MEMORY, guest, first, end, status);
}

static int convert_window(struct nsvsm_guest *guest, u64 first, u64 end, bool shared, struct nsvsm_status *status)
{
	return (shared ? share : unshare)(guest, first, end, status);
}

/* Changes each run of pages that is not in the wanted state already. */
static int convert(struct nsvsm_guest *guest, u64 address, u64 size, bool shared, struct nsvsm_status *status)
{
	u64 first = PHYS_PFN(address), end = PHYS_PFN(address + size), next;
	int error = 0;

	guard(mutex)(&guest->shared_lock);
	for (; !error && first < end; first = next) {
		bool is_shared = test_bit(first, shared_pages);

		next = is_shared ? find_next_zero_bit(shared_pages, end, first) :
				   find_next_bit(shared_pages, end, first);
		if (is_shared != shared)
			error = guest->kind->convert(guest, first, next, shared, status);
	}
	return error;
}

static int convert_for_user(struct nsvsm_guest *guest, union nsvsm_argument *arg, bool shared)
{
	const struct nsvsm_range *range = &arg->range;
	struct nsvsm_claim *claim = nsvsm_find_claim(guest, range->address, range->size);

	if (!guest->has_board || guest->dedication || !claim || !PAGE_ALIGNED(range->address | range->size) ||
	    PFN_PHYS(claim->given) != claim->size)
		return -EINVAL;
	scoped_guard(mutex, &guest->shared_lock)
		claim->write_back = claim->write_back ?: ioremap_cache(claim->start, claim->size);
	if (!claim->write_back)
		return -ENOMEM;
	return convert(guest, range->address, range->size, shared, &arg->status);
}

int nsvsm_share_memory(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	return convert_for_user(guest, arg, true);
}

int nsvsm_unshare_memory(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	return convert_for_user(guest, arg, false);
}

static void unshare_window(struct nsvsm_guest *guest)
{
	for (unsigned int i = 0; i < guest->claim_count; i++) {
		struct nsvsm_claim *claim = guest->claims[i];
		struct nsvsm_status status;

		if (convert(guest, claim->start, claim->size, false, &status))
			claim->lost = true;
	}
}

const struct nsvsm_kind nsvsm_vmpl_kind = { .has_vmpl = true, .convert = convert_window, .end = unshare_window };

/* An ioctl may fault here while it holds the guest's lock, so waiting for the lock could deadlock. */
static vm_fault_t shared_fault(struct vm_fault *fault)
{
	struct nsvsm_guest *guest = fault->vma->vm_file->private_data;
	vm_fault_t result = VM_FAULT_SIGBUS;

	if (!down_read_trylock(&guest->lock))
		return result;
	scoped_guard(mutex, &guest->shared_lock)
		if (nsvsm_find_claim(guest, PFN_PHYS(fault->pgoff), PAGE_SIZE) && test_bit(fault->pgoff, shared_pages))
			result = vmf_insert_pfn_prot(fault->vma, fault->address, fault->pgoff,
						     pgprot_decrypted(fault->vma->vm_page_prot));
	up_read(&guest->lock);
	return result;
}

static const struct vm_operations_struct shared_operations = { .fault = shared_fault };

/* The file's offsets are our physical addresses. A page that is not shared gives SIGBUS. */
int nsvsm_shared_mmap(struct file *file, struct vm_area_struct *area)
{
	struct nsvsm_guest *guest = file->private_data;

	if (!(area->vm_flags & VM_SHARED) || area->vm_pgoff + vma_pages(area) > PHYS_PFN(nsvsm_pool_end))
		return -EINVAL;
	scoped_guard(mutex, &guest->shared_lock)
		guest->mapping = file->f_mapping;
	vm_flags_set(area, VM_PFNMAP | VM_IO | VM_DONTEXPAND | VM_DONTDUMP | VM_DONTCOPY);
	area->vm_ops = &shared_operations;
	return 0;
}
