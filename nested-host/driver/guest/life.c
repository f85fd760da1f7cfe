// SPDX-License-Identifier: GPL-2.0 OR MIT
/* Starting the other vCPUs and ending the guest, without the PC's means for either: those are L1's. */

#include "guest.h"

#include <linux/cpu.h>
#include <linux/kmsg_dump.h>
#include <linux/mm.h>
#include <linux/reboot.h>
#include <linux/vmalloc.h>

#include <asm/x86_init.h>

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

/*
 * To start a CPU, Linux would write a BIOS vector to page 0 and a code to the CMOS, which no SEV-SNP vCPU reads. Only a
 * paravirtual platform can tell it not to, and the flag is read-only by now.
 */
static int forgo_warm_reset(void)
{
	phys_addr_t flag = slow_virt_to_phys(&x86_platform.legacy.warm_reset);
	struct page *page = pfn_to_page(PHYS_PFN(flag));
	void *alias = vmap(&page, 1, VM_MAP, PAGE_KERNEL);

	if (!alias)
		return -ENOMEM;
	*(typeof(x86_platform.legacy.warm_reset) *)(alias + offset_in_page(flag)) = 0;
	vunmap(alias);
	return 0;
}

int life_init(void)
{
	int error = kmsg_dump_register(&dumper) ?: register_platform_power_off(power_off) ?: forgo_warm_reset();
	unsigned int cpu;

	for_each_present_cpu(cpu)
		if (!error && !cpu_online(cpu))
			error = add_cpu(cpu);
	return error;
}
