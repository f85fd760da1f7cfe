// SPDX-License-Identifier: GPL-2.0 OR MIT
/* The board's registers and ports. The instructions would reach the host's, so each access goes through the arena. */

#include "guest.h"

#include "../host.h"

#include <linux/fs.h>
#include <linux/miscdevice.h>
#include <linux/uaccess.h>

static DEFINE_RAW_SPINLOCK(bus_lock);
static u32 posted;

/* L1 has left a stub on its plane of this CPU, which interrupts L1 and comes back. */
void bus_ring(void)
{
	nsvsm_run_stub(l1_vmpl);
}

static void await_at_most(u32 unserved)
{
	while (posted - smp_load_acquire(&control()->served) > unserved)
		cpu_relax();
}

static void post(enum access access, u32 address, u32 value)
{
	await_at_most(RING_SIZE - 1);
	control()->ring[posted % RING_SIZE] = (struct request_slot){ access, address, value };
	smp_store_release(&control()->posted, ++posted);
	if (!xchg(&control()->has_rung, 1))
		bus_ring();
}

u32 bus_read(enum access access, u32 address)
{
	guard(raw_spinlock_irqsave)(&bus_lock);
	post(access, address, 0);
	await_at_most(0);
	return READ_ONCE(control()->answer);
}

/* L1 serves the accesses in order, so a read waits for every earlier write. */
void bus_write(enum access access, u32 address, u32 value)
{
	guard(raw_spinlock_irqsave)(&bus_lock);
	post(access, address, value);
}

/* As with a string instruction, every byte is for the one port that the offset names. */
static ssize_t port_write(struct file *file, const char __user *bytes, size_t count, loff_t *port)
{
	for (size_t i = 0; i < count; i++) {
		u8 byte;

		if (get_user(byte, bytes + i))
			return -EFAULT;
		bus_write(WRITE_PORT, *port, byte);
		cond_resched();
	}
	return count;
}

static ssize_t port_read(struct file *file, char __user *bytes, size_t count, loff_t *port)
{
	return count ? put_user(bus_read(READ_PORT, *port), bytes) ?: 1 : 0;
}

static const struct file_operations port_operations = {
	.owner = THIS_MODULE,
	.read = port_read,
	.write = port_write,
};

static struct miscdevice ports = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "nested-ports",
	.fops = &port_operations,
	.mode = 0600,
};

int bus_init(void)
{
	return misc_register(&ports);
}
