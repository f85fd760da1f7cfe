// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * The life of one guest. The driver builds every firmware command itself, so the only addresses that
 * reach the SVSM are this guest's context, its claims, and pages allocated for the call.
 */

#include "internal.h"

#include "call.h"

#include <linux/capability.h>
#include <linux/cleanup.h>
#include <linux/io.h>
#include <linux/uaccess.h>

#define ID_BLOCK_SIZE 96
#define PAGE_TYPE_VMSA 2
#define MAX_PAGE_TYPE 7
#define GUEST_STATUS_ASID 8

DEFINE_FREE(call_page, void *, free_page((unsigned long)_T))

static void *new_page(void)
{
	return (void *)get_zeroed_page(GFP_KERNEL_ACCOUNT);
}

static phys_addr_t context_of(const struct nsvsm_guest *guest)
{
	return page_to_phys(guest->context);
}

struct nsvsm_claim *nsvsm_find_claim(const struct nsvsm_guest *guest, u64 address, u64 size)
{
	for (unsigned int i = 0; i < guest->claim_count; i++) {
		struct nsvsm_claim *claim = guest->claims[i];

		if (address >= claim->start && size <= claim->size &&
		    address - claim->start <= claim->size - size)
			return claim;
	}
	return NULL;
}

static bool owns_page(const struct nsvsm_guest *guest, u64 address)
{
	return PAGE_ALIGNED(address) && nsvsm_find_claim(guest, address, PAGE_SIZE);
}

int nsvsm_platform_status(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	void *out __free(call_page) = new_page();
	u64 command;
	int error;

	if (!out)
		return -ENOMEM;
	command = __pa(out);
	error = nsvsm_svsm_command(NSVSM_CMD_PLATFORM_STATUS, &command, sizeof(command), &arg->status);
	memcpy(arg->query.data, out, sizeof(arg->query.data));
	return error;
}

int nsvsm_guest_status(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	void *out __free(call_page) = new_page();
	struct {
		u64 context, status;
	} command = { .context = context_of(guest) };
	int error;

	if (!out)
		return -ENOMEM;
	command.status = __pa(out);
	error = nsvsm_svsm_command(NSVSM_CMD_GUEST_STATUS, &command, sizeof(command), &arg->status);
	memcpy(arg->query.data, out, sizeof(arg->query.data));
	return error;
}

/* The SVSM gives a vmpl guest's VMPL as its ASID. */
int nsvsm_guest_asid(struct nsvsm_guest *guest, unsigned int *asid, struct nsvsm_status *status)
{
	union nsvsm_argument arg = { .query = {} };
	int error = nsvsm_guest_status(guest, &arg);

	*status = arg.status;
	memcpy(asid, arg.query.data + GUEST_STATUS_ASID, sizeof(*asid));
	return error;
}

int nsvsm_create(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	struct page *context;
	u64 command;
	int error;

	if (guest->context)
		return -EEXIST;
	if (guest->was_dedicated && !capable(CAP_SYS_ADMIN))
		return -EPERM;
	context = nsvsm_context_alloc();
	if (!context)
		return -ENOMEM;
	command = page_to_phys(context);
	error = nsvsm_svsm_command_with(NSVSM_CMD_GCTX_CREATE, &command, sizeof(command), guest->kind->number,
					&arg->status);
	if (!error)
		guest->context = context;
	else if (nsvsm_svsm_may_hold_page(&arg->status))
		pr_err("leaking the context page at %#llx\n", command);
	else
		nsvsm_context_free(context);
	return error;
}

static void add_to_window(struct nsvsm_guest *guest, struct nsvsm_claim *claim)
{
	unsigned int place;

	guest->claims[guest->claim_count++] = claim;
	/* Claims are made in any order. */
	for (place = guest->range_count++; place && guest->ranges[place - 1].guest > claim->start; place--)
		guest->ranges[place] = guest->ranges[place - 1];
	guest->ranges[place] = (struct nsvsm_keyed_range){ claim->start, claim->start, claim->size };
}

int nsvsm_claim_memory(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	struct nsvsm_claim *claim;

	if (guest->kind != &nsvsm_vmpl_kind || guest->claim_count == NSVSM_MAX_RANGES)
		return -ENOSPC;
	claim = nsvsm_pool_claim(arg->range.address, arg->range.size);
	if (IS_ERR(claim))
		return PTR_ERR(claim);
	add_to_window(guest, claim);
	return 0;
}

int nsvsm_claim_room(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	struct nsvsm_claim *found[NSVSM_MAX_RANGES];
	struct nsvsm_room *room = &arg->room;
	int count;

	if (guest->kind != &nsvsm_vmpl_kind || guest->claim_count == NSVSM_MAX_RANGES)
		return -ENOSPC;
	count = nsvsm_pool_claim_room(room, found, NSVSM_MAX_RANGES - guest->claim_count);
	memset(room->ranges, 0, sizeof(room->ranges));
	for (int i = 0; i < count; i++) {
		struct nsvsm_claim *claim = found[count - 1 - i];

		add_to_window(guest, claim);
		room->ranges[i].address = claim->start;
		room->ranges[i].size = claim->size;
	}
	return min(count, 0);
}

