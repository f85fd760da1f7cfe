/* SPDX-License-Identifier: (GPL-2.0 WITH Linux-syscall-note) OR MIT */
/*
 * The interface of /dev/nested-svsm. One open file is one nested guest. See docs/reference/driver.md.
 *
 * Every address is guest-physical and must lie in memory that the same file has claimed.
 * Reserved fields must be zero.
 */
#ifndef _UAPI_NESTED_SVSM_H
#define _UAPI_NESTED_SVSM_H

#include <linux/ioctl.h>
#include <linux/types.h>

/* Grows when ioctls are added. Those of earlier versions keep working. */
#define NSVSM_API_VERSION 4

/* The e820 type of RAM set aside for guests: memmap=SIZE%START-1+0x4e53 */
#define NSVSM_E820_POOL 0x4e53

#define NSVSM_MAX_RANGES 16

/* Starts every argument. When an ioctl fails with EIO, it says who refused and why. */
struct nsvsm_status {
	__u32 svsm;
	__u32 firmware;
};

/* The firmware ABI's STRUCT_PLATFORM_STATUS or STRUCT_SNP_GUEST_STATUS. */
struct nsvsm_query {
	struct nsvsm_status status;
	__u8 data[32];
};

struct nsvsm_range {
	struct nsvsm_status status;
	__u64 address;
	__u64 size;
};

/* In bytes, counting only whole 2 MiB pages. */
struct nsvsm_pool {
	struct nsvsm_status status;
	__u64 size;
	__u64 free;
	__u64 largest; /* of the free ranges */
	__u64 largest_low; /* of those below 4 GiB */
};

/* Memory for a relocatable image. The sizes are multiples of 2 MiB, and none is larger than the one before. */
struct nsvsm_room {
	struct nsvsm_status status;
	__u64 size;
	__u64 first_size; /* the least for the first range, which lies below 4 GiB */
	__u64 image_size; /* how much of that range is zeroed, and can be written and launched */
	struct {
		__u64 address, size;
	} ranges[NSVSM_MAX_RANGES]; /* out: ascending, and zeros after the last */
};

struct nsvsm_write {
	struct nsvsm_status status;
	__u64 address;
	__u64 size;
	__u64 data; /* user pointer */
};

struct nsvsm_launch_start {
	struct nsvsm_status status;
	__u64 policy;
	__u8 gosvw[16];
};

struct nsvsm_launch_update {
	struct nsvsm_status status;
	__u64 address; /* of one page */
	__u32 page_type;
	__u32 page_size; /* 0 for 4 KiB, 1 for 2 MiB */
};

#define NSVSM_FINISH_ID_BLOCK (1 << 0)
#define NSVSM_FINISH_AUTHOR_KEY (1 << 1)
#define NSVSM_FINISH_VCEK_DISABLED (1 << 2)

struct nsvsm_launch_finish {
	struct nsvsm_status status;
	__u64 flags;
	__u64 id_block; /* user pointer to 96 bytes, with NSVSM_FINISH_ID_BLOCK */
	__u64 id_auth; /* user pointer to 4096 bytes, with NSVSM_FINISH_ID_BLOCK */
	__u8 host_data[32];
};

struct nsvsm_guest_request {
	struct nsvsm_status status;
	__u64 request; /* user pointer to 4096 bytes */
	__u64 response; /* user pointer to 4096 bytes */
};

#define NSVSM_RUN_HOST_CALL 1
#define NSVSM_RUN_PREEMPTED 2
/* Nested run stopped the guest at something that only L1 may do. The data is a struct nsvsm_vcpu_state. */
#define NSVSM_RUN_CONTAINED 3

struct nsvsm_run_page {
	__u32 exit;
	__u32 length;
	__u64 code;
	__u64 reserved[2];
	__u8 data[4064];
};

/* While a Linux guest has the VMPL or every other CPU, the run succeeds as preempted, with SVSM_ERR_BUSY in its status. */
struct nsvsm_run {
	struct nsvsm_status status;
	__u64 vmsa;
	__u64 run_page; /* user pointer to a struct nsvsm_run_page: the reply goes in, the next exit comes out */
};

#define NSVSM_ACCESS_FULL 0
#define NSVSM_ACCESS_DATA 1
#define NSVSM_ACCESS_USER_CODE 2
#define NSVSM_ACCESS_KERNEL_CODE 3
#define NSVSM_ACCESS_OPEN 4

