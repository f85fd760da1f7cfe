// SPDX-License-Identifier: GPL-2.0 OR MIT
/* A guest that has whole CPUs of ours, on a host with planes. See docs/internals/dedicated-vcpus.md. */

#include "internal.h"

#include "doorbell.h"
#include "host.h"

#include <linux/capability.h>
#include <linux/delay.h>
#include <linux/eventfd.h>
#include <linux/module.h>

/* How long the host may take to run a stub. */
#define PATIENCE (30 * HZ)

struct seat {
	unsigned int cpu;
	/* Takes the place of our offline CPU. The guest runs it to ring for us. */
	struct nsvsm_stub *stub;
	struct nsvsm_stub *ejector;
	bool has_stub;
};

struct nsvsm_dedication {
	/* The first is the guest's boot vCPU. */
	struct seat seats[NSVSM_MAX_DEDICATED];
	unsigned int count;
	struct nsvsm_arena arena;
	/* From the start on. */
	struct eventfd_ctx *rung;
	int irq;
	bool runs;
	/* Rings for the guest, from its plane of whichever of our CPUs. */
	struct nsvsm_stub *bell;
	spinlock_t bell_lock;
	struct cpumask has_bell;
};

static u64 interrupt_command(unsigned int cpu, u8 vector)
{
	return (u64)cpu_physical_id(cpu) << 32 | vector;
}

static int take_cpus(struct nsvsm_dedication *dedication, struct nsvsm_dedicate *request)
{
	int error = nsvsm_arena_alloc(&dedication->arena);

	if (error)
		return error;
	for (unsigned int i = 0; i < NSVSM_ARENA_PIECES; i++)
		request->arena[i] = page_to_phys(dedication->arena.pieces[i]);
	while (dedication->count < request->cpus) {
		int cpu = nsvsm_cpu_take();

		if (cpu < 0)
			return cpu;
		request->apic_ids[dedication->count] = cpu_physical_id(cpu);
		dedication->seats[dedication->count++].cpu = cpu;
	}
	return 0;
}

int nsvsm_dedicate(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	struct nsvsm_dedicate *request = &arg->dedicate;
	struct nsvsm_dedication *dedication;
	int error = nsvsm_planes_probe();

	*request = (struct nsvsm_dedicate){ .cpus = request->cpus, .spare = nsvsm_spare_cpus(), .vmpl = snp_vmpl };
	if (error || !request->cpus)
		return error;
	/* It takes CPUs from everyone, and gives the guest's kernel the host's power over us. */
	if (!capable(CAP_SYS_ADMIN))
		return -EPERM;
	if (guest->context || guest->dedication)
		return -EEXIST;
	if (request->cpus > min(request->spare, NSVSM_MAX_DEDICATED))
		return -ENXIO;
	dedication = kzalloc(sizeof(*dedication), GFP_KERNEL_ACCOUNT);
	if (!dedication)
		return -ENOMEM;
	spin_lock_init(&dedication->bell_lock);
	error = take_cpus(dedication, request);
	scoped_guard(mutex, &guest->shared_lock)
		guest->dedication = dedication;
	if (error)
		nsvsm_dedication_end(guest);
	return error;
}

int nsvsm_dedication_mmap(struct nsvsm_guest *guest, struct vm_area_struct *area)
{
	guard(mutex)(&guest->shared_lock);
	return guest->dedication ? nsvsm_arena_mmap(&guest->dedication->arena, area) : -EINVAL;
}

void nsvsm_dedication_show(struct nsvsm_dedication *dedication, struct seq_file *out)
{
	for (unsigned int i = 0; dedication && i < NSVSM_ARENA_PIECES; i++)
		seq_printf(out, "nsvsm-arena:\t%llx %lx\n", page_to_phys(dedication->arena.pieces[i]), PMD_SIZE);
}

static irqreturn_t rung(int irq, void *dedication)
{
	eventfd_signal(((struct nsvsm_dedication *)dedication)->rung);
	return IRQ_HANDLED;
}

static int call_for_guest(enum nsvsm_call call, struct nsvsm_guest *guest, u64 rdx, u64 r8,
			  struct nsvsm_status *status)
{
	struct nsvsm_registers regs = { page_to_phys(guest->context), rdx, r8 };

	return nsvsm_svsm_call(call, &regs, status);
}

/* The stub starts in place of our offline CPU, and hands that CPU to the SVSM. `vmsa` is 0 but for the first seat. */
static int hand_over(struct nsvsm_guest *guest, struct seat *seat, u64 vmsa, struct nsvsm_status *status)
{
	unsigned long deadline = jiffies + PATIENCE;
	int error;

	seat->ejector = nsvsm_ejector(seat->cpu, guest->vmpl);
	seat->stub = nsvsm_stub_create(true);
	error = PTR_ERR_OR_ZERO(seat->ejector) ?: PTR_ERR_OR_ZERO(seat->stub) ?:
		call_for_guest(NSVSM_CALL_BIND_CPU, guest, vmsa, cpu_physical_id(seat->cpu), status);
	if (error)
		return error;
	seat->stub->is_new_here = true;
	seat->stub->command = interrupt_command(0, nsvsm_doorbell_vector(guest->dedication->irq));
	seat->stub->next_vmpl = guest->vmpl;
	if (nsvsm_eject(seat->cpu, snp_vmpl, seat->stub))
		return -EPROTO;
	seat->has_stub = true;
	while (READ_ONCE(seat->stub->is_new_here)) {
		if (time_after(jiffies, deadline))
			return -ETIMEDOUT;
		usleep_range(200, 400);
	}
	return 0;
}

