// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * The ways into a vCPU. With the host's nested run we enter every guest ourselves and get all of its exits, so it
 * reaches nothing but its own memory. Without, the SVSM enters it: for a time slice, or on CPUs that dedicated.c gives
 * it. See docs/reference/host-contract.md.
 */

#include "internal.h"

#include "host.h"

#include <linux/io.h>
#include <linux/nospec.h>
#include <linux/sched/signal.h>
#include <linux/smp.h>

#define MSR_NESTED_RUN_REQUEST 0xe00
#define MSR_NESTED_RUN_RESPONSE 0xe01
#define RUN_BLOCK_VERSION 1
#define EXIT_HALT 0x78
#define EXIT_FAULT 0x400
#define EXIT_VMGEXIT 0x403

/* A time slice ends at this many of our interrupts. If they are all timer ticks, that is about 10 ms. */
#define SLICE_INTERRUPTS DIV_ROUND_UP(HZ, 100)

struct run_block {
	u32 version, asid;
	u64 vmsa;
	struct nsvsm_vcpu_state state;
	u32 range_count, reserved;
	struct {
		u64 guest, l1, pages;
	} ranges[NSVSM_MAX_RANGES + 1];
};

int nsvsm_host_probe(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	return nsvsm_host_offers(NSVSM_NESTED_RUN) ? 0 : -EOPNOTSUPP;
}

int nsvsm_host_start(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	int error = guest->dedication ? 0 : nsvsm_host_probe(guest, arg);

	error = error ?: guest->has_board ? -EEXIST : nsvsm_vmpl_own(guest);
	guest->has_board |= !error;
	return error;
}

static struct nsvsm_vcpu_slot *find_vcpu(struct nsvsm_guest *guest, const struct nsvsm_vcpu *vcpu)
{
	if (!guest->has_board || guest->dedication || vcpu->reserved || vcpu->index >= NSVSM_MAX_VCPUS)
		return NULL;
	return &guest->vcpus[array_index_nospec(vcpu->index, NSVSM_MAX_VCPUS)];
}

static int call_for_vcpu(enum nsvsm_call call, struct nsvsm_guest *guest, u64 vmsa, struct nsvsm_run_page *page,
			 struct nsvsm_status *status)
{
	struct nsvsm_registers regs = { page_to_phys(guest->context), vmsa, page ? __pa(page) : 0 };

	return nsvsm_svsm_call(call, &regs, status);
}

static void describe_memory(struct run_block *block, const struct nsvsm_guest *guest, bool with_page_zero)
{
	block->ranges[0] = (typeof(block->ranges[0])){ .pages = 1 };
	for (unsigned int i = 0; i < guest->range_count; i++) {
		block->ranges[i + with_page_zero].guest = guest->ranges[i].guest;
		block->ranges[i + with_page_zero].l1 = guest->ranges[i].address;
		block->ranges[i + with_page_zero].pages = guest->ranges[i].size >> PAGE_SHIFT;
	}
	block->range_count = guest->range_count + with_page_zero;
}

/* Fills in the run block, but for the vCPU's state. */
static int describe(struct nsvsm_guest *guest, struct nsvsm_vcpu_slot *vcpu, u64 vmsa)
{
	vcpu->block = vcpu->block ?: nsvsm_host_page_alloc();
	if (!vcpu->block)
		return -ENOMEM;
	vcpu->block->version = RUN_BLOCK_VERSION;
	vcpu->block->asid = guest->asid;
	vcpu->block->vmsa = vmsa;
	describe_memory(vcpu->block, guest, false);
	return 0;
}

int nsvsm_vcpu_acquire(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	struct nsvsm_vcpu_slot *vcpu = find_vcpu(guest, &arg->vcpu);
	u64 vmsa = arg->vcpu.vmsa;
	int error;

	if (!vcpu || !(guest->vmpl || guest->asid) || !nsvsm_find_claim(guest, vmsa, PAGE_SIZE))
		return -EINVAL;
	guard(mutex)(&vcpu->lock);
	/* A guest with VMPLs of its own has a VMSA for each, and changes between them. */
	if (vcpu->acquired && guest->kind->has_vmpl)
		return -EEXIST;
	error = describe(guest, vcpu, vmsa);
	if (!error && guest->kind->has_vmpl)
		error = call_for_vcpu(NSVSM_CALL_ACQUIRE_VCPU, guest, vmsa, NULL, &arg->status);
	if (error)
		return error;
	WRITE_ONCE(vcpu->vmsa, vmsa);
	WRITE_ONCE(vcpu->acquired, true);
	return 0;
}

static int call_for_acquired(enum nsvsm_call call, struct nsvsm_guest *guest,
			     struct nsvsm_vcpu_slot *vcpu, struct nsvsm_status *status)
{
	if (!vcpu)
		return -EINVAL;
	guard(mutex)(&vcpu->lock);
	if (!vcpu->acquired)
		return -ENOENT;
	WRITE_ONCE(vcpu->acquired, call != NSVSM_CALL_RELEASE_VCPU);
	return guest->kind->has_vmpl ? call_for_vcpu(call, guest, vcpu->vmsa, NULL, status) : 0;
}

