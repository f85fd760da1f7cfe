// SPDX-License-Identifier: GPL-2.0 OR MIT
/* /dev/nested-svsm: each open file is one guest, which ends when the file is closed. */

#include "internal.h"

#include "vtpm.h"

#include <linux/fs.h>
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/seq_file.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#define NEEDS_CONTEXT BIT(0)
#define EXCLUSIVE BIT(1)

static const struct operation {
	unsigned int request;
	nsvsm_handler *handler;
	unsigned int flags;
} operations[] = {
	{ NSVSM_PLATFORM_STATUS, nsvsm_platform_status, 0 },
	{ NSVSM_FIND_ROOM, nsvsm_find_room, 0 },
	{ NSVSM_POOL_STATUS, nsvsm_pool_status, 0 },
	{ NSVSM_CLAIM_ROOM, nsvsm_claim_room, EXCLUSIVE },
	{ NSVSM_CREATE, nsvsm_create, EXCLUSIVE },
	{ NSVSM_CLAIM_MEMORY, nsvsm_claim_memory, EXCLUSIVE },
	{ NSVSM_WRITE_MEMORY, nsvsm_write_memory, 0 },
	{ NSVSM_GIVE_MEMORY, nsvsm_give_memory, NEEDS_CONTEXT | EXCLUSIVE },
	{ NSVSM_LAUNCH_START, nsvsm_launch_start, NEEDS_CONTEXT | EXCLUSIVE },
	{ NSVSM_LAUNCH_UPDATE, nsvsm_launch_update, NEEDS_CONTEXT },
	{ NSVSM_LAUNCH_MEMORY, nsvsm_launch_memory, NEEDS_CONTEXT },
	{ NSVSM_LAUNCH_FINISH, nsvsm_launch_finish, NEEDS_CONTEXT },
	{ NSVSM_GUEST_STATUS, nsvsm_guest_status, NEEDS_CONTEXT },
	{ NSVSM_GUEST_REQUEST, nsvsm_guest_request, NEEDS_CONTEXT },
	{ NSVSM_RUN, nsvsm_run, NEEDS_CONTEXT },
	{ NSVSM_DESTROY, nsvsm_destroy, EXCLUSIVE },
	{ NSVSM_SET_ACCESS, nsvsm_set_access, NEEDS_CONTEXT },
	{ NSVSM_OPEN_MEMORY, nsvsm_open_memory, NEEDS_CONTEXT },
	{ NSVSM_TRAP_VCPU, nsvsm_trap_vcpu, NEEDS_CONTEXT },
	{ NSVSM_DEBUG_READ, nsvsm_debug_read, NEEDS_CONTEXT },
	{ NSVSM_DEBUG_WRITE, nsvsm_debug_write, NEEDS_CONTEXT },
	{ NSVSM_HOST_PROBE, nsvsm_host_probe, 0 },
	{ NSVSM_CONTAIN_PROBE, nsvsm_contain_probe, 0 },
	{ NSVSM_HOST_START, nsvsm_host_start, NEEDS_CONTEXT | EXCLUSIVE },
	{ NSVSM_VCPU_ACQUIRE, nsvsm_vcpu_acquire, NEEDS_CONTEXT },
	{ NSVSM_VCPU_RELEASE, nsvsm_vcpu_release, NEEDS_CONTEXT },
	{ NSVSM_VCPU_SERVE, nsvsm_vcpu_serve, NEEDS_CONTEXT },
	{ NSVSM_VCPU_KICK, nsvsm_vcpu_kick, NEEDS_CONTEXT },
	{ NSVSM_VCPU_RUN, nsvsm_vcpu_run, NEEDS_CONTEXT },
	{ NSVSM_SHARE_MEMORY, nsvsm_share_memory, NEEDS_CONTEXT },
	{ NSVSM_UNSHARE_MEMORY, nsvsm_unshare_memory, NEEDS_CONTEXT },
	{ NSVSM_DEDICATE, nsvsm_dedicate, EXCLUSIVE },
	{ NSVSM_DEDICATED_START, nsvsm_dedicated_start, NEEDS_CONTEXT | EXCLUSIVE },
	{ NSVSM_RING, nsvsm_ring, NEEDS_CONTEXT },
	{ NSVSM_KEYED_CREATE, nsvsm_keyed_create, EXCLUSIVE },
	{ NSVSM_KEYED_MAP, nsvsm_keyed_map, NEEDS_CONTEXT | EXCLUSIVE },
	{ NSVSM_KEYED_ADD_PAGE, nsvsm_keyed_add_page, NEEDS_CONTEXT | EXCLUSIVE },
	{ NSVSM_KEYED_SMASH, nsvsm_keyed_smash, NEEDS_CONTEXT },
	{ NSVSM_KEYED_ENDORSE, nsvsm_keyed_endorse, NEEDS_CONTEXT },
};

static const struct operation *find_operation(unsigned int request)
{
	for (size_t i = 0; i < ARRAY_SIZE(operations); i++)
		if (operations[i].request == request)
			return &operations[i];
	return NULL;
}

