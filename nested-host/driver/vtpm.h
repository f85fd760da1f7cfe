/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/* The calls of the vTPM protocol (58019 section 8). */
#ifndef NESTED_SVSM_VTPM_H
#define NESTED_SVSM_VTPM_H

#include "call.h"

#include <linux/delay.h>
#include <linux/jiffies.h>

#define VTPM_PROTOCOL 2ULL
#define VTPM_CALL_QUERY 0
#define VTPM_CALL_COMMAND 1

/* The only platform command that a vTPM must have. */
#define VTPM_SEND_COMMAND 8

/* How long the SVSM may stay busy, or the host may decline to run it, before a call fails. */
#define VTPM_PATIENCE (30 * HZ)

/* Returns the SVSM's status. It may sleep. */
static inline u32 vtpm_call(u32 call, struct nsvsm_registers *regs)
{
	unsigned long deadline = jiffies + VTPM_PATIENCE;
	const struct nsvsm_registers request = *regs;

	for (;;) {
		u32 status = nsvsm_call_once(VTPM_PROTOCOL << 32 | call, regs);

		if ((status != SVSM_ERR_BUSY && status != SVSM_ERR_INCOMPLETE) || time_after(jiffies, deadline))
			return status;
		*regs = request;
		usleep_range(500, 1000);
	}
}

static inline bool vtpm_is_offered(void)
{
	struct nsvsm_registers regs = {};

	return nsvsm_under_svsm() && !vtpm_call(VTPM_CALL_QUERY, &regs) && regs.rcx & BIT_ULL(VTPM_SEND_COMMAND);
}

#endif
