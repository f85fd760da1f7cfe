/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/* All that a stub does about an NMI. One that is sent to every CPU also reaches the plane that a stub has. */

#include <linux/linkage.h>

#include <asm/ibt.h>
#include <asm/unwind_hints.h>

	.text
SYM_CODE_START(nsvsm_stub_nmi)
	UNWIND_HINT_IRET_REGS
	ENDBR
	iretq
SYM_CODE_END(nsvsm_stub_nmi)
