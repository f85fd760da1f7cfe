/* SPDX-License-Identifier: GPL-2.0 OR MIT */
#ifndef NESTED_SVSM_INTERNAL_H
#define NESTED_SVSM_INTERNAL_H

#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/ktime.h>
#include <linux/list.h>
#include <linux/mm.h>
#include <linux/mutex.h>
#include <linux/rwsem.h>
#include <linux/seq_file.h>

#include "nested_svsm.h"

/* svsm.c: the nested protocol. A refusal returns -EIO and fills in the status. */

enum nsvsm_command {
	NSVSM_CMD_PLATFORM_STATUS = 0x83,
	NSVSM_CMD_DECOMMISSION = 0x90,
	NSVSM_CMD_GUEST_STATUS = 0x92,
	NSVSM_CMD_GCTX_CREATE = 0x93,
	NSVSM_CMD_GUEST_REQUEST = 0x94,
	NSVSM_CMD_LAUNCH_START = 0xa0,
	NSVSM_CMD_LAUNCH_UPDATE = 0xa1,
	NSVSM_CMD_LAUNCH_FINISH = 0xa2,
	NSVSM_CMD_DBG_DECRYPT = 0xb0,
	NSVSM_CMD_DBG_ENCRYPT = 0xb1,
};

enum nsvsm_call {
	NSVSM_CALL_QUERY,
	NSVSM_CALL_COMMAND,
	NSVSM_CALL_GIVE_MEMORY,
	NSVSM_CALL_TAKE_MEMORY,
	NSVSM_CALL_RUN_VCPU,
	NSVSM_CALL_ACQUIRE_VCPU = 6,
	NSVSM_CALL_SERVE_VCPU,
	NSVSM_CALL_RELEASE_VCPU,
	NSVSM_CALL_SHARE_MEMORY,
	NSVSM_CALL_UNSHARE_MEMORY,
	NSVSM_CALL_LAUNCH_MEMORY,
	NSVSM_CALL_BEGIN_RUN,
	NSVSM_CALL_END_RUN,
	NSVSM_CALL_SET_ACCESS = 16,
	NSVSM_CALL_TRAP_VCPU,
	NSVSM_CALL_ENDORSE = 24,
	NSVSM_CALL_EJECT = 32,
	NSVSM_CALL_BIND_CPU,
	NSVSM_CALL_UNBIND_CPUS,
};

struct nsvsm_registers;

int nsvsm_svsm_call(enum nsvsm_call call, struct nsvsm_registers *regs, struct nsvsm_status *status);
int nsvsm_svsm_core_call(u32 call, struct nsvsm_registers *regs, struct nsvsm_status *status);
u32 nsvsm_svsm_try(enum nsvsm_call call, struct nsvsm_registers *regs);
int nsvsm_svsm_probe(void);
int nsvsm_svsm_command_with(enum nsvsm_command command, const void *buffer, size_t size, u64 r8,
			    struct nsvsm_status *status);
#define nsvsm_svsm_command(command, buffer, size, status) nsvsm_svsm_command_with(command, buffer, size, 0, status)
int nsvsm_svsm_give(phys_addr_t context, phys_addr_t start, u64 pages, u64 *given,
		    struct nsvsm_status *status);
int nsvsm_svsm_take(phys_addr_t start, u64 pages, struct nsvsm_status *status);
bool nsvsm_svsm_may_hold_page(const struct nsvsm_status *status);

/* accept.c: the part of the pool that firmware has left unaccepted. */

void nsvsm_accept_init(void);
bool nsvsm_is_unaccepted(u64 address);
int nsvsm_accept(u64 start, u64 size);

/* pool.c: the memory that guests live in. */

struct nsvsm_claim {
	struct list_head link;
	phys_addr_t start;
	u64 size;
	/* How many bytes from the start hold nothing of an earlier user. No others are launched. */
	u64 image_size;
	bool offered;
	/* Of those bytes. NULL from the moment the range is offered to the SVSM. */
	void *mapping;
	/* Never touched. While it exists, the kernel lets users map shared pages as write-back. */
	void __iomem *write_back;
	/* How many pages from the start the SVSM holds. */
	u64 given;
	/* Some page may be out of reach, so the range is never handed out again. */
	bool lost;
};

/* No page of the pool lies at or above this. */
extern u64 nsvsm_pool_end;

void nsvsm_pool_init(void);
int nsvsm_pool_accept_free(void);
int nsvsm_pool_claim_room(const struct nsvsm_room *room, struct nsvsm_claim **found, unsigned int most);
struct nsvsm_claim *nsvsm_pool_claim(u64 start, u64 size);
struct nsvsm_claim *nsvsm_pool_claim_anywhere(u64 size);
void nsvsm_pool_unmap(struct nsvsm_claim *claim);
void nsvsm_pool_release(struct nsvsm_claim *claim);
struct page *nsvsm_context_alloc(void);
void nsvsm_context_free(struct page *context);