int nsvsm_dedicated_start(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	struct nsvsm_dedication *dedication = guest->dedication;
	struct eventfd_ctx *file;
	int error;

	if (!dedication || dedication->rung || !guest->has_board || !guest->vmpl || !guest->boot_vmsa)
		return -EINVAL;
	file = eventfd_ctx_fdget(arg->number.value);
	if (IS_ERR(file))
		return PTR_ERR(file);
	dedication->rung = file;
	dedication->irq = nsvsm_doorbell_request(rung, dedication);
	dedication->bell = nsvsm_stub_create(true);
	error = min(dedication->irq, 0) ?: PTR_ERR_OR_ZERO(dedication->bell) ?:
		nsvsm_arena_open(&dedication->arena, guest->vmpl) ?:
		call_for_guest(NSVSM_CALL_ACQUIRE_VCPU, guest, guest->boot_vmsa, 0, &arg->status);
	/* The boot vCPU comes last, since it starts the others. */
	for (unsigned int i = dedication->count; !error && i--;)
		error = hand_over(guest, &dedication->seats[i], i ? 0 : guest->boot_vmsa, &arg->status);
	dedication->runs = !error;
	/* Our caller would repeat the request, and this is the only one. */
	return error == -EINTR ? -ECANCELED : error;
}

int nsvsm_ring(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	struct nsvsm_dedication *dedication = guest->dedication;
	struct nsvsm_stub *bell;
	unsigned int cpu;

	if (!dedication || !dedication->runs || arg->number.value < FIRST_EXTERNAL_VECTOR ||
	    arg->number.value > U8_MAX)
		return -EINVAL;
	bell = dedication->bell;
	guard(spinlock_irq)(&dedication->bell_lock);
	cpu = smp_processor_id();
	bell->command = interrupt_command(dedication->seats[0].cpu, arg->number.value);
	if (!cpumask_test_cpu(cpu, &dedication->has_bell)) {
		bell->is_new_here = true;
		bell->first_vmpl = bell->next_vmpl = snp_vmpl;
		if (nsvsm_eject(cpu, guest->vmpl, bell))
			return -EPROTO;
		nsvsm_run_stub(guest->vmpl);
		cpumask_set_cpu(cpu, &dedication->has_bell);
	}
	nsvsm_run_stub(guest->vmpl);
	return 0;
}

/*
 * The ejector stops the guest's plane, the SVSM finds the CPU unbound and runs ours, and our stub halts there. From
 * then on nothing runs the guest's plane again. Until then the guest may put another VMSA on it, so we repeat.
 */
static bool recall(struct seat *seat, unsigned int vmpl)
{
	unsigned long deadline = jiffies + PATIENCE;

	while (seat->has_stub && !READ_ONCE(seat->stub->has_halted)) {
		if (time_after(jiffies, deadline))
			return false;
		nsvsm_eject(seat->cpu, vmpl, seat->ejector);
		usleep_range(1000, 2000);
	}
	return true;
}

/* Returns false if a CPU is still the guest's. The SVSM would wait for ever to stop that vCPU, so the guest must stay. */
bool nsvsm_dedication_end(struct nsvsm_guest *guest)
{
	struct nsvsm_dedication *dedication = guest->dedication;
	struct nsvsm_status status;
	bool is_stopped = true;

	if (!dedication)
		return true;
	scoped_guard(mutex, &guest->shared_lock)
		guest->dedication = NULL;
	guest->was_dedicated = true;
	for (unsigned int i = 0; i < dedication->count; i++)
		if (dedication->seats[i].has_stub)
			WRITE_ONCE(dedication->seats[i].stub->must_halt, true);
	if (dedication->rung)
		call_for_guest(NSVSM_CALL_UNBIND_CPUS, guest, 0, 0, &status);
	for (unsigned int i = 0; i < dedication->count; i++)
		is_stopped &= recall(&dedication->seats[i], guest->vmpl);
	if (!is_stopped) {
		pr_err("the host does not stop a guest: its CPUs, memory and VMPL are lost until reboot\n");
		/* Its stubs are our code. */
		__module_get(THIS_MODULE);
		return false;
	}

	for (unsigned int i = dedication->count; i--;) {
		if (!nsvsm_cpu_return(dedication->seats[i].cpu))
			nsvsm_stub_destroy(dedication->seats[i].stub);
		else
			__module_get(THIS_MODULE);
	}
	nsvsm_stub_destroy(dedication->bell);
	if (dedication->irq > 0)
		nsvsm_doorbell_free(dedication->irq, dedication);
	if (dedication->rung)
		eventfd_ctx_put(dedication->rung);
	nsvsm_arena_free(&dedication->arena);
	kfree(dedication);
	return true;
}
