/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/* Requests to the host. See docs/reference/host-contract.md. */
#ifndef NESTED_SVSM_HOST_H
#define NESTED_SVSM_HOST_H

#include "call.h"

#include <linux/cleanup.h>
#include <linux/set_memory.h>

#define NSVSM_HV_TIMER BIT_ULL(3)
#define NSVSM_NESTED_RUN BIT_ULL(48)
#define NSVSM_NESTED_SNP BIT_ULL(49)

/*
 * One request in the GHCB MSR. It leaves the response there. That is safe in process context, since Linux
 * writes the MSR before each request of its own.
 */
static inline u64 nsvsm_ask_host(u64 request)
{
	u32 low = request, high = request >> 32;

	guard(irqsave)();
	asm volatile("wrmsr; rep; vmmcall; rdmsr" : "+a"(low), "+d"(high) : "c"(MSR_AMD64_SEV_ES_GHCB) : "memory");
	return (u64)high << 32 | low;
}

/* Has the stub on another plane of this CPU do its work. An NMI can take the request's place, so that may happen twice. */
static inline void nsvsm_run_stub(unsigned int vmpl)
{
	while (GHCB_RESP_CODE(nsvsm_ask_host(GHCB_MSR_VMPL_REQ_LEVEL(vmpl))) != GHCB_MSR_VMPL_RESP)
		cpu_relax();
}

static inline bool nsvsm_host_offers(u64 feature)
{
	u64 response = nsvsm_ask_host(GHCB_MSR_HV_FT_REQ);

	return GHCB_RESP_CODE(response) == GHCB_MSR_HV_FT_RESP && response >> 12 & feature;
}

/* A zeroed page that the host can read and write, or NULL. */
static inline void *nsvsm_host_page_alloc(void)
{
	unsigned long page = __get_free_page(GFP_KERNEL_ACCOUNT);

	/* A page whose state is unknown must not go back to the allocator. */
	if (!page || set_memory_decrypted(page, 1))
		return NULL;
	return memset((void *)page, 0, PAGE_SIZE);
}

static inline void nsvsm_host_page_free(void *page)
{
	if (page && !set_memory_encrypted((unsigned long)page, 1))
		free_page((unsigned long)page);
}

#endif