/* The claim of a range that an image may lie in. Other pages may hold what the pool's last user left. */
static struct nsvsm_claim *find_image(const struct nsvsm_guest *guest, u64 address, u64 size)
{
	struct nsvsm_claim *claim = nsvsm_find_claim(guest, address, size);

	return claim && address - claim->start + size <= claim->image_size ? claim : NULL;
}

int nsvsm_write_memory(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	const struct nsvsm_write *write = &arg->write;
	struct nsvsm_claim *claim = find_image(guest, write->address, write->size);

	if (!claim || write->size > INT_MAX)
		return -EINVAL;
	if (!claim->mapping)
		return -EPERM;
	if (copy_from_user(claim->mapping + (write->address - claim->start), u64_to_user_ptr(write->data),
			   write->size))
		return -EFAULT;
	return 0;
}

int nsvsm_give_memory(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	for (unsigned int i = 0; i < guest->claim_count; i++) {
		struct nsvsm_claim *claim = guest->claims[i];
		int error;

		if (claim->offered)
			continue;
		claim->offered = true;
		nsvsm_pool_unmap(claim);
		error = nsvsm_svsm_give(context_of(guest), claim->start, claim->size >> PAGE_SHIFT,
					&claim->given, &arg->status);
		if (error) {
			claim->lost = nsvsm_svsm_may_hold_page(&arg->status);
			return error;
		}
	}
	return 0;
}

int nsvsm_launch_start(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	struct {
		u64 context, policy, migration_agent;
		u32 flags, desired_tsc_khz;
		u8 gosvw[16];
	} command = { .context = context_of(guest), .policy = arg->start.policy };

	memcpy(command.gosvw, arg->start.gosvw, sizeof(command.gosvw));
	if (guest->kind->has_vmpl)
		return nsvsm_vmpl_start(guest, &command, sizeof(command), &arg->status);
	return nsvsm_svsm_command(NSVSM_CMD_LAUNCH_START, &command, sizeof(command), &arg->status) ?:
	       nsvsm_guest_asid(guest, &guest->asid, &arg->status);
}

int nsvsm_launch_update(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	const struct nsvsm_launch_update *update = &arg->update;
	struct {
		u64 context, flags, page, permissions;
	} command = { .context = context_of(guest), .flags = update->page_type << 1, .page = update->address };

	if (update->page_size > 1 || update->page_type > MAX_PAGE_TYPE || !PAGE_ALIGNED(update->address) ||
	    !find_image(guest, update->address, update->page_size ? PMD_SIZE : PAGE_SIZE))
		return -EINVAL;
	command.flags |= update->page_size;
	if (update->page_type == PAGE_TYPE_VMSA)
		cmpxchg(&guest->boot_vmsa, 0, update->address);
	return nsvsm_svsm_command(NSVSM_CMD_LAUNCH_UPDATE, &command, sizeof(command), &arg->status);
}

int nsvsm_launch_memory(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	const struct nsvsm_range *range = &arg->range;
	struct nsvsm_registers regs = {
		.rcx = context_of(guest), .rdx = range->address, .r8 = range->size >> PAGE_SHIFT
	};

	if (!PAGE_ALIGNED(range->address | range->size) || !find_image(guest, range->address, range->size))
		return -EINVAL;
	return nsvsm_svsm_call(NSVSM_CALL_LAUNCH_MEMORY, &regs, &arg->status);
}

int nsvsm_launch_finish(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	const struct nsvsm_launch_finish *finish = &arg->finish;
	void *id_block __free(call_page) = new_page();
	void *id_auth __free(call_page) = new_page();
	struct {
		u64 context, id_block, id_auth, flags;
		u8 host_data[32];
	} command = { .context = context_of(guest), .flags = finish->flags };

	if (finish->flags & ~(NSVSM_FINISH_ID_BLOCK | NSVSM_FINISH_AUTHOR_KEY | NSVSM_FINISH_VCEK_DISABLED))
		return -EINVAL;
	if (!id_block || !id_auth)
		return -ENOMEM;
	if (finish->flags & NSVSM_FINISH_ID_BLOCK) {
		if (copy_from_user(id_block, u64_to_user_ptr(finish->id_block), ID_BLOCK_SIZE) ||
		    copy_from_user(id_auth, u64_to_user_ptr(finish->id_auth), PAGE_SIZE))
			return -EFAULT;
		command.id_block = __pa(id_block);
		command.id_auth = __pa(id_auth);
	}
	memcpy(command.host_data, finish->host_data, sizeof(command.host_data));
	return nsvsm_svsm_command(NSVSM_CMD_LAUNCH_FINISH, &command, sizeof(command), &arg->status);
}

