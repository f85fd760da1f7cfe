/*
 * Makes a seeded random sequence of calls in the working directory: differ SEED STEPS
 *
 * Each step prints one line: the call, its arguments, " = " and all that it gave. Nothing in a line depends on time or
 * on addresses. A step that `confine` may refuse leaves nothing behind, so the lines after it can still be compared.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/select.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/timerfd.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#define LENGTH(array) (sizeof(array) / sizeof(*(array)))
#define PICK(...) ({ const long list[] = { __VA_ARGS__ }; list[below(LENGTH(list))]; })
/* Prints the call and its result, which is also its value. */
#define SHOW(result, ...) ({ long made = (result); int error = errno; printf(__VA_ARGS__); show(made, error); })

enum { PAGE = 4096, FIRST_FD = 3, FDS = 8, WINDOWS = 3, WINDOW_PAGES = 24, NOBODY = 65534, REAL_TIME = 40 };

static uint64_t state;
static unsigned char bytes[300000];

static long below(long limit)
{
	state = state * 6364136223846793005 + 1442695040888963407;
	return (state >> 33) % limit;
}

static long show(long value, int error)
{
	value < 0 ? printf(" = %s", strerrorname_np(error)) : printf(" = %ld", value);
	return value;
}

static void show_bytes(const volatile unsigned char *from, long count)
{
	uint32_t hash = 0;

	for (long i = 0; i < count; i += 1 + i / 64)
		hash = hash * 31 + from[i];
	printf(" %08x", count > 0 ? hash * 31 + from[count - 1] : 0);
}

static int any_fd(void) { return FIRST_FD + below(FDS); }
static const char *any_name(void) { return (const char *[]){ "a", "b", "c", "a", "b", "d", "d/e" }[below(7)]; }
static long any_size(void) { return PICK(0, 1, 100, 4096, 5000, 5000, 65536, 70000, 200000); }
static long any_offset(void) { return PICK(0, 0, 10, 4095, 4096, 20000, 66000); }

static long filled(long size)
{
	memset(bytes, 1 + below(255), size);
	bytes[size / 2] = below(256);
	return size;
}

/* Keeps the table from filling with descriptors that no step uses. */
static void settle(int fd)
{
	if (fd >= FIRST_FD + FDS)
		dup2(fd, any_fd()), close(fd);
}

/* Files */

static void opening(void)
{
	const char *name = any_name();
	int flags = PICK(O_RDWR, O_RDWR, O_RDWR, O_RDONLY, O_WRONLY) | PICK(0, O_CREAT, O_CREAT);

	flags |= PICK(0, 0, 0, 0, 0, O_APPEND, O_TRUNC, O_EXCL, O_CLOEXEC, O_NOFOLLOW, O_DIRECTORY);
	settle(SHOW(open(name, flags, 0644), "openat %s %#o", name, flags));
}

static void descriptors(void)
{
	int fd = any_fd(), other = any_fd(), flags = O_NONBLOCK | PICK(0, O_APPEND);

	switch (below(6)) {
	case 0: SHOW(close(fd), "close %d", fd); break;
	case 1: settle(SHOW(dup(fd), "dup %d", fd)); break;
	case 2: SHOW(dup2(fd, other), "dup2 %d %d", fd, other); break;
	case 3: SHOW(fcntl(fd, F_SETFL, flags), "fcntl %d F_SETFL %#o", fd, flags); break;
	case 4: SHOW(fcntl(fd, F_GETFL), "fcntl %d F_GETFL", fd); break;
	case 5: SHOW(fcntl(fd, F_GETFD), "fcntl %d F_GETFD", fd); break;
	}
}

static void transfers(void)
{
	int fd = any_fd(), from = any_fd();
	long size = filled(any_size()), at = any_offset();
	struct iovec parts[] = { { bytes, size / 3 }, { bytes + size / 3, size - size / 3 } };

	switch (below(9)) {
	case 0: show_bytes(bytes, SHOW(read(fd, bytes, size), "read %d %ld", fd, size)); break;
	case 1: show_bytes(bytes, SHOW(readv(fd, parts, 2), "readv %d %ld", fd, size)); break;
	case 2: show_bytes(bytes, SHOW(pread(fd, bytes, size, at), "pread64 %d %ld %ld", fd, size, at)); break;
	case 3: SHOW(write(fd, bytes, size), "write %d %ld", fd, size); break;
	case 4: SHOW(writev(fd, parts, 2), "writev %d %ld", fd, size); break;
	case 5: SHOW(pwrite(fd, bytes, size, at), "pwrite64 %d %ld %ld", fd, size, at); break;
	case 6: SHOW(lseek(fd, at, size % 3), "lseek %d %ld %ld", fd, at, size % 3); break;
	case 7: SHOW(sendfile(fd, from, &at, size), "sendfile %d %d %ld", fd, from, size), printf(" %ld", at); break;
	case 8: SHOW(copy_file_range(from, &at, fd, NULL, size, 0), "copy_file_range %d %d %ld", from, fd, size); break;
	}
}