static int perform(const struct operation *op, struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	bool exclusive = op->flags & EXCLUSIVE;
	int error = exclusive ? down_write_killable(&guest->lock) : down_read_killable(&guest->lock);

	if (error)
		return error;
	if (op->flags & NEEDS_CONTEXT && !guest->context)
		error = -ENOENT;
	else
		error = op->handler(guest, arg);
	if (exclusive)
		up_write(&guest->lock);
	else
		up_read(&guest->lock);
	return error;
}

static long device_ioctl(struct file *file, unsigned int request, unsigned long pointer)
{
	const struct operation *op = find_operation(request);
	void __user *user = (void __user *)pointer;
	size_t size = _IOC_SIZE(request);
	union nsvsm_argument arg;
	int error;

	if (request == NSVSM_GET_VERSION)
		return NSVSM_API_VERSION;
	if (!op || size > sizeof(arg))
		return -ENOTTY;
	if (copy_from_user(&arg, user, size))
		return -EFAULT;
	arg.status = (struct nsvsm_status){};
	error = perform(op, file->private_data, &arg);
	return copy_to_user(user, &arg, size) ? -EFAULT : error;
}

static int device_open(struct inode *inode, struct file *file)
{
	struct nsvsm_guest *guest;
	int error = nsvsm_svsm_probe();

	if (error)
		return error;
	guest = kzalloc(sizeof(*guest), GFP_KERNEL_ACCOUNT);
	if (!guest)
		return -ENOMEM;
	guest->file = file;
	guest->kind = &nsvsm_vmpl_kind;
	init_rwsem(&guest->lock);
	mutex_init(&guest->shared_lock);
	for (unsigned int i = 0; i < NSVSM_MAX_VCPUS; i++) {
		mutex_init(&guest->vcpus[i].lock);
		guest->vcpus[i].cpu = -1;
	}
	file->private_data = guest;
	return nonseekable_open(inode, file);
}

static int device_release(struct inode *inode, struct file *file)
{
	union nsvsm_argument arg = { .status = {} };

	if (nsvsm_destroy(file->private_data, &arg))
		pr_err("teardown failed: SVSM status %#x, firmware status %#x\n", arg.status.svsm,
		       arg.status.firmware);
	kfree(file->private_data);
	return 0;
}

static void device_show_fdinfo(struct seq_file *out, struct file *file)
{
	struct nsvsm_guest *guest = file->private_data;

	if (down_read_killable(&guest->lock))
		return;
	for (unsigned int i = 0; i < guest->claim_count; i++)
		seq_printf(out, "nsvsm-range:\t%llx %llx\n", guest->claims[i]->start, guest->claims[i]->size);
	nsvsm_vcpus_show(guest, out);
	nsvsm_dedication_show(guest->dedication, out);
	up_read(&guest->lock);
}

static int device_mmap(struct file *file, struct vm_area_struct *area)
{
	if (area->vm_pgoff == PHYS_PFN(NSVSM_ARENA_OFFSET))
		return nsvsm_dedication_mmap(file->private_data, area);
	return nsvsm_shared_mmap(file, area);
}

static const struct file_operations device_fops = {
	.owner = THIS_MODULE,
	.open = device_open,
	.release = device_release,
	.unlocked_ioctl = device_ioctl,
	.compat_ioctl = compat_ptr_ioctl,
	.mmap = device_mmap,
	.show_fdinfo = device_show_fdinfo,
};

/* Asking this is far quicker than loading the vTPM's module to find out. */
static ssize_t has_vtpm_show(struct device *dev, struct device_attribute *attribute, char *text)
{
	return sysfs_emit(text, "%d\n", vtpm_is_offered());
}
static DEVICE_ATTR_ADMIN_RO(has_vtpm);

static struct attribute *device_attrs[] = { &dev_attr_has_vtpm.attr, NULL };
ATTRIBUTE_GROUPS(device);

/* The device exists on any machine, so that opening it can say what the machine lacks. */
static struct miscdevice device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "nested-svsm",
	.fops = &device_fops,
	.groups = device_groups,
	.mode = 0600,
};

static int __init device_init(void)
{
	int error;

	nsvsm_accept_init();
	nsvsm_pool_init();
	nsvsm_watch_init();
	error = nsvsm_shared_init() ?: nsvsm_hotplug_init() ?: misc_register(&device);
	if (error) {
		nsvsm_hotplug_exit();
		nsvsm_shared_exit();
	}
	return error;
}
module_init(device_init);

static void __exit device_exit(void)
{
	misc_deregister(&device);
	nsvsm_hotplug_exit();
	nsvsm_watch_exit();
	nsvsm_shared_exit();
}
module_exit(device_exit);

MODULE_DESCRIPTION("Launches nested SEV-SNP guests through an SVSM's virtual AMD-SP");
MODULE_LICENSE("Dual MIT/GPL");