int nsvsm_guest_request(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	void *request __free(call_page) = new_page();
	void *response __free(call_page) = new_page();
	struct {
		u64 context, request, response;
	} command = { .context = context_of(guest) };
	int error;

	if (!request || !response)
		return -ENOMEM;
	if (copy_from_user(request, u64_to_user_ptr(arg->request.request), PAGE_SIZE))
		return -EFAULT;
	command.request = __pa(request);
	command.response = __pa(response);
	error = nsvsm_svsm_command(NSVSM_CMD_GUEST_REQUEST, &command, sizeof(command), &arg->status);
	if (error)
		return error;
	return copy_to_user(u64_to_user_ptr(arg->request.response), response, PAGE_SIZE) ? -EFAULT : 0;
}

int nsvsm_run(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	void __user *user_page = u64_to_user_ptr(arg->run.run_page);
	struct nsvsm_run_page *run_page __free(call_page) = new_page();
	int error;

	if (!guest->vmpl || guest->dedication || !owns_page(guest, arg->run.vmsa))
		return -EINVAL;
	if (!run_page)
		return -ENOMEM;
	if (copy_from_user(run_page, user_page, PAGE_SIZE))
		return -EFAULT;
	error = nsvsm_vmpl_enter(guest);
	if (!error) {
		error = nsvsm_vcpu_slice(guest, arg->run.vmsa, run_page, &arg->status);
		nsvsm_vmpl_leave(guest);
	}
	if (error == -EAGAIN) {
		/* A reply that is in the page stays there for the next run. */
		run_page->exit = NSVSM_RUN_PREEMPTED;
		arg->status.svsm = SVSM_ERR_BUSY;
	} else if (error) {
		return error;
	}
	return copy_to_user(user_page, run_page, PAGE_SIZE) ? -EFAULT : 0;
}

static int debug_copy(struct nsvsm_guest *guest, enum nsvsm_command id, u64 from, u64 to,
		      union nsvsm_argument *arg)
{
	const u64 command[] = { context_of(guest), from, to };

	if (!owns_page(guest, arg->debug.address))
		return -EINVAL;
	return nsvsm_svsm_command(id, command, sizeof(command), &arg->status);
}

int nsvsm_debug_read(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	void *page __free(call_page) = new_page();
	int error;

	if (!page)
		return -ENOMEM;
	error = debug_copy(guest, NSVSM_CMD_DBG_DECRYPT, arg->debug.address, __pa(page), arg);
	if (error)
		return error;
	return copy_to_user(u64_to_user_ptr(arg->debug.data), page, PAGE_SIZE) ? -EFAULT : 0;
}

int nsvsm_debug_write(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	void *page __free(call_page) = new_page();

	if (!page)
		return -ENOMEM;
	if (copy_from_user(page, u64_to_user_ptr(arg->debug.data), PAGE_SIZE))
		return -EFAULT;
	return debug_copy(guest, NSVSM_CMD_DBG_ENCRYPT, __pa(page), arg->debug.address, arg);
}

/* Takes pages back, and keeps the first refusal of a teardown in *first. */
static bool take_back(phys_addr_t start, u64 pages, struct nsvsm_status *first)
{
	struct nsvsm_status status;

	if (!nsvsm_svsm_take(start, pages, &status))
		return true;
	if (!first->svsm && !first->firmware)
		*first = status;
	return false;
}

/* Leaves the file as it was when opened, whatever the SVSM says. What does not come back is leaked. */
int nsvsm_destroy(struct nsvsm_guest *guest, union nsvsm_argument *arg)
{
	struct nsvsm_status *status = &arg->status;
	u64 context = guest->context ? context_of(guest) : 0;

	if (atomic_read(&guest->open_files))
		return -EBUSY;
	if (!nsvsm_dedication_end(guest)) {
		/* The guest keeps all that it has. */
		nsvsm_vmpl_abandon(guest);
		guest->context = NULL;
		guest->boot_vmsa = guest->claim_count = guest->range_count = 0;
		guest->has_board = false;
		return -ETIMEDOUT;
	}
	nsvsm_vcpus_end(guest);
	guest->kind->end(guest);
	for (unsigned int i = 0; i < guest->claim_count; i++)
		if (guest->claims[i]->write_back)
			iounmap(guest->claims[i]->write_back);
	if (context)
		nsvsm_svsm_command(NSVSM_CMD_DECOMMISSION, &context, sizeof(context), status);
	nsvsm_vmpl_end(guest);
	while (guest->claim_count) {
		struct nsvsm_claim *claim = guest->claims[--guest->claim_count];

		if (!take_back(claim->start, claim->given, status))
			claim->lost = true;
		nsvsm_pool_release(claim);
	}
	if (context) {
		if (take_back(context, 1, status))
			nsvsm_context_free(guest->context);
		else
			pr_err("leaking the context page at %#llx\n", context);
	}
	guest->kind = &nsvsm_vmpl_kind;
	guest->context = NULL;
	guest->boot_vmsa = guest->range_count = guest->asid = 0;
	return status->svsm || status->firmware ? -EIO : 0;
}
