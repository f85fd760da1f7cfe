// SPDX-License-Identifier: GPL-2.0 OR MIT
/* The SVSM's vTPM as a TPM 2.0 chip, for kernels without tpm_svsm. It needs nothing of the nested protocol. */

#include "vtpm.h"

#include <linux/device.h>
#include <linux/module.h>
#include <linux/tpm.h>
#include <linux/version.h>

/* The kernel exports these, but declares them in a header that it does not install. */
struct tpm_chip *tpmm_chip_alloc(struct device *parent, const struct tpm_class_ops *ops);
int tpm_chip_register(struct tpm_chip *chip);
void tpm_chip_unregister(struct tpm_chip *chip);

/* One page holds the request, and then the response. */
static union {
	struct {
		u32 platform_command;
		u8 locality;
		u32 size;
		u8 bytes[PAGE_SIZE - 9];
	} __packed request;
	struct {
		u32 size;
		u8 bytes[PAGE_SIZE - 4];
	} response;
} *page;
static_assert(sizeof(*page) == PAGE_SIZE);

/* The kernel looks for the firmware's event log only for a chip that has a parent. */
static struct device *parent;
static struct tpm_chip *vtpm;

/* The kernel holds the chip's lock from here until it has the response. */
#if LINUX_VERSION_CODE >= KERNEL_VERSION(6, 17, 0)
static int vtpm_send(struct tpm_chip *chip, u8 *command, size_t capacity, size_t size)
#else
static int vtpm_send(struct tpm_chip *chip, u8 *command, size_t size)
#endif
{
	struct nsvsm_registers regs = { .rcx = __pa(page) };
	u32 status;

	if (size > sizeof(page->request.bytes))
		return -E2BIG;
	page->request.platform_command = VTPM_SEND_COMMAND;
	page->request.locality = 0;
	page->request.size = size;
	memcpy(page->request.bytes, command, size);
	status = vtpm_call(VTPM_CALL_COMMAND, &regs);
	if (!status)
		return 0;
	memzero_explicit(page, sizeof(*page));
	dev_err_ratelimited(&chip->dev, "the SVSM refused a command with status %#x\n", status);
	return -EIO;
}

static int vtpm_receive(struct tpm_chip *chip, u8 *response, size_t capacity)
{
	size_t size = page->response.size;
	bool fits = size <= min(capacity, sizeof(page->response.bytes));

	if (fits)
		memcpy(response, page->response.bytes, size);
	/* Passwords and unsealed keys pass through here. */
	memzero_explicit(page, sizeof(*page));
	return fits ? size : -EIO;
}

static const struct tpm_class_ops vtpm_ops = {
	.flags = TPM_OPS_AUTO_STARTUP,
	.send = vtpm_send,
	.recv = vtpm_receive,
};

static int __init add_chip(void)
{
	vtpm = tpmm_chip_alloc(parent, &vtpm_ops);
	if (IS_ERR(vtpm))
		return PTR_ERR(vtpm);
	/* The response is there when the call returns, as with a chip that waits for its interrupt. */
	vtpm->flags |= TPM_CHIP_FLAG_TPM2 | TPM_CHIP_FLAG_IRQ;
	/* The vTPM's random numbers come from the CPU, which the kernel can ask without a call. */
	vtpm->flags |= TPM_CHIP_FLAG_HWRNG_DISABLED;
	/* A positive result is the TPM's own error. */
	return tpm_chip_register(vtpm) ? -EIO : 0;
}

static int __init vtpm_init(void)
{
	int error;

	/* Two drivers would make two chips of one TPM, whose resource managers would evict each other's objects. */
	if (IS_ENABLED(CONFIG_TCG_SVSM) || !vtpm_is_offered())
		return -ENODEV;
	page = (void *)get_zeroed_page(GFP_KERNEL);
	if (!page)
		return -ENOMEM;
	parent = root_device_register(KBUILD_MODNAME);
	error = PTR_ERR_OR_ZERO(parent) ?: add_chip();
	if (error) {
		if (!IS_ERR(parent))
			root_device_unregister(parent);
		free_page((unsigned long)page);
	}
	return error;
}
module_init(vtpm_init);

static void __exit vtpm_exit(void)
{
	tpm_chip_unregister(vtpm);
	root_device_unregister(parent);
	free_page((unsigned long)page);
}
module_exit(vtpm_exit);

MODULE_DESCRIPTION("The vTPM of an SVSM");
MODULE_LICENSE("Dual MIT/GPL");
/* Every SEV-SNP guest has that device, so udev loads this module in each. */
MODULE_ALIAS("platform:sev-guest");
