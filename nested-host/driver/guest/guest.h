/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/*
 * The module of the stock Linux guests, which guards their CPUs and devices, and lets them run on dedicated vCPUs.
 * See docs/internals/dedicated-vcpus.md.
 *
 * L1 can change the arena at any moment. Each value is read from it once, and none is used as an address unchecked.
 */
#ifndef NESTED_GUEST_H
#define NESTED_GUEST_H

#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/device.h>
#include <linux/sizes.h>

/* guests/nested-guest-abi has the same, for the VMM. */

#define ARENA_PIECES 4
#define PIECE_SIZE SZ_2M
#define RING_SIZE 256
#define VIRTIO_BASE 0xfe000000
#define VIRTIO_SLOTS 8

enum access { READ_MMIO, WRITE_MMIO, READ_PORT, WRITE_PORT };
enum ending { RUNNING, POWERED_OFF, RESET, HALTED };

struct request_slot {
	u32 access, address, value, reserved;
};

/* The start of the arena. */
struct control {
	/* Ours. */
	u32 posted, ending, vector;
	/* L1's. */
	u32 served __aligned(64), answer, certificates_size;
	/* We set the first and clear the second, and L1 does the opposite. Whoever sets one that was zero rings. */
	u32 has_rung __aligned(64), interrupts;
	struct request_slot ring[RING_SIZE] __aligned(SZ_4K);
	u8 certificates[SZ_16K];
};

static_assert(offsetof(struct control, interrupts) == 0x84 && sizeof(struct control) == 0x6000);

/* main.c */
extern void *arena[ARENA_PIECES];
extern u64 l1_vmpl;

static inline struct control *control(void)
{
	return arena[0];
}

/* bus.c */
void bus_ring(void);
u32 bus_read(enum access access, u32 address);
void bus_write(enum access access, u32 address, u32 value);
int bus_init(void);

int bounce_init(struct device *device);
int cpus_init(void);
int life_init(void);
int reports_init(phys_addr_t secrets);
int transport_init(struct device *parent);

#endif
