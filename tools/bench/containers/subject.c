/*
 * The workload of scripts/bench-containers, which runs in L1 and in guests. Each sample is a line on standard error:
 * NAME, a tab, and seconds.
 *
 *   subject mark                    writes one byte, as its first act
 *   subject idle                    lets its machine settle, and writes "idle" before and after a sleep
 *   subject await NAME COMMAND...   times COMMAND from its start to its first byte
 *   subject direct NAME DEVICE      times 32 direct writes of 1 MiB, as `dd if=/dev/zero` makes them
 *   subject output NAME             times 32 MiB to standard output
 *   subject streams OUTPUT INPUT    does that, and then times 32 MiB from standard input
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MIB (1L << 20)
#define SAMPLE (32 * MIB)
#define CHUNK (MIB / 4)
/* A further one comes first and does not count. It fills the buffers on the way, and QEMU translates the code. */
#define SAMPLES 3

static _Alignas(4096) char buffer[MIB];
static int zero, device;

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

static void report(const char *name, double start)
{
	fprintf(stderr, "%s\t%f\n", name, now() - start);
}

static long write_direct(void)
{
	return read(zero, buffer, MIB) == MIB ? write(device, buffer, MIB) : -1;
}

static long write_output(void)
{
	return write(STDOUT_FILENO, buffer, CHUNK);
}

static long read_input(void)
{
	return read(STDIN_FILENO, buffer, CHUNK);
}

static void sample(const char *name, long (*step)(void))
{
	long moved = 0;

	for (int index = 0; index <= SAMPLES; index++) {
		double start = now();

		while (moved < (index + 1) * SAMPLE) {
			long length = step();

			if (length <= 0)
				err(1, "%s", name);
			moved += length;
		}
		if (index > 0)
			report(name, start);
		if (step == write_direct)
			lseek(device, 0, SEEK_SET);
	}
}

static void await(const char *name, char **command)
{
	double start = now();
	int ends[2], status;

	if (pipe2(ends, O_CLOEXEC))
		err(1, "pipe");
	if (fork() == 0) {
		dup2(ends[1], STDOUT_FILENO);
		execvp(command[0], command);
		err(1, "%s", command[0]);
	}
	close(ends[1]);
	if (read(ends[0], buffer, 1) == 1)
		report(name, start);
	if (wait(&status) < 0 || status != 0)
		errx(1, "%s failed", command[0]);
}

int main(int count, char **words)
{
	const char *mode = count > 1 ? words[1] : "";

	if (!strcmp(mode, "mark"))
		return write(STDOUT_FILENO, "\n", 1) != 1;
	if (!strcmp(mode, "await") && count > 3) {
		await(words[2], words + 3);
	} else if (!strcmp(mode, "idle")) {
		sleep(3);
		dprintf(STDOUT_FILENO, "idle\n");
		sleep(10);
		dprintf(STDOUT_FILENO, "idle\n");
		sleep(1);
	} else if (!strcmp(mode, "direct") && count == 4) {
		zero = open("/dev/zero", O_RDONLY);
		device = open(words[3], O_WRONLY | O_DIRECT);
		sample(words[2], write_direct);
	} else if (!strcmp(mode, "output") && count == 3) {
		sample(words[2], write_output);
	} else if (!strcmp(mode, "streams") && count == 4) {
		sample(words[2], write_output);
		sample(words[3], read_input);
	} else {
		errx(2, "unknown arguments");
	}
	return 0;
}
