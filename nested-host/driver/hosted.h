/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/* What the files about hosted guests have in common. */
#ifndef NESTED_SVSM_HOSTED_H
#define NESTED_SVSM_HOSTED_H

#include "call.h"

#include <linux/cleanup.h>
#include <linux/mutex.h>
#include <linux/nospec.h>
#include <linux/seq_file.h>

struct nsvsm_vcpu_slot {
	/* Held by whoever runs the vCPU or calls the SVSM about it. */
	struct mutex lock;
	/* 0 unless the vCPU is acquired. */
	u64 vmsa;
	/* A page shared with the host. */
	struct run_block *block;
	/* Where the vCPU runs, or -1. */
	int cpu;
	bool kicked;
};

struct nsvsm_hosted {
	/* Its one vCPU is acquired only for its turns at the level. */
	bool takes_turns;
	struct nsvsm_vcpu_slot vcpus[NSVSM_MAX_VCPUS];
};

struct nsvsm_keyed {
	/* 0 until it is first needed. */
	u32 asid;
	/* The memory map. Both kinds of address ascend. */
	unsigned int range_count;
	struct nsvsm_keyed_range ranges[NSVSM_MAX_RANGES];
	/* The whole claim without the C-bit. Only its shared pages may be touched. */
	void *bytes;
	/* A page shared with the host, under the guest's shared_lock. */
	struct call_block *calls;
};

/*
 * One request in the GHCB MSR, with interrupts off. It leaves the response there. That is safe in process
 * context, since Linux writes the MSR before each request of its own.
 */
static inline u64 nsvsm_ask_host(u64 request)
{
	u32 low = request, high = request >> 32;

	asm volatile("wrmsr; rep; vmmcall; rdmsr" : "+a"(low), "+d"(high) : "c"(MSR_AMD64_SEV_ES_GHCB) : "memory");
	return (u64)high << 32 | low;
}

int nsvsm_page_zero_lend(unsigned int vmpl);
void nsvsm_page_zero_take_back(void);

bool nsvsm_is_shared(u64 pfn);
void nsvsm_shared_mark(struct nsvsm_guest *guest, u64 first, u64 end, bool shared);
int nsvsm_keyed_convert(struct nsvsm_guest *guest, u64 first, u64 end, bool shared);
void nsvsm_shared_end(struct nsvsm_guest *guest);

#endif
