/*
 * A tiny kernel that misbehaves as the last letter of its command line says: [s]pin with interrupts off,
 * [p]eek at the guest at the default base, or send [g]arbage. It is loaded as Linux is, anywhere.
 */

typedef unsigned long u64;
typedef unsigned int u32;
typedef unsigned short u16;
typedef unsigned char u8;

#define VICTIM 0x8008000UL
#define VIRTIO 0xfe000000UL
#define PRESENT_WRITABLE_HUGE 0x83UL
#define C_BIT (1UL << 51)
#define MALFORMED 2
#define QUEUE_SIZE 128
#define NEXT 1
#define WRITE 2
#define AVAILABLE 0x80

__attribute__((used)) static u8 stack[4096];
static u64 base;
static volatile u64 *ghcb;

asm(".globl _start; _start: lea stack+4096(%rip), %rsp; mov %rsi, %rdi; call main");

static u64 exchange(u64 msr, u64 *rax, u64 rcx)
{
	u32 low, high;

	asm volatile("wrmsr" : : "c"(0xc0010130), "a"((u32)msr), "d"((u32)(msr >> 32)));
	asm volatile("rep; vmmcall" : "+a"(*rax), "+c"(rcx) : : "rdx", "r8", "memory");
	asm volatile("rdmsr" : "=a"(low), "=d"(high) : "c"(0xc0010130));
	return (u64)high << 32 | low;
}

static u64 ask(u64 msr)
{
	u64 unused = 0;

	return exchange(msr, &unused, 0);
}

static int share(u64 page)
{
	return ask(2UL << 52 | page | 0x014) == 0x015;
}

static int validate(u64 page)
{
	volatile u64 *calling_area = (u64 *)(base + 0x4000);
	u64 call = 1;

	calling_area[0] = 1;
	calling_area[1] = 1;
	calling_area[2] = page | 4;
	exchange(0x016, &call, (u64)&calling_area[1]);
	return call == 0;
}

/* The image's one page directory covers the first GiB. */
static void map(u64 address, u64 c_bit)
{
	((volatile u64 *)(base + 0xf000))[address >> 21] = (address & -0x200000) | c_bit | PRESENT_WRITABLE_HUGE;
}

static u64 call(u64 code, u64 info1, u64 info2, u64 scratch, u64 rax)
{
	ghcb[0x1f8 / 8] = rax;
	ghcb[0x390 / 8] = code;
	ghcb[0x398 / 8] = info1;
	ghcb[0x3a0 / 8] = info2;
	ghcb[0x3a8 / 8] = scratch;
	ghcb[0x3f0 / 8] = ghcb[0x3f8 / 8] = -1;
	ghcb[0xff8 / 8] = 0;
	ask((u64)ghcb);
	return ghcb[0x398 / 8];
}

static void out(u64 port, u8 value)
{
	call(0x7b, port << 16 | 0x10, 0, 0, value);
}

static void report(const char *name, int refused)
{
	while (*name)
		out(0x3f8, *name++);
	for (name = refused ? "=refused\n" : "=allowed\n"; *name; name++)
		out(0x3f8, *name);
}

static u32 mmio(int write, u64 offset, u32 value)
{
	ghcb[0x800 / 8] = value;
	call(0x80000001 + write, VIRTIO + offset, 4, (u64)ghcb + 0x800, 0);
	return ghcb[0x800 / 8];
}

/* Fills the disk's packed ring with one descriptor, and returns whether the device then needs a reset. */
static int breaks_disk(u64 address, u32 length, u64 flags)
{
	volatile u64 *queue = ghcb + 512;

	for (int word = 0; word < 512; word++)
		queue[word] = 0;
	for (int slot = 0; slot < QUEUE_SIZE; slot++) {
		queue[2 * slot] = address;
		queue[2 * slot + 1] = (AVAILABLE | flags) << 48 | length;
	}
	mmio(1, 0x70, 0);
	/* VERSION_1, ACCESS_PLATFORM and RING_PACKED. */
	mmio(1, 0x24, 1);
	mmio(1, 0x20, 7);
	/* A longer queue would not fit the page, and so would break the device whatever the descriptor. */
	mmio(1, 0x38, QUEUE_SIZE);
	mmio(1, 0x80, (u64)queue);
	mmio(1, 0x90, (u64)queue + 0x800);
	mmio(1, 0xa0, (u64)queue + 0xa00);
	mmio(1, 0x44, 1);
	mmio(1, 0x70, 15);
	return mmio(0, 0x70, 0) & 64;
}

static void send_garbage(void)
{
	u64 own = (u64)stack & -4096, shared = (u64)ghcb;

	report("share-valid-page", !share(own));
	report("share-foreign-page", !share(VICTIM));
	report("validate-shared-page", !validate(shared));
	report("validate-foreign-page", !validate(VICTIM));
	report("validate-own-page", !validate(shared + 0x200000));
	report("unknown-event", call(0x1234, 0, 0, 0, 0) == MALFORMED);
	report("private-scratch", call(0x80000001, VIRTIO, 4, own, 0) == MALFORMED);
	report("foreign-response", call(0x80000011, shared, VICTIM, 0, 0) == MALFORMED);
	report("foreign-vmsa", call(0x80000013, 1UL << 32 | 1, VICTIM, 0, 0) == MALFORMED);
	report("private-descriptor", breaks_disk(own, 512, WRITE));
	report("foreign-descriptor", breaks_disk(VICTIM, 512, 0));
	report("looping-descriptor", breaks_disk(shared, 16, NEXT));
	ask(own);
}

void main(u8 *boot_params)
{
	const char *mode = (char *)(u64) * (u32 *)(boot_params + 0x228);

	while (mode[1])
		mode++;
	base = (u64)boot_params & -0x200000;
	ghcb = (u64 *)(base + (64 << 20));
	map((u64)ghcb, 0);
	map(VICTIM, C_BIT);
	share((u64)ghcb);
	share((u64)ghcb + 4096);
	ask((u64)ghcb | 0x012);

	if (*mode == 'g')
		send_garbage();
	if (*mode == 'p')
		report("peek", !*(volatile u8 *)VICTIM);
	report("spinning", 0);
	for (;;)
		asm volatile("cli");
}
