// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * Stubs: tiny vCPUs of ours that the host runs on any plane of any CPU. Only code on a plane can stop that plane, or
 * send an interrupt within it. See docs/internals/dedicated-vcpus.md.
 */

#include "internal.h"

#include "host.h"

#include <linux/slab.h>

#include <asm/apicdef.h>
#include <asm/desc.h>
#include <asm/svm.h>
#include <asm/trapnr.h>

#define STUB_APIC_ID U32_MAX
#define MSR_X2APIC_COMMAND (APIC_BASE_MSR + (APIC_ICR >> 4))
/* Flat 64-bit code. */
#define CODE_ATTRIBUTES 0xa9b

/* In one block, whose second page is never at a 2 MiB boundary, where no VMSA may lie. */
struct stub_pages {
	pgd_t root[PTRS_PER_PGD];
	union {
		struct sev_es_save_area vmsa;
		u8 vmsa_page[PAGE_SIZE];
	};
	gate_desc idt[X86_TRAP_NMI + 1];
	struct desc_struct gdt[GDT_ENTRY_KERNEL_CS + 1];
	u8 stack[PAGE_SIZE] __aligned(16);
	struct nsvsm_stub stub;
};

void nsvsm_stub_nmi(void);

static struct stub_pages *pages_of(struct nsvsm_stub *stub)
{
	return container_of(stub, struct stub_pages, stub);
}

static __always_inline void exit_to_host(u64 msr)
{
	asm volatile("wrmsr; rep; vmmcall"
		     :
		     : "c"(MSR_AMD64_SEV_ES_GHCB), "a"((u32)msr), "d"((u32)(msr >> 32))
		     : "memory");
}

static __always_inline void request(struct nsvsm_stub *stub, u64 code, u64 info)
{
	struct ghcb *ghcb = stub->ghcb;

	ghcb->protocol_version = 2;
	ghcb->ghcb_usage = GHCB_DEFAULT_USAGE;
	ghcb_set_sw_exit_code(ghcb, code);
	ghcb_set_sw_exit_info_1(ghcb, info);
	ghcb_set_sw_exit_info_2(ghcb, 0);
	exit_to_host(stub->ghcb_address);
}

static __always_inline void write_msr(struct nsvsm_stub *stub, u32 msr, u64 value)
{
	ghcb_set_rcx(stub->ghcb, msr);
	ghcb_set_rax(stub->ghcb, (u32)value);
	ghcb_set_rdx(stub->ghcb, value >> 32);
	request(stub, SVM_EXIT_MSR, 1);
}

/* It has our page tables, and nothing else of Linux's: no per-CPU data, and no handler for any exception. */
static void notrace __noreturn __no_stack_protector stub_main(struct nsvsm_stub *stub)
{
	for (;;) {
		if (READ_ONCE(stub->must_halt) && !stub->is_new_here) {
			/* If the stub has had an NMI, KVM would block the next even for the VMSA that follows. */
			request(stub, SVM_VMGEXIT_NMI_COMPLETE, 0);
			WRITE_ONCE(stub->has_halted, true);
			asm volatile("hlt");
		} else if (READ_ONCE(stub->is_new_here)) {
			exit_to_host(GHCB_MSR_REG_GPA_REQ_VAL(stub->ghcb_address >> PAGE_SHIFT));
			write_msr(stub, MSR_IA32_APICBASE, APIC_DEFAULT_PHYS_BASE | stub->apic_mode);
			WRITE_ONCE(stub->is_new_here, false);
			exit_to_host(GHCB_MSR_VMPL_REQ_LEVEL(stub->first_vmpl));
		} else {
			if (stub->ghcb)
				write_msr(stub, MSR_X2APIC_COMMAND, READ_ONCE(stub->command));
			exit_to_host(GHCB_MSR_VMPL_REQ_LEVEL(stub->next_vmpl));
		}
	}
}