int nsvsm_vcpu_serve(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	return call_for_acquired(NSVSM_CALL_SERVE_VCPU, guest, find_vcpu(guest, &arg->vcpu), &arg->status);
}

int nsvsm_vcpu_release(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	return call_for_acquired(NSVSM_CALL_RELEASE_VCPU, guest, find_vcpu(guest, &arg->vcpu), &arg->status);
}

/* One nested run, from the state in the run block. */
static int enter(struct nsvsm_vcpu_slot *vcpu)
{
	u64 response = MSR_NESTED_RUN_RESPONSE;

	vcpu->block->state.exit = NSVSM_EXIT_INTERRUPT;

	/* A kick either is seen here, or finds the CPU and leaves an interrupt pending, which ends the run. */
	local_irq_disable();
	WRITE_ONCE(vcpu->cpu, smp_processor_id());
	if (!xchg(&vcpu->kicked, false) && !need_resched() && !signal_pending(current))
		response = nsvsm_ask_host(__pa(vcpu->block) | MSR_NESTED_RUN_REQUEST);
	WRITE_ONCE(vcpu->cpu, -1);
	local_irq_enable();

	return response == MSR_NESTED_RUN_RESPONSE ? 0 : -EPROTO;
}

static bool wants_page_zero(const struct nsvsm_guest *guest, const struct nsvsm_vcpu_state *state)
{
	return guest->kind->has_vmpl && state->exit == EXIT_FAULT && state->info2 < PAGE_SIZE;
}

/* If the run ends before the guest has made its access, the guest faults again. */
static int enter_with_page_zero(struct nsvsm_guest *guest, struct nsvsm_vcpu_slot *vcpu)
{
	int error = nsvsm_page_zero_lend(guest->vmpl);

	if (error)
		return error;
	describe_memory(vcpu->block, guest, true);
	cond_resched();
	error = enter(vcpu);
	describe_memory(vcpu->block, guest, false);
	nsvsm_page_zero_take_back();
	return error;
}

int nsvsm_vcpu_run(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	struct nsvsm_vcpu_slot *vcpu = find_vcpu(guest, &arg->vcpu);
	int error;

	if (!vcpu)
		return -EINVAL;
	guard(mutex)(&vcpu->lock);
	if (!vcpu->acquired)
		return -ENOENT;
	vcpu->block->state = arg->vcpu_run.state;
	error = enter(vcpu);
	if (!error && wants_page_zero(guest, &vcpu->block->state))
		error = enter_with_page_zero(guest, vcpu);
	WRITE_ONCE(vcpu->kicked, false);
	arg->vcpu_run.state = vcpu->block->state;
	return error;
}

int nsvsm_vcpu_kick(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	struct nsvsm_vcpu_slot *vcpu = find_vcpu(guest, &arg->vcpu);
	int cpu;

	if (!vcpu)
		return -EINVAL;
	if (xchg(&vcpu->kicked, true))
		return 0;
	guard(preempt)();
	cpu = READ_ONCE(vcpu->cpu);
	if (cpu >= 0 && cpu_online(cpu))
		arch_smp_send_reschedule(cpu);
	return 0;
}

/* An SVSM without END_RUN can only enter a cooperating guest itself. One that has it refuses these arguments. */
int nsvsm_contain_probe(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	struct nsvsm_registers regs = {};
	struct nsvsm_status status;

	if (!nsvsm_host_offers(NSVSM_NESTED_RUN))
		return -EOPNOTSUPP;
	nsvsm_svsm_call(NSVSM_CALL_END_RUN, &regs, &status);
	if (status.svsm != SVSM_ERR_UNSUPPORTED_CALL)
		return 0;
	pr_warn_once("this SVSM is too old to keep cooperating guests from the VM's devices\n");
	return -EOPNOTSUPP;
}

/* The slot that has this VMSA, or else the first that has none. */
static struct nsvsm_vcpu_slot *slot_for(struct nsvsm_guest *guest, u64 vmsa)
{
	for (unsigned int i = 0; i < NSVSM_MAX_VCPUS; i++)
		if (READ_ONCE(guest->vcpus[i].vmsa) == vmsa)
			return &guest->vcpus[i];
	for (unsigned int i = 0; i < NSVSM_MAX_VCPUS; i++)
		if ((cmpxchg(&guest->vcpus[i].vmsa, 0, vmsa) ?: vmsa) == vmsa)
			return &guest->vcpus[i];
	return NULL;
}

/* A cooperating guest may ask the host for one thing, which is the SVSM. */
static bool calls_svsm(const struct nsvsm_vcpu_state *state)
{
	return state->exit == EXIT_VMGEXIT && state->ghcb_msr == GHCB_MSR_VMPL_REQ_LEVEL(0);
}