static void names(void)
{
	const char *name = any_name(), *other = any_name();

	switch (below(8)) {
	case 0: SHOW(rename(name, other), "rename %s %s", name, other); break;
	case 1: SHOW(link(name, other), "link %s %s", name, other); break;
	case 2: SHOW(symlink(name, "c"), "symlink %s c", name); break;
	case 3: SHOW(mkdir("d", 0755), "mkdir d"); break;
	case 4: SHOW(rmdir(name), "rmdir %s", name); break;
	case 5: SHOW(access(name, R_OK | W_OK), "access %s", name); break;
	default: SHOW(unlink(name), "unlink %s", name); break;
	}
}

static void sizes(void)
{
	const char *name = any_name();
	int fd = any_fd();
	long size = any_size();
	struct stat found = {};

	switch (below(7)) {
	case 0: SHOW(truncate(name, size), "truncate %s %ld", name, size); return;
	case 1: SHOW(ftruncate(fd, size), "ftruncate %d %ld", fd, size); return;
	case 2: SHOW(fallocate(fd, 0, 0, size), "fallocate %d %ld", fd, size); return;
	case 3: SHOW(fsync(fd), "fsync %d", fd); return;
	case 4: SHOW(fstat(fd, &found), "newfstatat %d", fd); break;
	case 5: SHOW(stat(name, &found), "newfstatat %s", name); break;
	case 6: SHOW(lstat(name, &found), "newfstatat %s itself", name); break;
	}
	printf(" %o %ld %ld", found.st_mode, found.st_size, found.st_nlink);
}

/* Mappings. Each lies in a window of addresses that is never given up. */

static unsigned char *windows;
static sigjmp_buf recovery;

static void on_fault(int signal)
{
	siglongjmp(recovery, signal);
}

static void touch(volatile unsigned char *place, int writes)
{
	int signal = sigsetjmp(recovery, 1);

	if (signal)
		printf(" SIG%s", sigabbrev_np(signal));
	else if (writes)
		*place += 1;
	else
		show_bytes(place, PAGE);
}

static void mappings(void)
{
	long first = below(WINDOWS * WINDOW_PAGES), size = (1 + below(WINDOW_PAGES - first % WINDOW_PAGES)) * PAGE;
	long at = PICK(0, 0, 1, 15) * PAGE;
	int fd = any_fd(), access = PICK(PROT_READ, PROT_READ | PROT_WRITE, PROT_READ | PROT_WRITE);
	int flags = MAP_PRIVATE | MAP_FIXED | PICK(0, 0, 0, MAP_ANONYMOUS);
	unsigned char *start = windows + first * PAGE;

	switch (below(12)) {
	case 0:
	case 1:
		SHOW(-(mmap(start, size, access, flags, fd, at) == MAP_FAILED), "mmap %ld %ld %d %#x %d %ld", first, size,
		     access, flags, fd, at);
		break;
	case 2: SHOW(mprotect(start, size, access), "mprotect %ld %ld %d", first, size, access); break;
	case 3: SHOW(madvise(start, size, MADV_DONTNEED), "madvise %ld %ld", first, size); break;
	case 4: SHOW(msync(start, size, MS_SYNC), "msync %ld %ld", first, size); break;
	case 5: SHOW(0, "store %ld", first), touch(start + at / PAGE, 1); break;
	case 6: SHOW(pwrite(fd, start, PAGE, at), "pwrite64 %d from %ld at %ld", fd, first, at); break;
	default: SHOW(0, "load %ld", first), touch(start, 0); break;
	}
}

