/* What a test needs in order to play L1. Its first argument says what it does. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#define PAGE 4096

static sigjmp_buf refused;
static long pages, secrets, publics;

static void on_refusal(int number) { siglongjmp(refused, number); }

static void search(const char *page) {
    pages++;
    secrets += !!memmem(page, PAGE, "marker-in-the-guest", 19);
    publics += !!memmem(page, PAGE, "public-line", 11);
}

static int report(void) { return printf("pages:%ld secret:%ld public:%ld\n", pages, secrets, publics) < 0; }

/* Tries every page of a guest's window, through its VMM's own descriptor of the driver. */
static int search_guest(int vmm, int descriptor, long start, long size) {
    int driver = syscall(SYS_pidfd_getfd, syscall(SYS_pidfd_open, vmm, 0), descriptor, 0);
    char *window = mmap(0, size, PROT_READ, MAP_SHARED, driver, start);
    if (window == MAP_FAILED) return perror("mmap"), 1;
    signal(SIGBUS, on_refusal);
    for (volatile long at = 0; at < size; at += PAGE) {
        static char copy[PAGE];
        if (!sigsetjmp(refused, 1)) search(memcpy(copy, window + at, PAGE));
    }
    return report();
}

/* All that a process can write to. */
static int search_process(const char *pid) {
    char path[64], line[512], mode[8], page[PAGE];
    snprintf(path, sizeof path, "/proc/%s/maps", pid);
    FILE *maps = fopen(path, "r");
    snprintf(path, sizeof path, "/proc/%s/mem", pid);
    int memory = open(path, O_RDONLY);
    for (unsigned long at, end; fgets(line, sizeof line, maps);)
        if (sscanf(line, "%lx-%lx %7s", &at, &end, mode) == 3 && !strcmp(mode, "rw-p"))
            for (; at < end; at += PAGE)
                if (pread(memory, page, PAGE, at) == PAGE) search(page);
    return report();
}

/* Pages of zeros do not count. */
static int search_input(void) {
    static char page[PAGE], zeros[PAGE];
    while (fread(page, PAGE, 1, stdin))
        if (memcmp(page, zeros, PAGE)) search(page);
    return report();
}

/* Stands in for the supervisor: sends the guest its input, and prints the guest's first two lines. */
static int command(const char *path) {
    struct sockaddr_un address = {AF_UNIX};
    strncpy(address.sun_path, path, sizeof address.sun_path - 1);
    int listener = socket(AF_UNIX, SOCK_STREAM, 0);
    umask(0);
    if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 1)) return 1;
    int guest = accept(listener, 0, 0);
    static char line[1 << 16];
    if (!fgets(line, sizeof line, stdin) || write(guest, line, strlen(line)) < 0) return 1;
    FILE *answers = fdopen(guest, "r");
    for (int count = 0; count < 2 && fgets(line, sizeof line, answers); count++) fputs(line, stdout);
    return 0;
}

/* A name server at `text`, by which every name has that address. */
static int resolve(const char *text) {
    struct sockaddr_in own = {AF_INET, htons(53), {inet_addr(text)}}, caller;
    int server = socket(AF_INET, SOCK_DGRAM, 0);
    if (bind(server, (struct sockaddr *)&own, sizeof own)) return 1;
    for (unsigned char packet[600];;) {
        socklen_t size = sizeof caller;
        int length = recvfrom(server, packet, 512, 0, (struct sockaddr *)&caller, &size);
        if (length < 17) continue;
        packet[2] = 0x85;
        packet[3] = 0x80;
        if ((packet[7] = packet[length - 3] == 1)) {
            memcpy(packet + length, "\xc0\x0c\0\1\0\1\0\0\0\1\0\4", 12);
            memcpy(packet + length + 12, &own.sin_addr, 4);
            length += 16;
        }
        sendto(server, packet, length, 0, (struct sockaddr *)&caller, size);
    }
}

int main(int count, char **words) {
    const char *job = count > 1 ? words[1] : "";
    if (!strcmp(job, "guest"))
        return search_guest(atoi(words[2]), atoi(words[3]), strtol(words[4], 0, 16), strtol(words[5], 0, 16));
    if (!strcmp(job, "process")) return search_process(words[2]);
    if (!strcmp(job, "input")) return search_input();
    if (!strcmp(job, "command")) return command(words[2]);
    if (!strcmp(job, "resolve")) return resolve(words[2]);
    return 2;
}