/* RUN_VCPU in two halves, with nested runs between them. */
static int contained_slice(struct nsvsm_guest *guest, struct nsvsm_vcpu_slot *vcpu, struct nsvsm_run_page *page,
			   struct nsvsm_status *status)
{
	const u64 vmsa = vcpu->vmsa;
	struct nsvsm_vcpu_state state;
	unsigned int interrupts = 0;
	int error;

	error = describe(guest, vcpu, vmsa) ?: call_for_vcpu(NSVSM_CALL_BEGIN_RUN, guest, vmsa, page, status);
	if (status->svsm == SVSM_ERR_INVALID_PARAMETER) {
		/* There is no such vCPU, or none any more. */
		vcpu->block->state = (struct nsvsm_vcpu_state){};
		WRITE_ONCE(vcpu->vmsa, 0);
	}
	if (error)
		return error;
	do {
		cond_resched();
		error = enter(vcpu);
		state = vcpu->block->state;
	} while (!error && state.exit == NSVSM_EXIT_INTERRUPT && ++interrupts < SLICE_INTERRUPTS);
	WRITE_ONCE(vcpu->kicked, false);
	error = call_for_vcpu(NSVSM_CALL_END_RUN, guest, vmsa, page, status) ?: error;

	if (calls_svsm(&state)) {
		vcpu->block->state.ghcb_msr = GHCB_MSR_VMPL_RESP;
	} else if (state.exit != NSVSM_EXIT_INTERRUPT && state.exit != EXIT_HALT) {
		page->exit = NSVSM_RUN_CONTAINED;
		page->length = sizeof(state);
		memcpy(page->data, &state, sizeof(state));
	}
	return error;
}

/* Before LAUNCH_START: how a guest without a board will be entered, and kept from holding a CPU for ever. */
int nsvsm_vcpu_choose(struct nsvsm_guest *guest)
{
	int error;

	guest->contained = !nsvsm_contain_probe(guest, NULL);
	guest->watched = false;
	if (guest->contained || guest->has_board)
		return 0;
	error = nsvsm_planes_probe();
	if (error == -EPROTONOSUPPORT)
		pr_warn_once("this SVSM is too old to take a CPU back from a guest that spins or halts\n");
	guest->watched = !error;
	return guest->watched && num_online_cpus() < 2 ? -ENXIO : 0;
}

static int watched_slice(struct nsvsm_guest *guest, u64 vmsa, struct nsvsm_run_page *page,
			 struct nsvsm_status *status)
{
	struct nsvsm_slice slice;
	int error = nsvsm_watch_begin(&slice, guest->vmpl);

	if (error)
		return error;
	error = call_for_vcpu(NSVSM_CALL_RUN_VCPU, guest, vmsa, page, status);
	nsvsm_watch_end(&slice);
	return error;
}

/* One time slice of a cooperating guest, which has the turn at its VMPL. */
int nsvsm_vcpu_slice(struct nsvsm_guest *guest, u64 vmsa, struct nsvsm_run_page *page, struct nsvsm_status *status)
{
	struct nsvsm_vcpu_slot *vcpu;
	int error;

	if (guest->watched)
		return watched_slice(guest, vmsa, page, status);
	if (!guest->contained)
		return call_for_vcpu(NSVSM_CALL_RUN_VCPU, guest, vmsa, page, status);
	vcpu = slot_for(guest, vmsa);
	if (!vcpu)
		return -ENOSPC;
	/* To wait here would keep the turn from other guests. */
	if (!mutex_trylock(&vcpu->lock))
		return -EBUSY;
	error = vcpu->vmsa == vmsa && !vcpu->acquired ? contained_slice(guest, vcpu, page, status) : -EBUSY;
	mutex_unlock(&vcpu->lock);
	return error;
}

void nsvsm_vcpus_show(struct nsvsm_guest *guest, struct seq_file *out)
{
	if ((!guest->has_board || guest->dedication) && guest->boot_vmsa)
		seq_printf(out, "nsvsm-vcpu:\t0 %llx\n", guest->boot_vmsa);
	for (unsigned int i = 0; i < NSVSM_MAX_VCPUS; i++)
		if (READ_ONCE(guest->vcpus[i].acquired))
			seq_printf(out, "nsvsm-vcpu:\t%x %llx\n", i, READ_ONCE(guest->vcpus[i].vmsa));
}

/* Undoes all of the above, before the guest is decommissioned. */
void nsvsm_vcpus_end(struct nsvsm_guest *guest)
{
	struct nsvsm_status status;

	for (unsigned int i = 0; i < NSVSM_MAX_VCPUS; i++) {
		struct nsvsm_vcpu_slot *vcpu = &guest->vcpus[i];

		call_for_acquired(NSVSM_CALL_RELEASE_VCPU, guest, vcpu, &status);
		nsvsm_host_page_free(vcpu->block);
		vcpu->block = NULL;
		vcpu->vmsa = 0;
	}
	guest->has_board = guest->contained = false;
}
