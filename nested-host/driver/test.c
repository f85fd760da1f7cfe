// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * /dev/nested-svsm-test lets the self-test play a dishonest L1: it does, unchecked, what nested_svsm is
 * careful never to do. Load it only in a VM that you can afford to lose.
 *
 * Reads and writes are private accesses at the guest-physical address that is the file offset. With
 * AS_HOST in the offset they are shared ones, which see what the host sees.
 */

#include "internal.h"

#include "call.h"

#include <linux/fs.h>
#include <linux/io.h>
#include <linux/miscdevice.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

struct test_registers {
	u64 rax;
	struct nsvsm_registers rest;
};

/* Any SVSM call, once. */
#define TEST_CALL _IOWR(0xb9, 0x80, struct test_registers)
/* RMPADJUST of the 4 KiB page at the guest-physical address in RAX. */
#define TEST_RMPADJUST _IOWR(0xb9, 0x81, struct test_registers)
/* Sends the GHCB MSR request in RAX to the hypervisor. */
#define TEST_GHCB_MSR _IOWR(0xb9, 0x82, struct test_registers)
/* RUN_VCPU, once, with a warden that ends the time slice of the VMPL in RAX. */
#define TEST_WATCHED_RUN _IOWR(0xb9, 0x83, struct test_registers)

#define AS_HOST BIT_ULL(62)

static void *map_page(phys_addr_t page)
{
	if (page & AS_HOST)
		return (void __force *)ioremap_cache(page & ~AS_HOST, PAGE_SIZE);
	if (page_is_ram(PHYS_PFN(page)))
		return __va(page);
	return (void __force *)ioremap_encrypted(page, PAGE_SIZE);
}

static void unmap_page(void *mapping)
{
	if (is_vmalloc_addr(mapping))
		iounmap((void __iomem __force *)mapping);
}

/* Stops at the end of the page. */
static ssize_t transfer(void __user *user, size_t size, loff_t *address, bool write)
{
	size_t offset = offset_in_page(*address);
	void *page = map_page(*address - offset);
	unsigned long missed;

	if (!page)
		return -ENOMEM;
	size = min(size, PAGE_SIZE - offset);
	/* Not copy_to_user(), whose hardening refuses the kernel's own pages. */
	if (access_ok(user, size))
		missed = write ? raw_copy_from_user(page + offset, user, size) :
				 raw_copy_to_user(user, page + offset, size);
	else
		missed = size;
	unmap_page(page);
	if (missed)
		return -EFAULT;
	*address += size;
	return size;
}

static ssize_t test_read(struct file *file, char __user *user, size_t size, loff_t *address)
{
	return transfer(user, size, address, false);
}

static ssize_t test_write(struct file *file, const char __user *user, size_t size, loff_t *address)
{
	return transfer((void __user *)user, size, address, true);
}

static int adjust(struct test_registers *regs)
{
	void *page = map_page(regs->rax & PAGE_MASK);

	if (!page)
		return -ENOMEM;
	regs->rax = rmpadjust((unsigned long)page, RMP_PG_SIZE_4K, regs->rest.rdx);
	unmap_page(page);
	return 0;
}

static u64 ask_hypervisor(u64 request)
{
	u64 ghcb, response;

	guard(irqsave)();
	ghcb = __rdmsr(MSR_AMD64_SEV_ES_GHCB);
	nsvsm_write_ghcb_msr(request);
	asm volatile("rep; vmmcall" ::: "memory");
	response = __rdmsr(MSR_AMD64_SEV_ES_GHCB);
	nsvsm_write_ghcb_msr(ghcb);
	return response;
}

static int watched_run(struct test_registers *regs)
{
	struct nsvsm_slice slice;
	int error = nsvsm_watch_begin(&slice, regs->rax);

	if (error)
		return error;
	regs->rax = nsvsm_call_once(NESTED_PROTOCOL << 32 | NSVSM_CALL_RUN_VCPU, &regs->rest);
	nsvsm_watch_end(&slice);
	return 0;
}

static long test_ioctl(struct file *file, unsigned int request, unsigned long pointer)
{
	void __user *user = (void __user *)pointer;
	struct test_registers regs;
	int error = 0;

	if (copy_from_user(&regs, user, sizeof(regs)))
		return -EFAULT;
	switch (request) {
	case TEST_CALL:
		regs.rax = nsvsm_call_once(regs.rax, &regs.rest);
		break;
	case TEST_WATCHED_RUN:
		error = watched_run(&regs);
		break;
	case TEST_RMPADJUST:
		error = adjust(&regs);
		break;
	case TEST_GHCB_MSR:
		regs.rax = ask_hypervisor(regs.rax);
		break;
	default:
		return -ENOTTY;
	}
	return copy_to_user(user, &regs, sizeof(regs)) ? -EFAULT : error;
}

static int test_open(struct inode *inode, struct file *file)
{
	if (!capable(CAP_SYS_RAWIO))
		return -EPERM;
	return nsvsm_under_svsm() ? nsvsm_pool_accept_free() : -ENODEV;
}

static const struct file_operations test_fops = {
	.owner = THIS_MODULE,
	.open = test_open,
	.llseek = default_llseek,
	.read = test_read,
	.write = test_write,
	.unlocked_ioctl = test_ioctl,
};

static struct miscdevice device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "nested-svsm-test",
	.fops = &test_fops,
	.mode = 0600,
};
module_misc_device(device);

MODULE_DESCRIPTION("Unchecked memory accesses and SVSM calls, for the nested-svsm self-test");
MODULE_LICENSE("Dual MIT/GPL");
