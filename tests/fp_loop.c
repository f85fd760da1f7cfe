// SPDX-License-Identifier: MIT OR Apache-2.0
// fp_loop SECONDS: a process on each CPU saves and restores the floating-point environment, as libm does.
// The one on the first CPU also leaves the guest as often as it can, which is when QEMU's race can be lost.

#define _GNU_SOURCE
#include <cpuid.h>
#include <fenv.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static int loop_on(int cpu, time_t end)
{
	unsigned int ignored;
	cpu_set_t cpus = {};
	fenv_t saved;

	CPU_SET(cpu, &cpus);
	if (sched_setaffinity(0, sizeof(cpus), &cpus))
		return 2;
	while (time(NULL) < end) {
		for (int round = 0; round < 100; round++)
			if (feholdexcept(&saved) || feraiseexcept(FE_INEXACT) || feupdateenv(&saved) ||
			    !fetestexcept(FE_INEXACT) || feclearexcept(FE_ALL_EXCEPT) || fetestexcept(FE_ALL_EXCEPT))
				return 1;
		if (cpu == 0)
			__cpuid(0x40000000, ignored, ignored, ignored, ignored);
	}
	return 0;
}

int main(int argc, char **argv)
{
	int cpus = sysconf(_SC_NPROCESSORS_ONLN), survivors = 0, status;
	time_t end = time(NULL) + (argc > 1 ? atoi(argv[1]) : 0);

	for (int cpu = 0; cpu < cpus; cpu++)
		if (!fork())
			_exit(loop_on(cpu, end));
	while (wait(&status) > 0)
		survivors += status == 0;
	printf("survivors=%d\n", survivors);
	return survivors != cpus;
}
