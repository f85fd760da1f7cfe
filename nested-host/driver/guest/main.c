// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * Guards every virtio device, and finds the arena, which the image's loader has checked and put in the ACPI tables.
 * Under nested run there is none.
 */

#include "guest.h"

#include <linux/acpi.h>
#include <linux/io.h>
#include <linux/mod_devicetable.h>
#include <linux/module.h>
#include <linux/platform_device.h>
#include <linux/virtio_anchor.h>
#include <linux/virtio_config.h>

#include <asm/tlbflush.h>

void *arena[ARENA_PIECES];
u64 l1_vmpl;

/*
 * Under KVM, Linux takes all between its RAM and 4 GiB for devices, and maps it uncached whatever it is asked. L1 has
 * the same pages cached. No other CPU is online yet.
 */
static void *map_piece(phys_addr_t start)
{
	void *piece = (void __force *)ioremap_encrypted(start, PIECE_SIZE);
	unsigned int level;

	for (size_t done = 0; piece && done < PIECE_SIZE; done += page_level_size(level)) {
		pte_t *entry = lookup_address((unsigned long)piece + done, &level);

		set_pte(entry, pte_clear_flags(*entry, _PAGE_PCD | _PAGE_PWT));
	}
	guard(preempt)();
	__flush_tlb_all();
	return piece;
}

static int probe(struct platform_device *device)
{
	struct resource *secrets = platform_get_resource(device, IORESOURCE_MEM, ARENA_PIECES);
	int error;

	if (!secrets || acpi_dev_uid_to_integer(ACPI_COMPANION(&device->dev), &l1_vmpl))
		return -ENODEV;
	for (unsigned int i = 0; i < ARENA_PIECES; i++) {
		struct resource *piece = platform_get_resource(device, IORESOURCE_MEM, i);

		arena[i] = map_piece(piece->start);
		if (!arena[i])
			return -ENOMEM;
	}
	error = life_init() ?: bus_init() ?: reports_init(secrets->start) ?: bounce_init(&device->dev) ?:
		transport_init(&device->dev);
	/* Half a machine is of no use, and by now a panic reaches L1. */
	if (error)
		panic("the guest cannot reach L1: error %d", error);
	return 0;
}

static const struct acpi_device_id ids[] = { { "NSVM0001" }, {} };

static struct platform_driver driver = {
	.probe = probe,
	.driver = { .name = KBUILD_MODNAME, .acpi_match_table = ids, .suppress_bind_attrs = true,
		    .probe_type = PROBE_FORCE_SYNCHRONOUS },
};

/*
 * When a split ring returns a chain, Linux follows flags that the device can change. L1 could so keep a buffer mapped,
 * and have it copied over whatever the guest puts in that memory later. A packed ring goes by private records.
 *
 * Linux asks this before a driver gets a device, on any transport. After a yes, it refuses one without ACCESS_PLATFORM.
 */
static bool demand_packed_ring(struct virtio_device *device)
{
	if (!virtio_has_feature(device, VIRTIO_F_RING_PACKED))
		__virtio_clear_bit(device, VIRTIO_F_ACCESS_PLATFORM);
	return true;
}

/* It has no exit, since the guest could not end without it. */
static int __init start(void)
{
	virtio_set_mem_acc_cb(demand_packed_ring);
	/* The probe is over by then. */
	return platform_driver_register(&driver) ?: cpus_init();
}
module_init(start);

MODULE_DESCRIPTION("Devices, reports and power-off for a nested guest on dedicated vCPUs");
MODULE_LICENSE("Dual MIT/GPL");
