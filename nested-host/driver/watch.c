// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * Time slices on a host with planes. While a guest runs on one of our CPUs, none of that CPU's timers can fire. So
 * another CPU, the warden, ejects a guest whose time is up, and one CPU always stays out of the guests.
 */

#include "internal.h"

#include "host.h"

#include <linux/cpu.h>
#include <linux/delay.h>
#include <linux/export.h>
#include <linux/hrtimer.h>
#include <linux/version.h>

#define SLICE (10 * NSEC_PER_MSEC)
/* How long a run waits for a second CPU, before it tells its caller. */
#define WAIT_MS 100

struct post {
	struct hrtimer timer;
	call_single_data_t summons;
	/* It only ever does Run VMPL 0. */
	struct nsvsm_stub *stub;
	/* A bit for each plane that has had it. */
	unsigned long planes;
};

static DEFINE_PER_CPU(struct post, posts);
static DEFINE_MUTEX(stubs_lock);

/* Callers queue here, so that one which has just had a slice goes to the back. */
static DEFINE_MUTEX(turnstile);
static DECLARE_WAIT_QUEUE_HEAD(slice_ended);

/* Over the rest. A slice cannot end while it is held, so no eject comes late. */
static DEFINE_RAW_SPINLOCK(watch_lock);
static LIST_HEAD(slices);
static unsigned int slice_count;
static int warden = -1;
/* Since the warden last looked. It stays on duty between slices, since to summon one costs an interrupt. */
static bool has_begun;

/* A host with the #HV timer ends each slice by itself. An SVSM that has EJECT refuses these arguments. */
int nsvsm_planes_probe(void)
{
	struct nsvsm_registers regs = {};

	if (nsvsm_host_offers(NSVSM_HV_TIMER))
		return -EOPNOTSUPP;
	return nsvsm_svsm_try(NSVSM_CALL_EJECT, &regs) == SVSM_ERR_UNSUPPORTED_CALL ? -EPROTONOSUPPORT : 0;
}

/*
 * The CPU's own stub, which hands whichever plane it is put on to the SVSM. The first request for a plane has QEMU create
 * it, and two such requests at once abort QEMU. So that one is made here, while nothing else can be using the plane.
 */
struct nsvsm_stub *nsvsm_ejector(unsigned int cpu, unsigned int vmpl)
{
	struct post *post = per_cpu_ptr(&posts, cpu);

	if (test_bit_acquire(vmpl, &post->planes))
		return post->stub;
	guard(mutex)(&stubs_lock);
	if (IS_ERR_OR_NULL(post->stub))
		post->stub = nsvsm_stub_create(false);
	if (IS_ERR(post->stub) || test_bit(vmpl, &post->planes))
		return post->stub;
	if (nsvsm_eject(cpu, vmpl, post->stub))
		return ERR_PTR(-EPROTO);
	smp_mb__before_atomic();
	set_bit(vmpl, &post->planes);
	return post->stub;
}

static enum hrtimer_restart look(struct hrtimer *timer)
{
	ktime_t now = ktime_get(), next = now + SLICE;
	struct nsvsm_slice *slice;

	guard(raw_spinlock)(&watch_lock);
	if (warden != smp_processor_id())
		return HRTIMER_NORESTART;
	if (!slice_count && !has_begun) {
		warden = -1;
		return HRTIMER_NORESTART;
	}
	has_begun = false;
	list_for_each_entry(slice, &slices, link) {
		/* Again after each further slice, since an eject that comes before the guest has been entered is lost. */
		if (slice->end <= now) {
			nsvsm_eject(slice->cpu, slice->vmpl, per_cpu(posts, slice->cpu).stub);
			slice->end = ktime_get() + SLICE;
		}
		next = min(next, slice->end);
	}
	/* An eject may take longer than a slice, and this CPU has other work too. */
	hrtimer_set_expires(timer, max(next, ktime_get() + SLICE / 10));
	return HRTIMER_RESTART;
}

