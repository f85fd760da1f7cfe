// SPDX-License-Identifier: GPL-2.0 OR MIT
/* Virtio with the registers of its MMIO transport, on the bus through the arena. One doorbell serves all devices. */

#include "guest.h"

#include "../doorbell.h"

#include <linux/virtio.h>
#include <linux/virtio_config.h>
#include <linux/virtio_ids.h>
#include <linux/virtio_ring.h>
#include <uapi/linux/virtio_mmio.h>

/* main.c demands all but the last. */
#define RING_FEATURES                                                                                      \
	(BIT_ULL(VIRTIO_F_VERSION_1) | BIT_ULL(VIRTIO_F_ACCESS_PLATFORM) | BIT_ULL(VIRTIO_F_RING_PACKED) | \
	 BIT_ULL(VIRTIO_RING_F_EVENT_IDX))
#define DEVICE_FEATURES GENMASK_ULL(23, 0)
#define LARGEST_QUEUE 1024U

struct slot {
	struct virtio_device device;
	u32 base;
	/* As last written, since a read is a round trip. */
	u8 status;
	/* Over the queues that take interrupts. */
	spinlock_t lock;
	struct list_head queues;
};

struct live_queue {
	struct list_head link;
	struct virtqueue *queue;
};

static struct slot slots[VIRTIO_SLOTS];
static int irq;

static struct slot *slot_of(struct virtio_device *device)
{
	return container_of(device, struct slot, device);
}

static u32 load(struct virtio_device *device, u32 offset)
{
	return bus_read(READ_MMIO, slot_of(device)->base + offset);
}

static void store(struct virtio_device *device, u32 offset, u32 value)
{
	bus_write(WRITE_MMIO, slot_of(device)->base + offset, value);
}

static void get_config(struct virtio_device *device, unsigned int offset, void *bytes, unsigned int size)
{
	for (unsigned int done = 0; done < size; done += sizeof(u32)) {
		u32 word = load(device, VIRTIO_MMIO_CONFIG + offset + done);

		memcpy(bytes + done, &word, min_t(size_t, size - done, sizeof(word)));
	}
}

/* None of the VMM's devices has a field to write. */
static void set_config(struct virtio_device *device, unsigned int offset, const void *bytes, unsigned int size)
{
}

static u8 get_status(struct virtio_device *device)
{
	return slot_of(device)->status;
}

static void set_status(struct virtio_device *device, u8 status)
{
	slot_of(device)->status = status;
	store(device, VIRTIO_MMIO_STATUS, status);
}

/* The read waits until the device has let go of its buffers. */
static void reset(struct virtio_device *device)
{
	if (!get_status(device))
		return;
	set_status(device, 0);
	load(device, VIRTIO_MMIO_STATUS);
	synchronize_irq(irq);
}

static u64 get_features(struct virtio_device *device)
{
	u64 features = 0;

	for (unsigned int half = 0; half < 2; half++) {
		store(device, VIRTIO_MMIO_DEVICE_FEATURES_SEL, half);
		features |= (u64)load(device, VIRTIO_MMIO_DEVICE_FEATURES) << 32 * half;
	}
	return features & (RING_FEATURES | DEVICE_FEATURES);
}

static int finalize_features(struct virtio_device *device)
{
	vring_transport_features(device);
	for (unsigned int half = 0; half < 2; half++) {
		store(device, VIRTIO_MMIO_DRIVER_FEATURES_SEL, half);
		store(device, VIRTIO_MMIO_DRIVER_FEATURES, device->features >> 32 * half);
	}
	return 0;
}

static bool notify(struct virtqueue *queue)
{
	store(queue->vdev, VIRTIO_MMIO_QUEUE_NOTIFY, queue->index);
	return true;
}

static void delete_queues(struct virtio_device *device)
{
	struct live_queue *live, *next;
	LIST_HEAD(gone);

	scoped_guard(spinlock_irqsave, &slot_of(device)->lock)
		list_splice_init(&slot_of(device)->queues, &gone);
	list_for_each_entry_safe(live, next, &gone, link) {
		vring_del_virtqueue(live->queue);
		kfree(live);
	}
}

