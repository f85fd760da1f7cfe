// Copies its input to its output, and exits with the number of its arguments, or with 42 on SIGUSR1. It uses no C
// library, to stay small.
enum { READ = 0, WRITE = 1, SIGACTION = 13, EXIT = 60 };
enum { SIGUSR1 = 10, SA_RESTORER = 0x4000000 };

static long call(long number, long first, const void *second, long third) {
    register long size_of_mask __asm__("r10") = 8;
    __asm__ volatile("syscall" : "+a"(number) : "D"(first), "S"(second), "d"(third), "r"(size_of_mask) : "rcx", "r11", "memory");
    return number;
}

static void leave(void) {
    call(EXIT, 42, 0, 0);
}

__attribute__((used)) static void run(long count) {
    static const char greeting[] = "ready\n";
    long action[4] = {(long)leave, SA_RESTORER};
    char bytes[256];
    long size;
    call(SIGACTION, SIGUSR1, action, 0);
    call(WRITE, 2, greeting, sizeof greeting - 1);
    while ((size = call(READ, 0, bytes, sizeof bytes)) > 0)
        call(WRITE, 1, bytes, size);
    call(EXIT, count - 1, 0, 0);
}

__asm__(".globl _start\n_start: mov (%rsp), %rdi\ncall run");
