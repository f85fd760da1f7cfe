// SPDX-License-Identifier: GPL-2.0 OR MIT
/* Finds the arena, which the image's loader has checked and put in the ACPI tables. Under nested run there is none. */

#include "guest.h"

#include <linux/io.h>
#include <linux/mod_devicetable.h>
#include <linux/module.h>
#include <linux/platform_device.h>

void *arena[ARENA_PIECES];

static int probe(struct platform_device *device)
{
	struct resource *secrets = platform_get_resource(device, IORESOURCE_MEM, ARENA_PIECES);
	int error;

	if (!secrets)
		return -ENODEV;
	for (unsigned int i = 0; i < ARENA_PIECES; i++) {
		struct resource *piece = platform_get_resource(device, IORESOURCE_MEM, i);

		arena[i] = (void __force *)ioremap_encrypted(piece->start, PIECE_SIZE);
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
	.driver = { .name = KBUILD_MODNAME, .acpi_match_table = ids, .suppress_bind_attrs = true },
};

/* It has no exit, since the guest could not end without it. */
static int __init start(void)
{
	return platform_driver_register(&driver);
}
module_init(start);

MODULE_DESCRIPTION("Devices, reports and power-off for a nested guest on dedicated vCPUs");
MODULE_LICENSE("Dual MIT/GPL");
