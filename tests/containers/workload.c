/* A static workload for the tests of containers. Its first argument says what it does. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/vm_sockets.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/io.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

/* Most of the scratch disk, so that a second round has to use the same blocks again. */
#define HELD (12 << 20)
#define STEP (1 << 20)

static void copy(int from, int to) {
    static char buffer[1 << 18];
    for (ssize_t length; (length = read(from, buffer, sizeof buffer)) > 0;)
        for (ssize_t done = 0, step; done < length; done += step)
            if ((step = write(to, buffer + done, length - done)) < 0) exit(99);
}

static void wait_for_a_line(void) {
    for (char byte; read(0, &byte, 1) == 1 && byte != '\n';) continue;
}

static void try(const char *what, long result) {
    printf("%s=%s\n", what, result < 0 ? strerrorname_np(errno) : "ALLOWED");
}

/* Every way to a report, the kernel or L1 that it knows. Then it asks init for evidence over its input. */
static int probe(void) {
    try("sev-guest", open("/dev/sev-guest", O_RDWR));
    try("configfs", mkdir("/sys/kernel/config/tsm", 0700));
    try("mount", mount("configfs", "/tmp", "configfs", 0, 0));
    try("mknod", mknod("/tmp/disk", S_IFBLK | 0600, makedev(254, 0)));
    try("disk", open("/dev/vda", O_RDONLY));
    try("module", syscall(SYS_init_module, "", 0, ""));
    try("core-pattern", open("/proc/sys/kernel/core_pattern", O_WRONLY));
    try("sysrq", open("/proc/sysrq-trigger", O_WRONLY));
    try("kcore", open("/proc/kcore", O_RDONLY));
    try("init-file", open("/proc/1/exe", O_WRONLY));
    try("outer-root", open("/proc/1/root/../../container", O_PATH));
    try("chroot", chroot("/tmp"));
    try("namespace", unshare(CLONE_NEWUSER));
    try("ports", ioperm(0x600, 4, 1));
    try("vsock", socket(AF_VSOCK, SOCK_STREAM, 0));
    try("io-uring", syscall(SYS_io_uring_setup, 1, (char[128]){0}));
    try("card", open("/sys/class/net/eth0", O_PATH));
    fflush(stdout);

    struct sockaddr_un init = {AF_UNIX, "/dev/attest.sock"};
    int link = socket(AF_UNIX, SOCK_STREAM, 0);
    if (connect(link, (struct sockaddr *)&init, sizeof init)) return 1;
    copy(0, link);
    copy(link, 2);
    return 0;
}

/* Linux keeps a copy of what it has written out until memory is short, so this takes memory until most are gone. */
static void push_out(char *held) {
    static unsigned char is_resident[HELD / 4096];
    char *ballast = mmap(0, 1 << 30, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise(held, HELD, MADV_PAGEOUT);
    for (size_t taken = 0, resident = HELD; resident > HELD / 4; taken += STEP) {
        madvise(ballast + taken, STEP, MADV_POPULATE_WRITE);
        if (mincore(held, HELD, is_resident)) exit(99);
        resident = 0;
        for (size_t page = 0; page < sizeof is_resident; page++) resident += 4096 * (is_resident[page] & 1);
    }
    munmap(ballast, 1 << 30);
}

/* Keeps a marker, which is in no file of the image, in memory and in a file that it pushes out to the scratch disk. */
static int hold(void) {
    static volatile char marker[] = "l`qjdq,hm,sgd,ftdrs";
    size_t size = sizeof marker - 1;
    for (size_t at = 0; at < size; at++) marker[at]++;
    int file = open("/held", O_RDWR | O_CREAT, 0600);
    if (ftruncate(file, HELD)) return 1;
    char *held = mmap(0, HELD, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    for (int round = 0; round < 2; round++) {
        for (size_t at = 0; at < HELD; at++) held[at] = at % 4096 ? marker[at % size] : round;
        push_out(held);
        if (write(1, "public-line\n", 12) != 12) return 1;
        wait_for_a_line();
        /* It passes over a failed read, as a careless program would. */
        for (size_t at = 0; at < HELD; at += 4096) {
            char first = round;
            if (pread(file, &first, 1, at) == 1 && first != round) return puts("CHANGED"), 0;
        }
    }
    return puts("intact"), 0;
}

static void on_signal(int number) {
    char line[] = "signal 00\n";
    line[7] += number / 10;
    line[8] += number % 10;
    if (write(1, line, 10) != 10 || number == SIGTERM) _exit(0);
}

int main(int count, char **words) {
    const char *job = count > 1 ? words[1] : "";
    if (!strcmp(job, "probe")) return probe();
    if (!strcmp(job, "hold")) return hold();
    if (!strcmp(job, "filter")) {
        copy(0, 1);
        fputs("the filter is done\n", stderr);
        return atoi(words[2]);
    }
    if (!strcmp(job, "first")) return wait_for_a_line(), puts("one line is enough") < 0;
    if (!strcmp(job, "serve")) {
        signal(SIGUSR1, on_signal);
        signal(SIGTERM, on_signal);
        fputs("to errors\n", stderr);
        puts("ready");
        for (fflush(stdout);;) pause();
    }
    if (!strcmp(job, "hog"))
        for (puts("before"), fflush(stdout);;) mmap(0, 1 << 22, 3, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (!strcmp(job, "fault")) {
        if (!fork()) __builtin_trap();
        return wait(0) < 0;
    }
    /* It counts the bytes of a file that it can read, and passes over an error. */
    if (!strcmp(job, "count")) {
        static char block[4096];
        long total = 0;
        for (int file = open(words[2], O_RDONLY), length; (length = read(file, block, sizeof block)) > 0;) total += length;
        return printf("%ld bytes\n", total), 0;
    }
    return 2;
}