/* guest.c: the ioctls. */

struct nsvsm_guest;

/* What differs between the kinds of guest. */
struct nsvsm_kind {
	/* R8 of GCTX_CREATE. */
	u64 number;
	/* Whether the guest runs at a VMPL of ours, so that the SVSM starts and stops its vCPUs. */
	bool has_vmpl;
	/* Makes a run of pages shared or private, under the guest's shared_lock. */
	int (*convert)(struct nsvsm_guest *guest, u64 first, u64 end, bool shared, struct nsvsm_status *status);
	/* Ends our access to the guest's memory, before the guest is decommissioned. */
	void (*end)(struct nsvsm_guest *guest);
};

extern const struct nsvsm_kind nsvsm_vmpl_kind;

struct nsvsm_vcpu_slot {
	/* Held by whoever runs the vCPU or calls the SVSM about it. */
	struct mutex lock;
	/* 0 while the slot is free. */
	u64 vmsa;
	/* From NSVSM_VCPU_ACQUIRE to NSVSM_VCPU_RELEASE. */
	bool acquired;
	bool kicked;
	/* Where the vCPU runs, or -1. */
	int cpu;
	/* A page shared with the host. */
	struct run_block *block;
};

struct nsvsm_guest {
	/* Shared by the ioctls that change none of the fields below, so that vCPUs run side by side. */
	struct rw_semaphore lock;
	struct file *file;
	/* The files from NSVSM_OPEN_MEMORY. Each holds a reference to the one above. */
	atomic_t open_files;
	const struct nsvsm_kind *kind;
	struct page *context;
	struct nsvsm_claim *claims[NSVSM_MAX_RANGES];
	unsigned int claim_count;
	/* The guest's memory map, in ascending order. */
	struct nsvsm_keyed_range ranges[NSVSM_MAX_RANGES];
	unsigned int range_count;
	/* The first that the launch added, for debuggers. */
	u64 boot_vmsa;
	/* LAUNCH_START gives the guest one of these, by its kind. The other stays 0. */
	unsigned int vmpl, asid;
	/* Since NSVSM_HOST_START: its VMM serves its exits, and no other guest runs at its VMPL. */
	bool has_board;
	/* NSVSM_RUN enters it through nested run, which contains it. */
	bool contained;
	/* Or the SVSM enters it, and another CPU ends each time slice. */
	bool watched;
	/* From NSVSM_DEDICATE on. It changes under both locks. */
	struct nsvsm_dedication *dedication;
	/* Its VMM has given up root, and must not get the host's power through a guest of its own. */
	bool was_dedicated;
	struct nsvsm_vcpu_slot vcpus[NSVSM_MAX_VCPUS];
	/* A keyed guest's whole claim without the C-bit. Only its shared pages may be touched. */
	void *bytes;
	/* A keyed guest's page for calls to the host, under shared_lock. */
	struct call_block *calls;
	/* Orders changes of page state against faults in the file's mappings. */
	struct mutex shared_lock;
	struct address_space *mapping;
};

union nsvsm_argument {
	struct nsvsm_status status;
	struct nsvsm_query query;
	struct nsvsm_range range;
	struct nsvsm_pool pool;
	struct nsvsm_room room;
	struct nsvsm_write write;
	struct nsvsm_launch_start start;
	struct nsvsm_launch_update update;
	struct nsvsm_launch_finish finish;
	struct nsvsm_guest_request request;
	struct nsvsm_access access;
	struct nsvsm_open open;
	struct nsvsm_trap trap;
	struct nsvsm_run run;
	struct nsvsm_debug debug;
	struct nsvsm_vcpu vcpu;
	struct nsvsm_vcpu_run vcpu_run;
	struct nsvsm_dedicate dedicate;
	struct nsvsm_number number;
	struct nsvsm_keyed_map keyed_map;
	struct nsvsm_keyed_page keyed_page;
	struct nsvsm_endorsement endorsement;
};

typedef int nsvsm_handler(struct nsvsm_guest *guest, union nsvsm_argument *arg);

nsvsm_handler nsvsm_platform_status, nsvsm_create, nsvsm_claim_memory, nsvsm_write_memory,
	nsvsm_give_memory, nsvsm_launch_start, nsvsm_launch_update, nsvsm_launch_finish,
	nsvsm_guest_status, nsvsm_guest_request, nsvsm_run, nsvsm_destroy, nsvsm_debug_read,
	nsvsm_debug_write, nsvsm_launch_memory, nsvsm_claim_room;

struct nsvsm_claim *nsvsm_find_claim(const struct nsvsm_guest *guest, u64 address, u64 size);
int nsvsm_guest_asid(struct nsvsm_guest *guest, unsigned int *asid, struct nsvsm_status *status);

/* pool.c */
nsvsm_handler nsvsm_find_room, nsvsm_pool_status;

/* vmpl.c: who has which VMPL. */

