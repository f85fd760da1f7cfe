/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/* An interrupt vector of CPU 0 that belongs to no device, for the other side of a dedicated guest to send as an IPI. */
#ifndef NESTED_SVSM_DOORBELL_H
#define NESTED_SVSM_DOORBELL_H

#include <linux/interrupt.h>
#include <linux/irq.h>
#include <linux/irqdomain.h>
#include <linux/slab.h>

#include <asm/hw_irq.h>
#include <asm/irqdomain.h>

/* Returns Linux's number for the interrupt. It never moves, since Linux cannot take CPU 0 offline. */
static inline int nsvsm_doorbell_request(irq_handler_t handler, void *data)
{
	struct irq_affinity_desc *affinity = kzalloc(sizeof(*affinity), GFP_KERNEL);
	struct irq_alloc_info info = { .mask = cpumask_of(0) };
	int irq, error;

	if (!affinity)
		return -ENOMEM;
	cpumask_set_cpu(0, &affinity->mask);
	irq = __irq_domain_alloc_irqs(x86_vector_domain, -1, 1, NUMA_NO_NODE, &info, false, affinity);
	kfree(affinity);
	if (irq < 0)
		return irq;
	irq_set_handler(irq, handle_edge_irq);
	error = request_irq(irq, handler, IRQF_NOBALANCING, KBUILD_MODNAME, data);
	if (error)
		irq_dispose_mapping(irq);
	return error ?: irq;
}

static inline u8 nsvsm_doorbell_vector(int irq)
{
	return irqd_cfg(irq_get_irq_data(irq))->vector;
}

static inline void nsvsm_doorbell_free(int irq, void *data)
{
	free_irq(irq, data);
	irq_dispose_mapping(irq);
}

#endif