static void fill(struct stub_pages *pages)
{
	struct sev_es_save_area *vmsa = &pages->vmsa;

	/* Linux never changes the upper half of the root table, which all of them have in common. */
	memcpy(pages->root + PGD_KERNEL_START, current->active_mm->pgd + PGD_KERNEL_START,
	       (PTRS_PER_PGD - PGD_KERNEL_START) * sizeof(pgd_t));
	pages->gdt[GDT_ENTRY_KERNEL_CS] = (struct desc_struct)GDT_ENTRY_INIT(DESC_CODE64, 0, 0xfffff);
	pack_gate(&pages->idt[X86_TRAP_NMI], GATE_INTERRUPT, (unsigned long)nsvsm_stub_nmi, 0, 0, __KERNEL_CS);

	vmsa->cs = (struct vmcb_seg){ .selector = __KERNEL_CS, .attrib = CODE_ATTRIBUTES, .limit = U32_MAX };
	vmsa->gdtr = (struct vmcb_seg){ .limit = sizeof(pages->gdt) - 1, .base = (u64)pages->gdt };
	vmsa->idtr = (struct vmcb_seg){ .limit = sizeof(pages->idt) - 1, .base = (u64)pages->idt };
	vmsa->cr0 = CR0_STATE;
	vmsa->cr3 = __sme_pa(pages->root);
	vmsa->cr4 = __read_cr4() & (X86_CR4_PAE | X86_CR4_MCE | X86_CR4_LA57);
	vmsa->efer = EFER_SVME | EFER_LME | EFER_LMA | EFER_NX;
	vmsa->dr6 = 0xffff0ff0;
	vmsa->dr7 = 0x400;
	vmsa->rflags = X86_EFLAGS_FIXED;
	vmsa->g_pat = __rdmsr(MSR_IA32_CR_PAT);
	vmsa->xcr0 = 1;
	vmsa->mxcsr = 0x1f80;
	vmsa->rip = (u64)stub_main;
	vmsa->rdi = (u64)&pages->stub;
	vmsa->rsp = (u64)(pages->stack + sizeof(pages->stack)) - sizeof(long);
	vmsa->vmpl = snp_vmpl;
	vmsa->sev_features = __rdmsr(MSR_AMD64_SEV) >> 2;
}

static void free_stub(struct stub_pages *pages)
{
	nsvsm_host_page_free(pages->stub.ghcb);
	free_pages((unsigned long)pages, get_order(sizeof(*pages)));
}

/* A stub that `rings` has a GHCB, through which it sends its command each time it is run. */
struct nsvsm_stub *nsvsm_stub_create(bool rings)
{
	struct stub_pages *pages = (void *)__get_free_pages(GFP_KERNEL | __GFP_ZERO, get_order(sizeof(*pages)));
	struct nsvsm_registers regs = { .r8 = STUB_APIC_ID };
	struct nsvsm_status status;

	if (!pages)
		return ERR_PTR(-ENOMEM);
	if (rings) {
		pages->stub.ghcb = nsvsm_host_page_alloc();
		if (!pages->stub.ghcb) {
			free_stub(pages);
			return ERR_PTR(-ENOMEM);
		}
		pages->stub.ghcb_address = __pa(pages->stub.ghcb);
	}
	fill(pages);
	regs.rcx = __pa(&pages->vmsa);
	/* The SVSM wants a calling area, though it never looks at a stub's. */
	regs.rdx = __pa(pages->root);
	if (!nsvsm_svsm_core_call(SVSM_CORE_CREATE_VCPU, &regs, &status))
		return &pages->stub;
	if (!nsvsm_svsm_may_hold_page(&status))
		free_stub(pages);
	return ERR_PTR(-EPROTO);
}

/* No plane that the host may still run has the stub. */
void nsvsm_stub_destroy(struct nsvsm_stub *stub)
{
	struct nsvsm_registers regs = {};
	struct nsvsm_status status;

	if (IS_ERR_OR_NULL(stub))
		return;
	regs.rcx = __pa(&pages_of(stub)->vmsa);
	if (nsvsm_svsm_core_call(SVSM_CORE_DELETE_VCPU, &regs, &status))
		pr_err("leaking the VMSA at %#llx\n", regs.rcx);
	else
		free_stub(pages_of(stub));
}

/* Puts the stub on one plane of a CPU, in place of whatever runs there. It does not sleep. */
int nsvsm_eject(unsigned int cpu, unsigned int vmpl, struct nsvsm_stub *stub)
{
	struct nsvsm_registers regs = { cpu_physical_id(cpu), __pa(&pages_of(stub)->vmsa), vmpl };

	/* The host sets the bit on the first CPU, and a write would clear it. */
	stub->apic_mode = MSR_IA32_APICBASE_ENABLE | X2APIC_ENABLE | (cpu ? 0 : MSR_IA32_APICBASE_BSP);
	return nsvsm_svsm_try(NSVSM_CALL_EJECT, &regs) ? -EIO : 0;
}
