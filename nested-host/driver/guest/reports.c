// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * The interfaces of Linux's sev-guest driver: /dev/sev-guest and configfs-tsm. That driver would send its requests to the
 * real AMD-SP, which does not know this guest. These go straight to the SVSM.
 */

#include "guest.h"

#include "../call.h"

#include <linux/fs.h>
#include <linux/miscdevice.h>
#include <linux/mm.h>
#include <linux/slab.h>
#include <linux/tsm.h>
#include <linux/uaccess.h>
#include <uapi/linux/sev-guest.h>

#define CALL_GUEST_MESSAGE 35
#define STATUS_INVALID_PARAM 0x16
#define STATUS_INVALID_KEY 0x27

DEFINE_FREE(message, void *, if (_T) { memzero_explicit(_T, PAGE_SIZE); free_page((unsigned long)_T); })

struct report_response {
	u32 status, size;
	u8 reserved[24];
	u8 report[];
};

static phys_addr_t vmpck;

/* The response takes the request's place. */
static int ask_svsm(enum msg_type type, void *page)
{
	u32 status;

	do {
		struct nsvsm_registers regs = { type, __pa(page), vmpck };

		status = nsvsm_call_once(NESTED_PROTOCOL << 32 | CALL_GUEST_MESSAGE, &regs);
		cond_resched();
	} while (status == SVSM_ERR_BUSY);
	return status ? -EIO : 0;
}

/* L1's table, which a verifier checks like any host's. */
static size_t certificates_size(void)
{
	return min_t(size_t, READ_ONCE(control()->certificates_size), sizeof(control()->certificates));
}

/* As the host does, it answers a buffer that is too small with the size that it needs. */
static int copy_certificates(struct snp_guest_request_ioctl *call)
{
	struct snp_ext_report_req __user *user = u64_to_user_ptr(call->req_data);
	size_t size = certificates_size();
	struct snp_ext_report_req request;
	void __user *target;

	if (copy_from_user(&request, user, sizeof(request)))
		return -EFAULT;
	if (!request.certs_address)
		request.certs_len = 0;
	if (request.certs_len > sizeof(control()->certificates) || !PAGE_ALIGNED(request.certs_len))
		return -EINVAL;
	if (request.certs_len < size) {
		call->exitinfo2 = SNP_GUEST_VMM_ERR(SNP_GUEST_VMM_ERR_INVALID_LEN);
		return put_user(PAGE_ALIGN(size), &user->certs_len) ?: -EIO;
	}
	void *table __free(kfree) = kzalloc(request.certs_len, GFP_KERNEL_ACCOUNT);

	if (!table)
		return -ENOMEM;
	memcpy(table, control()->certificates, size);
	target = u64_to_user_ptr(request.certs_address);
	return copy_to_user(target, table, request.certs_len) ? -EFAULT : 0;
}

static int exchange(struct snp_guest_request_ioctl *call, enum msg_type type, size_t request, size_t response)
{
	void *page __free(message) = (void *)get_zeroed_page(GFP_KERNEL_ACCOUNT);
	int error;

	if (!page)
		return -ENOMEM;
	if (copy_from_user(page, u64_to_user_ptr(call->req_data), request))
		return -EFAULT;
	error = ask_svsm(type, page);
	if (error)
		return error;
	call->exitinfo2 = 0;
	return copy_to_user(u64_to_user_ptr(call->resp_data), page, response) ? -EFAULT : 0;
}

static int serve(struct snp_guest_request_ioctl *call, unsigned int number)
{
	if (call->msg_version != 1 || !call->req_data || !call->resp_data)
		return -EINVAL;
	switch (number) {
	case SNP_GET_DERIVED_KEY:
		return exchange(call, SNP_MSG_KEY_REQ, sizeof(struct snp_derived_key_req),
				sizeof(struct snp_derived_key_resp));
	case SNP_GET_REPORT:
	case SNP_GET_EXT_REPORT:
		return (number == SNP_GET_EXT_REPORT ? copy_certificates(call) : 0) ?:
		       exchange(call, SNP_MSG_REPORT_REQ, sizeof(struct snp_report_req), sizeof(struct snp_report_resp));
	default:
		return -ENOTTY;
	}
}

static long device_ioctl(struct file *file, unsigned int number, unsigned long pointer)
{
	struct snp_guest_request_ioctl call;
	int error;

	if (copy_from_user(&call, (void __user *)pointer, sizeof(call)))
		return -EFAULT;
	/* Until the firmware has been asked. */
	call.exitinfo2 = 0xff;
	error = serve(&call, number);
	return call.exitinfo2 != 0xff && copy_to_user((void __user *)pointer, &call, sizeof(call)) ? -EFAULT : error;
}

static const struct file_operations device_operations = { .owner = THIS_MODULE, .unlocked_ioctl = device_ioctl };
static struct miscdevice device = { .minor = MISC_DYNAMIC_MINOR, .name = "sev-guest", .fops = &device_operations };

static int new_report(struct tsm_report *report, void *unused)
{
	void *page __free(message) = (void *)get_zeroed_page(GFP_KERNEL);
	struct report_response *response = page;
	struct snp_report_req *request = page;
	size_t size = certificates_size();
	int error;

	if (report->desc.inblob_len != sizeof(request->user_data))
		return -EINVAL;
	if (!page)
		return -ENOMEM;
	memcpy(request->user_data, report->desc.inblob, sizeof(request->user_data));
	request->vmpl = report->desc.privlevel;
	error = ask_svsm(SNP_MSG_REPORT_REQ, page);
	if (error)
		return error;
	if (response->status == STATUS_INVALID_PARAM || response->status == STATUS_INVALID_KEY)
		return -EINVAL;
	if (response->status || response->size > PAGE_SIZE - sizeof(*response))
		return -ENXIO;
	report->outblob = kvmemdup(response->report, response->size, GFP_KERNEL);
	report->outblob_len = report->outblob ? response->size : 0;
	report->auxblob = size ? kvmemdup(control()->certificates, size, GFP_KERNEL) : NULL;
	report->auxblob_len = report->auxblob ? size : 0;
	return report->outblob && report->auxblob_len == size ? 0 : -ENOMEM;
}

/* The SVSM's attestation protocol is L1's alone. */
static bool has_attribute(int index)
{
	return index <= TSM_REPORT_PRIVLEVEL_FLOOR;
}

static bool has_blob(int index)
{
	return index != TSM_REPORT_MANIFESTBLOB;
}

static struct tsm_ops provider = {
	.name = "sev_guest",
	.report_new = new_report,
	.report_attr_visible = has_attribute,
	.report_bin_attr_visible = has_blob,
};

int reports_init(phys_addr_t secrets)
{
	vmpck = secrets + offsetof(struct snp_secrets_page, vmpck0) + snp_vmpl * VMPCK_KEY_LEN;
	provider.privlevel_floor = snp_vmpl;
	return tsm_register(&provider, NULL) ?: misc_register(&device);
}
