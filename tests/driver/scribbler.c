/*
 * A tiny kernel that fills page 0 with its own address, again and again, and counts the words there that
 * anyone else wrote. It also grants the page to VMPL3. It is loaded as Linux is, anywhere.
 */

typedef unsigned long u64;
typedef unsigned int u32;

#define ROUNDS 40
#define PRESENT_WRITABLE_HUGE 0x83UL
#define C_BIT (1UL << 51)
#define VMPL3_READ_WRITE 0x303UL

__attribute__((used)) static char stack[4096];
static volatile u64 *ghcb;

asm(".globl _start; _start: lea stack+4096(%rip), %rsp; mov %rsi, %rdi; call main");

static void vmgexit(u64 msr)
{
	asm volatile("wrmsr; rep; vmmcall" : : "c"(0xc0010130), "a"((u32)msr), "d"((u32)(msr >> 32)) : "memory");
}

static void write_port(u64 port, char byte)
{
	ghcb[0x390 / 8] = 0x7b;
	ghcb[0x398 / 8] = port << 16 | 0x10;
	ghcb[0x1f8 / 8] = byte;
	for (int bitmap = 0x3f0 / 8; bitmap < 0x400 / 8; bitmap++)
		ghcb[bitmap] = -1;
	vmgexit((u64)ghcb);
}

static void print(const char *text)
{
	for (; *text; text++)
		write_port(0x3f8, *text);
}

/* Each returns to the VMM, and so ends the loan of the page. */
static u64 scribble(u64 mark)
{
	volatile u64 *page = 0;
	u64 address = 0, foreign = 0;

	for (int word = 0; word < 512; word++) {
		u64 found = page[word];

		foreign += found && found != mark;
		page[word] = mark;
	}
	/* RMPADJUST, which fails for a guest that is at VMPL3 itself. */
	asm volatile(".byte 0xf3, 0x0f, 0x01, 0xfe" : "+a"(address) : "c"(0), "d"(VMPL3_READ_WRITE) : "cc");
	write_port(0x80, 0);
	return foreign;
}

void main(u64 boot_params)
{
	u64 base = boot_params & -0x200000, cr3, foreign = 0;
	volatile u64 *table;

	/* The first entries of the two top tables lead to the directory of the first GiB. */
	asm("mov %%cr3, %0" : "=r"(cr3));
	table = (u64 *)(cr3 & 0xfffff000);
	table = (u64 *)(table[0] & 0xfffff000);
	table = (u64 *)(table[0] & 0xfffff000);
	ghcb = (u64 *)(base + (64 << 20));
	table[(u64)ghcb >> 21] = (u64)ghcb | PRESENT_WRITABLE_HUGE;
	table[0] = C_BIT | PRESENT_WRITABLE_HUGE;
	vmgexit(2UL << 52 | (u64)ghcb | 0x014);
	vmgexit((u64)ghcb | 0x012);
	for (int word = 0; word < 512; word++)
		ghcb[word] = 0;

	/* It goes on until L1 stops it, so that the two guests overlap. */
	for (u64 round = 1;; round++) {
		foreign += scribble(base);
		if (round % ROUNDS == 0)
			print(foreign ? "leak\n" : "clean\n");
	}
}
