/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/* One call to the SVSM. The kernel exports no general way to make it, so this uses the GHCB MSR protocol. */
#ifndef NESTED_SVSM_CALL_H
#define NESTED_SVSM_CALL_H

#include <linux/cc_platform.h>
#include <linux/irqflags.h>

#include <asm/msr.h>
#include <asm/sev.h>

#define NESTED_PROTOCOL 0x4e535600ULL

/* Newer kernels have renamed native_wrmsrl(), so this uses no helper of theirs. */
static inline void nsvsm_write_ghcb_msr(u64 value)
{
	asm volatile("wrmsr" : : "c"(MSR_AMD64_SEV_ES_GHCB), "a"((u32)value), "d"((u32)(value >> 32)) : "memory");
}

struct nsvsm_registers {
	u64 rcx, rdx, r8;
};

static inline bool nsvsm_under_svsm(void)
{
	return cc_platform_has(CC_ATTR_GUEST_SEV_SNP) && snp_vmpl;
}

/* Returns the SVSM's status, or BUSY if the host came back without running it. */
static inline u32 nsvsm_call_once(u64 rax, struct nsvsm_registers *regs)
{
	struct svsm_ca *area;
	unsigned long flags;
	u64 ghcb;
	u8 pending;

	/* The calling area and the GHCB MSR belong to this CPU, and interrupt handlers use both. */
	local_irq_save(flags);
	area = __va(__rdmsr(MSR_SVSM_CAA));
	ghcb = __rdmsr(MSR_AMD64_SEV_ES_GHCB);
	nsvsm_write_ghcb_msr(GHCB_MSR_VMPL_REQ_LEVEL(0));
	WRITE_ONCE(area->call_pending, 1);
	asm volatile("mov %[r8], %%r8; rep; vmmcall; mov %%r8, %[r8]"
		     : "+a"(rax), "+c"(regs->rcx), "+d"(regs->rdx), [r8] "+r"(regs->r8)
		     :
		     : "r8", "r9", "memory");
	pending = xchg(&area->call_pending, 0);
	nsvsm_write_ghcb_msr(ghcb);
	local_irq_restore(flags);

	return pending ? SVSM_ERR_BUSY : rax;
}

#endif