static void take_up_duty(void *unused)
{
	hrtimer_start(&this_cpu_ptr(&posts)->timer, SLICE, HRTIMER_MODE_REL_PINNED_HARD);
}

static bool has_slice(unsigned int cpu)
{
	struct nsvsm_slice *slice;

	list_for_each_entry(slice, &slices, link)
		if (slice->cpu == cpu)
			return true;
	return false;
}

/* There are fewer slices than CPUs, so one has none. */
static void enlist(struct nsvsm_slice *slice)
{
	unsigned int cpu;

	guard(raw_spinlock_irq)(&watch_lock);
	slice->end = ktime_get() + SLICE;
	list_add(&slice->link, &slices);
	slice_count++;
	has_begun = true;
	if (warden >= 0 && warden != slice->cpu)
		return;
	for_each_online_cpu(cpu) {
		if (!has_slice(cpu)) {
			warden = cpu;
			/* This fails only if the last summons is still on its way. */
			smp_call_function_single_async(cpu, &per_cpu(posts, cpu).summons);
			return;
		}
	}
}

static int await_free_cpu(void)
{
	if (num_online_cpus() < 2)
		return -EAGAIN;
	return wait_event_killable(slice_ended, READ_ONCE(slice_count) + 1 < num_online_cpus()) ? -EINTR : 0;
}

/*
 * Until nsvsm_watch_end(), the caller stays on its CPU, and a guest at `vmpl` there is ejected every 10 ms. Returns
 * -EAGAIN, after a pause, while no other CPU is online.
 */
int nsvsm_watch_begin(struct nsvsm_slice *slice, unsigned int vmpl)
{
	int error = mutex_lock_killable(&turnstile);

	if (error)
		return error;
	cpus_read_lock();
	error = await_free_cpu();
	if (!error) {
		migrate_disable();
		*slice = (struct nsvsm_slice){ .cpu = smp_processor_id(), .vmpl = vmpl };
		error = PTR_ERR_OR_ZERO(nsvsm_ejector(slice->cpu, vmpl));
		if (error)
			migrate_enable();
		else
			enlist(slice);
	}
	if (error)
		cpus_read_unlock();
	mutex_unlock(&turnstile);
	if (error == -EAGAIN)
		msleep_interruptible(WAIT_MS);
	return error;
}
EXPORT_SYMBOL_GPL(nsvsm_watch_begin);

void nsvsm_watch_end(struct nsvsm_slice *slice)
{
	scoped_guard(raw_spinlock_irq, &watch_lock) {
		list_del(&slice->link);
		slice_count--;
	}
	wake_up(&slice_ended);
	migrate_enable();
	cpus_read_unlock();
}
EXPORT_SYMBOL_GPL(nsvsm_watch_end);

/* No slice is in progress while a CPU goes offline. */
void nsvsm_watch_leave(unsigned int cpu)
{
	scoped_guard(raw_spinlock_irq, &watch_lock)
		if (warden == cpu)
			warden = -1;
	hrtimer_cancel(&per_cpu(posts, cpu).timer);
}

void nsvsm_watch_init(void)
{
	unsigned int cpu;

	for_each_possible_cpu(cpu) {
		struct post *post = per_cpu_ptr(&posts, cpu);

		INIT_CSD(&post->summons, take_up_duty, NULL);
#if LINUX_VERSION_CODE < KERNEL_VERSION(6, 13, 0)
		hrtimer_init(&post->timer, CLOCK_MONOTONIC, HRTIMER_MODE_REL_PINNED_HARD);
		post->timer.function = look;
#else
		hrtimer_setup(&post->timer, look, CLOCK_MONOTONIC, HRTIMER_MODE_REL_PINNED_HARD);
#endif
	}
}

void nsvsm_watch_exit(void)
{
	unsigned int cpu;

	/* Lets every summons arrive. */
	kick_all_cpus_sync();
	for_each_possible_cpu(cpu) {
		nsvsm_watch_leave(cpu);
		nsvsm_stub_destroy(per_cpu(posts, cpu).stub);
	}
}
