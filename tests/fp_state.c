// SPDX-License-Identifier: MIT OR Apache-2.0
// Two processes on one CPU fill their floating-point registers, yield to each other, and look again.

#define _GNU_SOURCE
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define ROUNDS 500

struct state {
	uint8_t vectors[16][32];
	int64_t x87;
	uint64_t mxcsr;
};

#define EACH_VECTOR(text) ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n" text "\n.endr\n"

// One block of assembly, so that nothing but the kernel runs between the loads and the stores.
#define YIELD_WITH(move, vector, in, out)                                                            \
	asm volatile(EACH_VECTOR(move " 32*\\n(%1), %%" vector "\\n")                                \
		     "fildq 512(%1); ldmxcsr 520(%1); syscall; stmxcsr 520(%2); fistpq 512(%2)\n"    \
		     EACH_VECTOR(move " %%" vector "\\n, 32*\\n(%2)")                                \
		     : "+a"(call) : "r"(in), "r"(out) : "rcx", "r11", "memory")

// Built with -mgeneral-regs-only, so the compiler keeps nothing in these registers.
static int survives(int process, int round)
{
	int width = __builtin_cpu_supports("avx") ? 32 : 16;
	struct state in = { .x87 = process * ROUNDS + round, .mxcsr = 0x1f80 | process << 13 }, out = {};
	long call = SYS_sched_yield;

	for (int n = 0; n < 16; n++)
		memset(in.vectors[n], process * 128 + (round + n) % 128, width);
	if (width == 32)
		YIELD_WITH("vmovdqu", "ymm", &in, &out);
	else
		YIELD_WITH("movdqu", "xmm", &in, &out);
	return !memcmp(&in, &out, sizeof(in));
}

int main(void)
{
	int corrupted = 0, status;
	struct rusage usage;
	cpu_set_t cpus;
	pid_t child;

	CPU_ZERO(&cpus);
	CPU_SET(sched_getcpu(), &cpus);
	if (sched_setaffinity(0, sizeof(cpus), &cpus) || (child = fork()) < 0)
		return 2;
	for (int round = 0; round < ROUNDS; round++)
		corrupted += !survives(!child, round);
	if (!child)
		return corrupted != 0;
	getrusage(RUSAGE_SELF, &usage);
	wait(&status);
	printf("switches=%ld\ncorrupted=%d\n", usage.ru_nivcsw, corrupted + (status != 0));
	return 0;
}