struct nsvsm_access {
	struct nsvsm_status status;
	__u64 address;
	__u64 size;
	__u64 access;
};

struct nsvsm_open {
	struct nsvsm_range range;
	__u64 fd; /* out: maps the range. NSVSM_DESTROY gives EBUSY while it is open or mapped. */
};

struct nsvsm_trap {
	struct nsvsm_status status;
	__u64 vmsa;
};

struct nsvsm_debug {
	struct nsvsm_status status;
	__u64 address; /* of one 4 KiB page */
	__u64 data; /* user pointer to 4096 bytes */
};

#define NSVSM_MAX_VCPUS 64

/* A vCPU whose exits the VMM serves. See docs/internals/vmm.md. */
struct nsvsm_vcpu {
	struct nsvsm_status status;
	__u32 index;
	__u32 reserved;
	__u64 vmsa; /* for NSVSM_VCPU_ACQUIRE */
};

#define NSVSM_EXIT_INTERRUPT 0x60

/* The fields of the host's run block that belong to the VMM. See docs/reference/host-contract.md. */
struct nsvsm_vcpu_state {
	__u64 ghcb_msr;
	__u64 event;
	__u32 interrupt;
	__u32 interruptible;
	__u64 exit;
	__u64 info1;
	__u64 info2;
};

struct nsvsm_vcpu_run {
	struct nsvsm_status status;
	__u32 index;
	__u32 reserved;
	struct nsvsm_vcpu_state state;
};

/* Whole CPUs for one guest. See docs/internals/dedicated-vcpus.md. */
#define NSVSM_MAX_DEDICATED 32U
/* Of 2 MiB each. The file has them in a row at this offset, to be mapped whole. */
#define NSVSM_ARENA_PIECES 4
#define NSVSM_ARENA_OFFSET (1ULL << 40)

struct nsvsm_dedicate {
	struct nsvsm_status status;
	__u32 cpus; /* 0 only asks */
	__u16 spare; /* out: how many CPUs could be had before */
	__u16 vmpl; /* out: L1's */
	__u8 apic_ids[NSVSM_MAX_DEDICATED]; /* out: the boot vCPU's first */
	__u64 arena[NSVSM_ARENA_PIECES]; /* out: the pieces' addresses */
};

struct nsvsm_number {
	struct nsvsm_status status;
	__u64 value;
};

/* Guests with a key of their own. See docs/guide/keyed-guests.md. */
struct nsvsm_keyed_range {
	__u64 guest; /* the guest's address */
	__u64 address;
	__u64 size;
};

struct nsvsm_keyed_map {
	struct nsvsm_status status;
	struct nsvsm_keyed_range range; /* in multiples of 2 MiB, and above the range before */
};

struct nsvsm_keyed_page {
	struct nsvsm_status status;
	__u64 guest; /* the guest's address */
	__u64 address;
	__u64 data; /* user pointer to the page's bytes */
	__u32 page_type; /* 0 only copies the data, and the page stays shared */
	__u32 page_size; /* 0 for 4 KiB, 1 for 2 MiB */
};

struct nsvsm_endorsement {
	struct nsvsm_status status;
	__u8 data[224];
};

#define NSVSM_IOCTL 0xb9

/* For a guest whose policy allows debugging. See docs/internals/confine.md. */
#define NSVSM_SET_ACCESS _IOWR(NSVSM_IOCTL, 48, struct nsvsm_access)
#define NSVSM_OPEN_MEMORY _IOWR(NSVSM_IOCTL, 49, struct nsvsm_open)
#define NSVSM_TRAP_VCPU _IOWR(NSVSM_IOCTL, 50, struct nsvsm_trap)