/* Every address is an offset in the arena, so its high half stays zero. */
static struct virtqueue *make_queue(struct virtio_device *device, unsigned int index, struct virtqueue_info *info)
{
	struct live_queue *live = kzalloc(sizeof(*live), GFP_KERNEL);
	unsigned int size;

	store(device, VIRTIO_MMIO_QUEUE_SEL, index);
	size = min(load(device, VIRTIO_MMIO_QUEUE_NUM_MAX), LARGEST_QUEUE);
	if (live && size)
		live->queue = vring_create_virtqueue(index, size, PAGE_SIZE, device, true, false, info->ctx, notify,
						     info->callback, info->name);
	if (!live || !live->queue) {
		kfree(live);
		return NULL;
	}
	live->queue->num_max = size;
	store(device, VIRTIO_MMIO_QUEUE_NUM, size);
	store(device, VIRTIO_MMIO_QUEUE_DESC_LOW, virtqueue_get_desc_addr(live->queue));
	store(device, VIRTIO_MMIO_QUEUE_AVAIL_LOW, virtqueue_get_avail_addr(live->queue));
	store(device, VIRTIO_MMIO_QUEUE_USED_LOW, virtqueue_get_used_addr(live->queue));
	store(device, VIRTIO_MMIO_QUEUE_READY, 1);
	guard(spinlock_irqsave)(&slot_of(device)->lock);
	list_add_tail(&live->link, &slot_of(device)->queues);
	return live->queue;
}

static int find_queues(struct virtio_device *device, unsigned int count, struct virtqueue *queues[],
		       struct virtqueue_info infos[], struct irq_affinity *affinity)
{
	for (unsigned int i = 0, index = 0; i < count; i++) {
		queues[i] = infos[i].name ? make_queue(device, index++, &infos[i]) : NULL;
		if (infos[i].name && !queues[i]) {
			delete_queues(device);
			return -ENOENT;
		}
	}
	return 0;
}

static void await_callbacks(struct virtio_device *device)
{
	synchronize_irq(irq);
}

static const struct virtio_config_ops operations = {
	.get = get_config,
	.set = set_config,
	.get_status = get_status,
	.set_status = set_status,
	.reset = reset,
	.get_features = get_features,
	.finalize_features = finalize_features,
	.find_vqs = find_queues,
	.del_vqs = delete_queues,
	.synchronize_cbs = await_callbacks,
};

/* The console's driver discards the input that an interrupt brings during its probe. It looks again when it is opened. */
static bool would_lose_input(const struct virtio_device *device)
{
	return device->id.device == VIRTIO_ID_CONSOLE && !device->config_core_enabled;
}

static irqreturn_t rung(int irq, void *unused)
{
	unsigned long pending = xchg(&control()->interrupts, 0);
	struct live_queue *live;
	unsigned int index;

	for_each_set_bit(index, &pending, VIRTIO_SLOTS) {
		guard(spinlock)(&slots[index].lock);
		list_for_each_entry(live, &slots[index].queues, link)
			if (!would_lose_input(live->queue->vdev))
				vring_interrupt(irq, live->queue);
	}
	return IRQ_HANDLED;
}

/* The slots are static. */
static void release(struct device *device)
{
}

int transport_init(struct device *parent)
{
	for (unsigned int i = 0; i < VIRTIO_SLOTS; i++) {
		slots[i].base = VIRTIO_BASE + i * SZ_4K;
		spin_lock_init(&slots[i].lock);
		INIT_LIST_HEAD(&slots[i].queues);
	}
	irq = nsvsm_doorbell_request(rung, NULL);
	if (irq < 0)
		return irq;
	WRITE_ONCE(control()->vector, nsvsm_doorbell_vector(irq));

	for (unsigned int i = 0; i < VIRTIO_SLOTS; i++) {
		struct virtio_device *device = &slots[i].device;
		int error;

		device->id.device = load(device, VIRTIO_MMIO_DEVICE_ID);
		if (!device->id.device)
			break;
		device->config = &operations;
		device->dev.parent = parent;
		device->dev.release = release;
		error = register_virtio_device(device);
		if (error)
			return error;
	}
	return 0;
}