int nsvsm_vmpl_start(struct nsvsm_guest *guest, const void *command, size_t size, struct nsvsm_status *status);
int nsvsm_vmpl_own(struct nsvsm_guest *guest);
void nsvsm_vmpl_end(struct nsvsm_guest *guest);
void nsvsm_vmpl_abandon(struct nsvsm_guest *guest);
int nsvsm_vmpl_enter(struct nsvsm_guest *guest);
void nsvsm_vmpl_leave(struct nsvsm_guest *guest);

/* vcpu.c: the ways into a vCPU. */

nsvsm_handler nsvsm_host_probe, nsvsm_host_start, nsvsm_vcpu_acquire, nsvsm_vcpu_release, nsvsm_vcpu_serve,
	nsvsm_vcpu_kick, nsvsm_vcpu_run, nsvsm_contain_probe;

int nsvsm_vcpu_choose(struct nsvsm_guest *guest);
int nsvsm_vcpu_slice(struct nsvsm_guest *guest, u64 vmsa, struct nsvsm_run_page *page, struct nsvsm_status *status);
void nsvsm_vcpus_show(struct nsvsm_guest *guest, struct seq_file *out);
void nsvsm_vcpus_end(struct nsvsm_guest *guest);

/* stub.c: vCPUs of ours for the other planes. */

/* What a stub does each time it is run. It reads these by itself. */
struct nsvsm_stub {
	/* It halts for good. */
	bool must_halt, has_halted;
	/* Or it registers its GHCB, turns the plane's x2APIC on, and runs first_vmpl. */
	bool is_new_here;
	u64 apic_mode;
	u8 first_vmpl;
	/* Or it writes the command to the ICR, if it has a GHCB, and runs next_vmpl. */
	u64 command;
	u8 next_vmpl;
	struct ghcb *ghcb;
	u64 ghcb_address;
};

struct nsvsm_stub *nsvsm_stub_create(bool rings);
void nsvsm_stub_destroy(struct nsvsm_stub *stub);
int nsvsm_eject(unsigned int cpu, unsigned int vmpl, struct nsvsm_stub *stub);

/* watch.c: time slices on a host with planes. */

struct nsvsm_slice {
	struct list_head link;
	unsigned int cpu, vmpl;
	ktime_t end;
};

int nsvsm_planes_probe(void);
struct nsvsm_stub *nsvsm_ejector(unsigned int cpu, unsigned int vmpl);
int nsvsm_watch_begin(struct nsvsm_slice *slice, unsigned int vmpl);
void nsvsm_watch_end(struct nsvsm_slice *slice);
void nsvsm_watch_leave(unsigned int cpu);
void nsvsm_watch_init(void);
void nsvsm_watch_exit(void);

/* hotplug.c */
unsigned int nsvsm_spare_cpus(void);
int nsvsm_cpu_take(void);
int nsvsm_cpu_return(unsigned int cpu);
int nsvsm_hotplug_init(void);
void nsvsm_hotplug_exit(void);

/* arena.c */

struct nsvsm_arena {
	struct page *pieces[NSVSM_ARENA_PIECES];
	/* The VMPL that it may be open to, or 0. */
	unsigned int vmpl;
};

int nsvsm_arena_alloc(struct nsvsm_arena *arena);
int nsvsm_arena_open(struct nsvsm_arena *arena, unsigned int vmpl);
int nsvsm_arena_mmap(struct nsvsm_arena *arena, struct vm_area_struct *area);
void nsvsm_arena_free(struct nsvsm_arena *arena);

/* dedicated.c: guests that have whole CPUs. */

nsvsm_handler nsvsm_dedicate, nsvsm_dedicated_start, nsvsm_ring;

int nsvsm_dedication_mmap(struct nsvsm_guest *guest, struct vm_area_struct *area);
void nsvsm_dedication_show(struct nsvsm_dedication *dedication, struct seq_file *out);
bool nsvsm_dedication_end(struct nsvsm_guest *guest);

/* shared.c: the pages that a guest shares with its VMM. */

nsvsm_handler nsvsm_share_memory, nsvsm_unshare_memory;

int nsvsm_shared_init(void);
void nsvsm_shared_exit(void);
bool nsvsm_is_shared(u64 pfn);
void nsvsm_shared_mark(struct nsvsm_guest *guest, u64 first, u64 end, bool shared);
int nsvsm_shared_mmap(struct file *file, struct vm_area_struct *area);

/* page_zero.c */
int nsvsm_page_zero_lend(unsigned int vmpl);
void nsvsm_page_zero_take_back(void);

/* passthrough.c */
nsvsm_handler nsvsm_set_access, nsvsm_open_memory, nsvsm_trap_vcpu;

/* keyed.c: guests with a key of their own. */
nsvsm_handler nsvsm_keyed_create, nsvsm_keyed_map, nsvsm_keyed_add_page, nsvsm_keyed_smash,
	nsvsm_keyed_endorse;

#endif