/* A shared mapping must show a write to the file, and the file a write to the mapping. Both are undone. */
static void passing_mapping(void)
{
	int fd = any_fd(), sharing = PICK(MAP_SHARED, MAP_PRIVATE);
	unsigned char old, seen = 0, *page = mmap(NULL, PAGE, PROT_READ, sharing, fd, 0);

	if (SHOW(-(page == MAP_FAILED), "mmap %d %#x", fd, sharing) < 0)
		return;
	touch(page, 0);
	if ((fcntl(fd, F_GETFL) & (O_ACCMODE | O_APPEND)) == O_RDWR && pread(fd, &old, 1, 0) == 1) {
		pwrite(fd, &(unsigned char){ old + 1 }, 1, 0);
		touch(page, 0);
		mprotect(page, PAGE, PROT_READ | PROT_WRITE);
		touch(page, 1);
		msync(page, PAGE, MS_SYNC);
		pread(fd, &seen, 1, 0);
		printf(" %d", seen);
		pwrite(fd, &old, 1, 0);
	}
	munmap(page, PAGE);
}

/* Locks. A lock on a description conflicts with the process's own, so it shows whether those are still held. */

static void locks(void)
{
	struct flock lock = { .l_type = PICK(F_RDLCK, F_WRLCK, F_WRLCK, F_UNLCK) };
	int fd = any_fd(), command = PICK(F_SETLK, F_SETLK, F_OFD_SETLK, F_OFD_GETLK, F_OFD_GETLK, F_OFD_GETLK, -1);
	int whole = LOCK_NB | PICK(LOCK_SH, LOCK_EX, LOCK_UN);

	lock.l_start = below(4), lock.l_len = below(4);
	if (command < 0) {
		SHOW(flock(fd, whole), "flock %d %d", fd, whole);
		return;
	}
	SHOW(fcntl(fd, command, &lock), "fcntl %d %d", fd, command);
	printf(" %d %ld %ld", lock.l_type, lock.l_start, lock.l_len);
}

/* Pipes, and waiting for them. */

static void pipes(void)
{
	int ends[2], fd = any_fd(), count = 0;

	if (below(2))
		SHOW(ioctl(fd, FIONREAD, &count), "ioctl %d FIONREAD", fd), printf(" %d", count);
	else if (SHOW(pipe2(ends, O_NONBLOCK), "pipe2") == 0)
		printf(" %d %d", ends[0], ends[1]), settle(ends[0]), settle(ends[1]);
}

static void waiting(void)
{
	int fd = any_fd(), other = any_fd(), which = below(3), poller;
	struct pollfd list[] = { { fd, PICK(POLLIN, POLLOUT, POLLPRI) }, { other, POLLIN } };
	struct epoll_event event = { .events = list[0].events };
	struct timeval left = { 0, 2000 };
	struct timespec exact = { 0, 2000000 };
	fd_set set;

	FD_ZERO(&set);
	FD_SET(fd, &set);
	switch (below(3)) {
	case 0:
		if (!SHOW(syscall(SYS_select, fd + 1, which == 0 ? &set : NULL, which == 1 ? &set : NULL,
				  which == 2 ? &set : NULL, &left), "select %d %d", fd, which))
			printf(" left %ld", left.tv_usec);
		printf(" %d", FD_ISSET(fd, &set));
		break;
	case 1:
		if (!SHOW(syscall(SYS_ppoll, list, 2, &exact, NULL, 8), "ppoll %d %d", fd, other))
			printf(" left %ld", exact.tv_nsec);
		printf(" %#x %#x", list[0].revents, list[1].revents);
		break;
	case 2:
		poller = epoll_create1(0);
		SHOW(epoll_ctl(poller, EPOLL_CTL_ADD, fd, &event), "epoll_ctl %d", fd);
		printf(" %d", epoll_wait(poller, &event, 1, 1));
		printf(" %#x", event.events);
		close(poller);
		break;
	}
}

/* Signals. Those that are handled during a step appear on its line. */

static char handled[4096];

static void on_signal(int signal, siginfo_t *info, void *context)
{
	size_t used = strlen(handled);

	snprintf(handled + used, sizeof(handled) - used, " [%d %d %d]", signal, info->si_code,
		 info->si_code == SI_QUEUE ? info->si_int : 0);
}

static const int caught[] = { SIGHUP, SIGUSR1, SIGUSR2, SIGPIPE, SIGWINCH, REAL_TIME, REAL_TIME + 1 };

static sigset_t any_signals(void)
{
	sigset_t set;

	sigemptyset(&set);
	for (int i = 0; i < 3; i++)
		sigaddset(&set, caught[below(LENGTH(caught))]);
	return set;
}

