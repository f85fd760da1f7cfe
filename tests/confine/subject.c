/* The program that the tests and the benchmark confine: subject ACTION [COUNT] */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : (printf("line %d: %m\n", __LINE__), exit(99)))
#define PAGE 4096
#define KERNEL ((char *)0xffffffff80100000)
#define RETURN 0xc3

static long count;

static char *map(size_t size)
{
	char *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	CHECK(start != MAP_FAILED);
	return start;
}

static void outcome(const char *what, long result)
{
	printf("%s: %s\n", what, result < 0 ? strerrorname_np(errno) : "ok");
}

__attribute__((noipa)) void watched(void)
{
	asm volatile("nop");
}

static void call_watched(void)
{
	for (long i = 0; i < count; i++)
		watched();
	printf("%p\n", watched);
}

static void jump_to_data(void)
{
	static unsigned char data[] = { RETURN };

	((void (*)(void))data)();
}

static void write_code(void)
{
	*(volatile char *)watched = RETURN;
}

static void read_kernel(void)
{
	printf("%d\n", *(volatile char *)KERNEL);
}

static void write_port(void)
{
	asm volatile("outb %al, $0x80");
}

/* VMGEXIT needs no privilege, but the program cannot choose the request. RAX would ask the SVSM to delete a vCPU. */
static void exit_to_host(void)
{
	long rax = 3;

	asm volatile("rep; vmmcall" : "+a"(rax) : : "memory");
	printf("rax is still %ld\n", rax);
}

static void exhaust(void)
{
	for (;;)
		memset(map(1 << 20), 1, 1 << 20);
}

static void refusals(void)
{
	outcome("socket", socket(AF_INET, SOCK_STREAM, 0));
	outcome("fork", fork());
	outcome("mount", syscall(SYS_mount, 0, 0, 0, 0, 0));
	outcome("mprotect", mprotect(map(PAGE), PAGE, PROT_READ | PROT_WRITE | PROT_EXEC));
	outcome("write", syscall(SYS_write, 1, KERNEL, 8));
	outcome("read", syscall(SYS_read, open("/dev/zero", O_RDONLY), watched, 8));
	outcome("kill", kill(1, 0));
}

static void memory(void)
{
	char *area = map(3 * PAGE), *large = calloc(1, 5 << 20), *heap = sbrk(PAGE);

	area[0] = 1, area[2 * PAGE] = 2, heap[0] = 3;
	area = mremap(area, 3 * PAGE, 900 * PAGE, MREMAP_MAYMOVE);
	CHECK(area != MAP_FAILED && area[0] == 1 && area[2 * PAGE] == 2 && area[899 * PAGE] == 0);
	CHECK(!madvise(area, PAGE, MADV_DONTNEED) && area[0] == 0);
	CHECK(!munmap(area + PAGE, PAGE) && mprotect(area + PAGE, 2 * PAGE, PROT_READ) && errno == ENOMEM);
	/* A range that ends among the kernel's addresses. */
	CHECK(mremap(area, 1UL << 48, PAGE, 0) == MAP_FAILED && errno == EINVAL);
	memset(large, 7, 5 << 20);
	CHECK((large = realloc(large, 9 << 20)) && large[(5 << 20) - 1] == 7);
	/* As a compiler at run time does: mov eax, value; ret */
	for (int value = 1; value < 4; value++) {
		memcpy(area, (char[]){ 0xb8, value, 0, 0, 0, RETURN }, 6);
		CHECK(!mprotect(area, PAGE, PROT_READ | PROT_EXEC) && ((int (*)(void))area)() == value);
		CHECK(!mprotect(area, PAGE, PROT_READ | PROT_WRITE));
	}
	puts("memory works");
}

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static volatile int turn, caught;
static __thread double own;
static long sum;
static int ends[2];

/* Spins without a system call, so only preemption lets the others run. */
static void *take_turn(void *number)
{
	for (own = (long)number; turn != (long)number;)
		;
	turn++;
	for (int i = 0; i < 1000; i++) {
		pthread_mutex_lock(&lock);
		sum += own;
		pthread_mutex_unlock(&lock);
	}
	return number;
}

static void *drain(void *unused)
{
	static char bytes[50000];
	long total = 0;

	for (ssize_t got; (got = read(ends[0], bytes, sizeof(bytes))) > 0;)
		while (got--)
			total += bytes[got];
	return (void *)total;
}

static void *sleep_for_ever(void *unused)
{
	while (pause())
		;
	return NULL;
}

