// SPDX-License-Identifier: MIT OR Apache-2.0
// FXSAVE and FXRSTOR in each form of address, and on the second CPU while the first has exit after exit.

#define _GNU_SOURCE
#include <cpuid.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define XMM15 50
#define EXITS 30000

static _Alignas(16) uint64_t image[64];
static __thread _Alignas(16) uint64_t own[64];

// Whether XMM15 reaches `area` and comes back. Built with -mgeneral-regs-only, so the compiler leaves it alone.
#define ROUND_TRIP(area, before, operand)                                                            \
	({                                                                                           \
		uint64_t in = __LINE__, out;                                                         \
		asm volatile("movq %2, %%xmm15;" before "; fxsave64 " operand "; pxor %%xmm15, %%xmm15;" \
			     "fxrstor " operand "; movq %%xmm15, %0"                                 \
			     : "=r"(out) : "d"(area), "r"(in) : "r9", "r12", "r13", "memory");       \
		out == in && (area)[XMM15] == in;                                                    \
	})

static int ends_by_segv(char *place)
{
	int status;

	if (!fork()) {
		asm volatile("fxsave (%0)" : : "r"(place) : "memory");
		_exit(0);
	}
	wait(&status);
	return WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV;
}

static void run_on(int cpu)
{
	cpu_set_t cpus = {};

	CPU_SET(cpu, &cpus);
	if (sched_setaffinity(0, sizeof(cpus), &cpus))
		_exit(2);
}

int main(void)
{
	char *fresh = mmap(0, 3 << 12, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	unsigned int ignored;
	pid_t child;

	printf("forms=%d\n", ROUND_TRIP((uint64_t *)(fresh + 4000), "", "(%1)") +
		ROUND_TRIP(image, "", "image(%%rip)") +
		ROUND_TRIP(image, "lea 16(%1), %%r13", "-16(%%r13)") +
		ROUND_TRIP(image, "lea -4120(%1), %%r12; mov $3, %%r9", "4096(%%r12,%%r9,8)") +
		ROUND_TRIP(image, "mov %1, %%r9; shr %%r9", "(,%%r9,2)") +
		ROUND_TRIP(own, "", "%%fs:own@tpoff"));
	mprotect(fresh, 1 << 12, PROT_READ);
	printf("refusals=%d\n", ends_by_segv(fresh) + ends_by_segv(fresh + 8200) + ends_by_segv((char *)(1ull << 60)));

	child = fork();
	run_on(!child);
	while (!child)
		asm volatile("fxrstor %0" : : "m"(image));
	for (int count = 0; count < EXITS; count++)
		__cpuid(0x40000000, ignored, ignored, ignored, ignored);
	return kill(child, SIGKILL);
}