static void signals(void)
{
	int signal = caught[below(LENGTH(caught))], how = below(3), value = below(1000);
	struct sigaction action = { .sa_sigaction = on_signal, .sa_flags = SA_SIGINFO | PICK(0, SA_NODEFER) };
	sigset_t set = any_signals(), old = {};
	siginfo_t info = {};

	switch (below(8)) {
	case 0: SHOW(kill(getpid(), signal), "kill %d", signal); break;
	case 1: SHOW(tgkill(getpid(), gettid(), signal), "tgkill %d", signal); break;
	case 2: SHOW(sigqueue(getpid(), signal, (union sigval){ value }), "rt_sigqueueinfo %d", signal); break;
	case 3:
	case 4:
		/* SIGALRM stays blocked, for the step that waits for it. */
		sigaddset(&set, how == SIG_UNBLOCK ? signal : SIGALRM);
		SHOW(sigprocmask(how, &set, &old), "rt_sigprocmask %d %#lx", how, set.__val[0]);
		break;
	case 5: SHOW(sigpending(&old), "rt_sigpending"); break;
	case 6: SHOW(sigtimedwait(&set, &info, &(struct timespec){}), "rt_sigtimedwait %#lx", set.__val[0]); break;
	case 7:
		action.sa_mask = set;
		if (value < 250)
			action.sa_handler = SIG_IGN;
		SHOW(sigaction(signal, &action, NULL), "rt_sigaction %d %d", signal, value < 250);
		break;
	}
	printf(" %#lx %d", old.__val[0], info.si_code);
}

/* Timers. A long one counts in hours, so that the run's own time does not show. */

static long hours(long seconds)
{
	return (seconds + 1800) / 3600;
}

static void timers(void)
{
	int which = PICK(ITIMER_REAL, ITIMER_REAL, ITIMER_VIRTUAL, 7), clock = PICK(CLOCK_REALTIME, CLOCK_MONOTONIC, 99);
	long seconds = below(4) * 3600, fraction = PICK(0, 1000, 1000, -1, 1000000000);
	struct itimerval timer = { { below(2) * 3600 }, { seconds } }, old = {};
	struct timespec pause = { 0, fraction };
	sigset_t set;
	timer_t own;
	int fd;

	switch (below(7)) {
	case 0: SHOW(hours(alarm(seconds)), "alarm %ld", seconds); break;
	case 1: SHOW(getitimer(ITIMER_REAL, &old), "getitimer"); break;
	case 2:
		if (!SHOW(setitimer(which, &timer, &old), "setitimer %d %ld", which, seconds) && which != ITIMER_REAL)
			setitimer(which, &(struct itimerval){}, NULL);
		break;
	case 3: errno = clock_nanosleep(clock, 0, &pause, NULL), SHOW(-!!errno, "clock_nanosleep %d %ld", clock, fraction); break;
	case 4:
		setitimer(ITIMER_REAL, &(struct itimerval){ .it_value = { 0, 1000 } }, NULL);
		sigfillset(&set), sigdelset(&set, SIGALRM);
		SHOW(sigsuspend(&set), "rt_sigsuspend");
		break;
	case 5:
		if (!SHOW(timer_create(CLOCK_MONOTONIC, NULL, &own), "timer_create"))
			timer_delete(own);
		break;
	case 6:
		if ((fd = SHOW(timerfd_create(CLOCK_MONOTONIC, 0), "timerfd_create")) >= 0)
			close(fd);
		break;
	}
	printf(" %ld %ld", hours(old.it_value.tv_sec), hours(old.it_interval.tv_sec));
}

int main(int argc, char **argv)
{
	static void (*const steps[])(void) = { opening, opening, descriptors, transfers, transfers, transfers, names,
					       sizes, mappings, mappings, mappings, passing_mapping, locks, locks,
					       pipes, waiting, signals, signals, timers };
	struct sigaction action = { .sa_sigaction = on_signal, .sa_flags = SA_SIGINFO };
	sigset_t set;

	/* Who `confine` makes of root. */
	if (argc != 3 || (getuid() == 0 && (setgid(NOBODY) || setuid(NOBODY))))
		return 2;
	state = atol(argv[1]);
	windows = mmap(NULL, WINDOWS * WINDOW_PAGES * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	signal(SIGSEGV, on_fault), signal(SIGBUS, on_fault);
	for (size_t i = 0; i < LENGTH(caught); i++)
		sigaction(caught[i], &action, NULL);
	sigaction(SIGALRM, &action, NULL);
	sigemptyset(&set), sigaddset(&set, SIGALRM), sigprocmask(SIG_BLOCK, &set, NULL);
	for (long left = atol(argv[2]); left > 0; left--) {
		steps[below(LENGTH(steps))]();
		printf("%s\n", handled);
		*handled = 0;
	}
}
