// SPDX-License-Identifier: GPL-2.0 OR MIT
/* Ending the guest without the PC's means for that, which are L1's. */

#include "guest.h"

#include <linux/kmsg_dump.h>
#include <linux/reboot.h>

static void __noreturn end(enum ending ending)
{
	local_irq_disable();
	smp_store_mb(control()->ending, ending);
	bus_ring();
	for (;;)
		native_halt();
}

/* Linux calls this last before it would reset the machine, on every way there: no notifier sees SysRq's. */
static void last_words(struct kmsg_dumper *dumper, struct kmsg_dump_detail *detail)
{
	if (detail->reason == KMSG_DUMP_OOPS)
		return;
	if (detail->reason == KMSG_DUMP_SHUTDOWN && system_state != SYSTEM_RESTART)
		end(system_state == SYSTEM_POWER_OFF ? POWERED_OFF : HALTED);
	end(RESET);
}

static struct kmsg_dumper dumper = { .dump = last_words, .max_reason = KMSG_DUMP_SHUTDOWN };

/* Without a way to power off, Linux would take that for a halt. */
static void power_off(void)
{
	end(POWERED_OFF);
}

int life_init(void)
{
	return kmsg_dump_register(&dumper) ?: register_platform_power_off(power_off);
}
