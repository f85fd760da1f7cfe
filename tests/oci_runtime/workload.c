// Copies its input to its output, and exits with the number of its arguments. It needs no C library, to stay small.
static long call(long number, long a, const void *b, long c) {
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c) : "rcx", "r11", "memory");
    return number;
}

__attribute__((used)) static void run(long count) {
    enum { READ = 0, WRITE = 1, EXIT = 60 };
    static const char greeting[] = "ready\n";
    char bytes[256];
    long size;
    call(WRITE, 2, greeting, sizeof greeting - 1);
    while ((size = call(READ, 0, bytes, sizeof bytes)) > 0)
        call(WRITE, 1, bytes, size);
    call(EXIT, count - 1, 0, 0);
}

__asm__(".globl _start\n_start: mov (%rsp), %rdi\ncall run");