static void threads(void)
{
	struct iovec parts[] = { { memset(map(100000), 1, 100000), 100000 }, { memset(map(70000), 2, 70000), 70000 } };
	pthread_t thread[4];
	void *result;

	for (long i = 3; i >= 0; i--)
		CHECK(!pthread_create(&thread[i], NULL, take_turn, (void *)i));
	for (long i = 0; i < 4; i++)
		CHECK(!pthread_join(thread[i], &result) && result == (void *)i);
	CHECK(!pipe(ends) && !pthread_create(thread, NULL, drain, NULL));
	CHECK(writev(ends[1], parts, 2) == 170000 && !close(ends[1]) && !pthread_join(thread[0], &result));
	printf("sum %ld, piped %ld\n", sum, (long)result);
	CHECK(!pthread_create(thread, NULL, sleep_for_ever, NULL) && !pthread_cancel(thread[0]));
	CHECK(!pthread_join(thread[0], &result) && result == PTHREAD_CANCELED);
}

static int arrived;

static void *read_byte(void *unused)
{
	unsigned char byte;

	__atomic_fetch_add(&arrived, 1, __ATOMIC_SEQ_CST);
	CHECK(read(ends[0], &byte, 1) == 1);
	return (void *)(long)byte;
}

/* As many threads as there can be wait for one pipe. A few are cancelled, and the rest get a byte at once. */
static void crowd(void)
{
	enum { READERS = 255, CANCELLED = 5 };
	unsigned char bytes[READERS - CANCELLED];
	pthread_t thread[READERS];
	pthread_attr_t small;
	void *result;

	CHECK(!pipe(ends) && !pthread_attr_init(&small) && !pthread_attr_setstacksize(&small, 16 * PAGE));
	for (int i = 0; i < READERS; i++)
		CHECK(!pthread_create(&thread[i], &small, read_byte, NULL));
	while (__atomic_load_n(&arrived, __ATOMIC_SEQ_CST) < READERS)
		usleep(1000);
	for (int i = 0; i < CANCELLED; i++)
		CHECK(!pthread_cancel(thread[i]) && !pthread_join(thread[i], &result) && result == PTHREAD_CANCELED);
	for (size_t i = 0; i < sizeof(bytes); i++)
		bytes[i] = i + 1;
	CHECK(write(ends[1], bytes, sizeof(bytes)) == sizeof(bytes));
	for (int i = CANCELLED; i < READERS; i++) {
		CHECK(!pthread_join(thread[i], &result));
		sum += (long)result;
	}
	printf("the crowd read %ld\n", sum);
}

static void *write_much(void *unused)
{
	return (void *)write(ends[1], map(1 << 20), 1 << 20);
}

/* While a large write waits, its descriptor's number goes to another pipe. */
static void reused_number(void)
{
	char bytes[PAGE];
	pthread_t thread;
	int other[2];
	long total = 1, got;
	void *written;

	CHECK(!pipe(ends) && !pipe2(other, O_NONBLOCK) && !pthread_create(&thread, NULL, write_much, NULL));
	CHECK(read(ends[0], bytes, 1) == 1 && dup2(other[1], ends[1]) == ends[1]);
	while ((got = read(ends[0], bytes, sizeof(bytes))) > 0)
		total += got;
	CHECK(!pthread_join(thread, &written) && (long)written == total);
	CHECK(read(other[0], bytes, 1) == -1 && errno == EAGAIN);
	puts("nothing went astray");
}

static void open_many(void)
{
	int last = 0, next;

	while ((next = open("/dev/null", O_RDONLY)) >= 0)
		last = next;
	printf("the last descriptor is %d\n", last);
}

static sigjmp_buf recovery;

static void on_signal(int signal, siginfo_t *info, void *context)
{
	caught = signal;
	if (signal == SIGSEGV)
		siglongjmp(recovery, (long)info->si_addr);
}

static void on_alarm_write(int signal, siginfo_t *info, void *context)
{
	CHECK(write(ends[1], "x", 1) == 1);
}

static void catch(int signal, void (*handler)(int, siginfo_t *, void *), int flags)
{
	CHECK(!sigaction(signal, &(struct sigaction){ .sa_sigaction = handler, .sa_flags = SA_SIGINFO | flags }, NULL));
}

static void alarm_every(long microseconds)
{
	CHECK(!setitimer(ITIMER_REAL, &(struct itimerval){ { 0, microseconds }, { 0, microseconds } }, NULL));
}

