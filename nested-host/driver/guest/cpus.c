// SPDX-License-Identifier: GPL-2.0 OR MIT
/* Starting the other vCPUs, on every host. The command line keeps Linux from doing it. */

#include "guest.h"

#include <linux/cpu.h>
#include <linux/mm.h>
#include <linux/vmalloc.h>

#include <asm/x86_init.h>

/*
 * To start a CPU, Linux would write a BIOS vector to page 0 and a code to the CMOS, which no SEV-SNP vCPU reads. Only a
 * paravirtual platform can tell it not to, and the flag is read-only by now.
 */
static void forgo_warm_reset(void)
{
	phys_addr_t flag = slow_virt_to_phys(&x86_platform.legacy.warm_reset);
	struct page *page = pfn_to_page(PHYS_PFN(flag));
	void *alias = vmap(&page, 1, VM_MAP, PAGE_KERNEL);

	if (!alias)
		panic("no memory to turn the warm reset off");
	*(typeof(x86_platform.legacy.warm_reset) *)(alias + offset_in_page(flag)) = 0;
	vunmap(alias);
}

/*
 * A CPU that starts takes its number, and so its stack, from one variable that names the last CPU to be started. L1 can
 * hold a vCPU back until Linux gives up on it, and run it later. So once one has failed, that variable must never change.
 */
int cpus_init(void)
{
	unsigned int cpu;

	forgo_warm_reset();
	for_each_present_cpu(cpu) {
		if (cpu_online(cpu) || !add_cpu(cpu))
			continue;
		pr_notice("CPU %u did not start, so no other will\n", cpu);
		cpu_hotplug_disable();
		break;
	}
	return 0;
}
