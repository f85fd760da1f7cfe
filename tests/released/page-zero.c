/*
 * The kernel of linux.igvm. Like Linux when it starts a CPU, it writes a warm-reset vector to physical page 0,
 * which lies outside its memory. Then it says so and powers off.
 */

typedef unsigned long u64;

#define C_BIT (1UL << 51)
#define PRESENT_WRITABLE_HUGE 0x83UL
#define WARM_RESET_VECTOR 0x467UL

__attribute__((used)) static char stack[4096];

asm(".globl _start; _start: lea stack+4096(%rip), %rsp; mov %rsi, %rdi; call main");

static void ask_host(u64 msr)
{
	asm volatile("wrmsr; rep; vmmcall" : : "c"(0xc0010130), "a"((unsigned)msr), "d"(msr >> 32) : "memory");
}

static void out(volatile u64 *ghcb, u64 port, unsigned char value)
{
	ghcb[0x1f8 / 8] = value;
	ghcb[0x390 / 8] = 0x7b;
	ghcb[0x398 / 8] = port << 16 | 0x10;
	ghcb[0x3a0 / 8] = 0;
	ghcb[0x3f0 / 8] = ghcb[0x3f8 / 8] = -1;
	ghcb[0xff8 / 8] = 0;
	ask_host((u64)ghcb);
}

void main(u64 boot_params)
{
	u64 base = boot_params & -0x200000;
	u64 ghcb = base + (64 << 20);
	volatile u64 *directory = (u64 *)(base + 0xe000);

	directory[0] = C_BIT | PRESENT_WRITABLE_HUGE;
	directory[ghcb >> 21] = ghcb | PRESENT_WRITABLE_HUGE;
	ask_host(2UL << 52 | ghcb | 0x014);
	ask_host(ghcb | 0x012);

	asm volatile("movw %w1, 2(%0); movw $0, (%0)" : : "r"(WARM_RESET_VECTOR), "r"(base >> 16) : "memory");

	for (const char *text = "page-zero=written\n"; *text; text++)
		out((u64 *)ghcb, 0x3f8, *text);
	for (;;)
		out((u64 *)ghcb, 0x600, 5 << 2 | 1 << 5);
}