/* Returns NSVSM_API_VERSION. */
#define NSVSM_GET_VERSION _IO(NSVSM_IOCTL, 0)
#define NSVSM_PLATFORM_STATUS _IOWR(NSVSM_IOCTL, 1, struct nsvsm_query)
#define NSVSM_CREATE _IOWR(NSVSM_IOCTL, 2, struct nsvsm_status)
#define NSVSM_CLAIM_MEMORY _IOWR(NSVSM_IOCTL, 3, struct nsvsm_range)
#define NSVSM_WRITE_MEMORY _IOWR(NSVSM_IOCTL, 4, struct nsvsm_write)
#define NSVSM_GIVE_MEMORY _IOWR(NSVSM_IOCTL, 5, struct nsvsm_status)
#define NSVSM_LAUNCH_START _IOWR(NSVSM_IOCTL, 6, struct nsvsm_launch_start)
#define NSVSM_LAUNCH_UPDATE _IOWR(NSVSM_IOCTL, 7, struct nsvsm_launch_update)
#define NSVSM_LAUNCH_FINISH _IOWR(NSVSM_IOCTL, 8, struct nsvsm_launch_finish)
#define NSVSM_GUEST_STATUS _IOWR(NSVSM_IOCTL, 9, struct nsvsm_query)
#define NSVSM_GUEST_REQUEST _IOWR(NSVSM_IOCTL, 10, struct nsvsm_guest_request)
#define NSVSM_RUN _IOWR(NSVSM_IOCTL, 11, struct nsvsm_run)
#define NSVSM_DESTROY _IOWR(NSVSM_IOCTL, 12, struct nsvsm_status)
#define NSVSM_DEBUG_READ _IOWR(NSVSM_IOCTL, 13, struct nsvsm_debug)
#define NSVSM_DEBUG_WRITE _IOWR(NSVSM_IOCTL, 14, struct nsvsm_debug)
#define NSVSM_LAUNCH_MEMORY _IOWR(NSVSM_IOCTL, 15, struct nsvsm_range)
/* Returns the largest range of the pool below 4 GiB that nobody has claimed, in whole 2 MiB pages. It may be empty. */
#define NSVSM_FIND_ROOM _IOWR(NSVSM_IOCTL, 16, struct nsvsm_range)
#define NSVSM_POOL_STATUS _IOWR(NSVSM_IOCTL, 17, struct nsvsm_pool)
/* Finds free ranges of the pool and claims them, all or none. */
#define NSVSM_CLAIM_ROOM _IOWR(NSVSM_IOCTL, 18, struct nsvsm_room)

#define NSVSM_HOST_PROBE _IOWR(NSVSM_IOCTL, 32, struct nsvsm_status)
#define NSVSM_HOST_START _IOWR(NSVSM_IOCTL, 33, struct nsvsm_status)
#define NSVSM_VCPU_ACQUIRE _IOWR(NSVSM_IOCTL, 34, struct nsvsm_vcpu)
#define NSVSM_VCPU_RELEASE _IOWR(NSVSM_IOCTL, 35, struct nsvsm_vcpu)
#define NSVSM_VCPU_SERVE _IOWR(NSVSM_IOCTL, 36, struct nsvsm_vcpu)
#define NSVSM_VCPU_KICK _IOWR(NSVSM_IOCTL, 37, struct nsvsm_vcpu)
#define NSVSM_VCPU_RUN _IOWR(NSVSM_IOCTL, 38, struct nsvsm_vcpu_run)
#define NSVSM_SHARE_MEMORY _IOWR(NSVSM_IOCTL, 39, struct nsvsm_range)
#define NSVSM_UNSHARE_MEMORY _IOWR(NSVSM_IOCTL, 40, struct nsvsm_range)
/* Succeeds if NSVSM_RUN enters guests through nested run, and else gives EOPNOTSUPP. */
#define NSVSM_CONTAIN_PROBE _IOWR(NSVSM_IOCTL, 42, struct nsvsm_status)
/* Before NSVSM_CREATE: takes CPUs offline for the guest, until it is destroyed. */
#define NSVSM_DEDICATE _IOWR(NSVSM_IOCTL, 43, struct nsvsm_dedicate)
/* Starts the launched guest on them. The value is an eventfd, which counts the guest's doorbells. */
#define NSVSM_DEDICATED_START _IOWR(NSVSM_IOCTL, 44, struct nsvsm_number)
/* Sends its boot vCPU the interrupt with this vector. */
#define NSVSM_RING _IOWR(NSVSM_IOCTL, 45, struct nsvsm_number)

/* Takes the size, and returns the address of the memory that it has claimed and given up. */
#define NSVSM_KEYED_CREATE _IOWR(NSVSM_IOCTL, 64, struct nsvsm_range)
#define NSVSM_KEYED_MAP _IOWR(NSVSM_IOCTL, 65, struct nsvsm_keyed_map)
#define NSVSM_KEYED_ADD_PAGE _IOWR(NSVSM_IOCTL, 66, struct nsvsm_keyed_page)
#define NSVSM_KEYED_SMASH _IOWR(NSVSM_IOCTL, 67, struct nsvsm_range)
#define NSVSM_KEYED_ENDORSE _IOWR(NSVSM_IOCTL, 68, struct nsvsm_endorsement)

#endif