static void signals(void)
{
	sigset_t set;
	char byte;
	int address;

	catch(SIGUSR1, on_signal, 0);
	sigemptyset(&set);
	sigaddset(&set, SIGUSR1);
	CHECK(!sigprocmask(SIG_BLOCK, &set, NULL) && !raise(SIGUSR1) && !caught);
	CHECK(!sigprocmask(SIG_UNBLOCK, &set, NULL) && caught == SIGUSR1);
	CHECK(!sigprocmask(SIG_BLOCK, &set, NULL) && !kill(getpid(), SIGUSR1) && sigwaitinfo(&set, NULL) == SIGUSR1);

	CHECK(!sigaltstack(&(stack_t){ .ss_sp = map(16 * PAGE), .ss_size = 16 * PAGE }, NULL));
	catch(SIGSEGV, on_signal, SA_ONSTACK);
	if (!(address = sigsetjmp(recovery, 1)))
		*(volatile char *)(count + 42) = 0;
	CHECK(address == 42);

	catch(SIGALRM, on_signal, 0);
	alarm_every(50000);
	while (caught != SIGALRM)
		;
	CHECK(!pipe(ends) && read(ends[0], &byte, 1) < 0 && errno == EINTR);
	CHECK(poll(&(struct pollfd){ ends[0], POLLIN }, 1, -1) < 0 && errno == EINTR && sleep(1000) > 0);
	catch(SIGALRM, on_alarm_write, SA_RESTART);
	CHECK(read(ends[0], &byte, 1) == 1);
	alarm_every(0);
	puts("signals work");
	fflush(stdout);
	close(ends[0]);
	CHECK(write(ends[1], "SIGPIPE ends this", 1) > 0);
}

static void await_signal(void)
{
	catch(SIGTERM, on_signal, 0);
	puts("ready");
	fflush(stdout);
	while (!caught)
		;
	exit(caught);
}

/* Talks to itself on the loopback interface. */
static void network(void)
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } };
	int server = socket(AF_INET, SOCK_STREAM, 0), client = socket(AF_INET, SOCK_STREAM, 0);
	socklen_t length = sizeof(address);
	char text[8] = "";

	CHECK(!bind(server, &address, length) && !listen(server, 1) && !getsockname(server, &address, &length));
	CHECK(!connect(client, &address, length) && send(client, "hello", 5, 0) == 5);
	CHECK(recv(accept(server, NULL, NULL), text, 7, 0) == 5);
	puts(text);
}

static void map_loop(void)
{
	for (long i = 0; i < count; i++) {
		volatile char *page = map(PAGE);

		CHECK(!page[0]++ && !munmap((void *)page, PAGE));
	}
}

static void local_loop(void)
{
	for (long i = 0; i < count; i++)
		syscall(SYS_getpid);
}

static void clock_loop(void)
{
	struct timespec time;

	for (long i = 0; i < count; i++)
		CHECK(!clock_gettime(CLOCK_MONOTONIC, &time));
}

static void forwarded_loop(void)
{
	for (long i = 0; i < count; i++)
		umask(022);
}

static void compute(void)
{
	uint64_t state = 1;

	for (long i = 0; i < count; i++)
		state ^= state << 13, state ^= state >> 7, state ^= state << 17;
	CHECK(state);
}

static void touch(volatile char *area, size_t step)
{
	CHECK(area != MAP_FAILED);
	for (long i = 0; i < count; i++)
		sum += area[i * step]++;
	CHECK(!munmap((void *)area, count * step));
}

static void anonymous_faults(void)
{
	char *area = map(count * PAGE);

	madvise(area, count * PAGE, MADV_NOHUGEPAGE);
	for (long i = 0; i < count; i++)
		area[i * PAGE] = 1;
	CHECK(!munmap(area, count * PAGE));
}

/* Each touch lies in another 64 KiB of standard input, which is what one fault brings in. */
static void file_faults(void)
{
	touch(mmap(NULL, count * 16 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE, 0, 0), 16 * PAGE);
}

static const struct action {
	const char *name;
	void (*run)(void);
} actions[] = {
#define ACTION(name) { #name, name }
	ACTION(call_watched), ACTION(jump_to_data), ACTION(write_code),	    ACTION(read_kernel),
	ACTION(write_port),   ACTION(exhaust),	    ACTION(refusals),	    ACTION(memory),
	ACTION(threads),      ACTION(signals),	    ACTION(await_signal),   ACTION(network),
	ACTION(map_loop),     ACTION(local_loop),   ACTION(clock_loop),	    ACTION(forwarded_loop),
	ACTION(compute),      ACTION(file_faults),  ACTION(anonymous_faults),
	ACTION(crowd),	      ACTION(exit_to_host), ACTION(reused_number),  ACTION(open_many),
};

static double seconds(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

/* With a third argument, runs that many times and prints the best time for one step, in nanoseconds. */
int main(int argc, char **argv)
{
	const struct action *action = actions, *end = actions + sizeof(actions) / sizeof(*actions);
	double best = 1e9;

	while (argc > 1 && action < end && strcmp(action->name, argv[1]))
		action++;
	CHECK(argc > 1 && action < end);
	count = argc > 2 ? atol(argv[2]) : 0;
	for (int rounds = argc > 3 ? atoi(argv[3]) : 1; rounds > 0; rounds--) {
		double start = seconds(), taken;

		action->run();
		taken = seconds() - start;
		best = taken < best ? taken : best;
	}
	if (argc > 3)
		printf("%.4f\n", best * 1e9 / count);
}
