// SPDX-License-Identifier: GPL-2.0 OR MIT
/* Taking CPUs from Linux for a guest, and giving them back. */

#include "internal.h"

#include "host.h"

#include <linux/cpu.h>
#include <linux/cpuhotplug.h>
#include <linux/delay.h>

#include <asm/svm.h>

/* A guest's MADT has a byte for each, and 255 stands for all. */
#define MAX_APIC_ID 254
#define PATIENCE (10 * HZ)

/*
 * The start of Linux's struct sev_es_runtime_data, which it keeps to itself. An offline CPU waits with its GHCB marked
 * as in use, and under SEV-SNP it comes back with a new VMSA, so the mark stays. The next time it marks the backup,
 * and then Linux panics: "GHCB and Backup GHCB are already in use".
 */
struct ghcb_marks {
	struct ghcb ghcb, backup;
	u8 is_active, is_backup_active;
};

static DEFINE_PER_CPU(struct ghcb_marks *, marks);
static int leaving_state, returning_state;

/* Over `lent`, and so over the choice of CPUs. */
static DEFINE_MUTEX(lending_lock);
static struct cpumask lent;

/* On the CPU itself. */
static int leaving(unsigned int cpu)
{
	nsvsm_watch_leave(cpu);
	guard(irqsave)();
	/* Linux serves this through its GHCB, and leaves the address in the MSR. */
	__rdmsr(MSR_IA32_APICBASE);
	per_cpu(marks, cpu) = __va(__rdmsr(MSR_AMD64_SEV_ES_GHCB));
	return 0;
}

static int returning(unsigned int cpu)
{
	struct ghcb_marks *found = per_cpu(marks, cpu);

	/* A kernel that has no such fault, or keeps something else there, is left alone. */
	if (found && found->is_active == 1 && found->is_backup_active <= 1)
		found->is_active = found->is_backup_active = 0;
	return 0;
}

static int barred(unsigned int cpu)
{
	if (!cpumask_test_cpu(cpu, &lent))
		return returning(cpu);
	pr_warn("CPU %u stays offline, since a guest has it\n", cpu);
	return -EBUSY;
}

static bool can_spare(unsigned int cpu)
{
	return cpu && cpu_online(cpu) && cpu_is_hotpluggable(cpu) && cpu_physical_id(cpu) <= MAX_APIC_ID;
}

unsigned int nsvsm_spare_cpus(void)
{
	unsigned int cpu, count = 0;

	for_each_online_cpu(cpu)
		count += can_spare(cpu);
	return count;
}

/* Linux allows no hotplug while it probes a PCI device, for instance. */
static int change(int (*hotplug)(unsigned int), unsigned int cpu)
{
	unsigned long deadline = jiffies + PATIENCE;
	int error;

	while ((error = hotplug(cpu)) == -EBUSY && time_before(jiffies, deadline))
		msleep(50);
	return error;
}

/* Whatever ran on it has stopped. After a failure, the host may still run the plane's last VMSA. */
int nsvsm_cpu_return(unsigned int cpu)
{
	int error;

	guard(mutex)(&lending_lock);
	cpumask_clear_cpu(cpu, &lent);
	error = change(add_cpu, cpu);
	if (error < 0)
		pr_err("CPU %u did not come back: error %d\n", cpu, error);
	return min(error, 0);
}

/* Takes the last CPU that we can spare offline, and returns its number. */
int nsvsm_cpu_take(void)
{
	guard(mutex)(&lending_lock);
	for (unsigned int cpu = nr_cpu_ids; cpu--;) {
		if (!can_spare(cpu))
			continue;
		/* First, or it could be brought online again at once. */
		cpumask_set_cpu(cpu, &lent);
		/* Linux refuses one whose interrupts have nowhere else to go. */
		if (!change(remove_cpu, cpu))
			return cpu;
		cpumask_clear_cpu(cpu, &lent);
	}
	return -ENXIO;
}

int nsvsm_hotplug_init(void)
{
	if (!nsvsm_under_svsm())
		return 0;
	returning_state = cpuhp_setup_state_nocalls(CPUHP_BP_PREPARE_DYN, "nested-svsm:prepare", barred, NULL);
	if (returning_state < 0)
		return returning_state;
	leaving_state = cpuhp_setup_state_nocalls(CPUHP_AP_ONLINE_DYN, "nested-svsm:online", NULL, leaving);
	return min(leaving_state, 0);
}

void nsvsm_hotplug_exit(void)
{
	if (leaving_state > 0)
		cpuhp_remove_state_nocalls(leaving_state);
	if (returning_state > 0)
		cpuhp_remove_state_nocalls(returning_state);
}
