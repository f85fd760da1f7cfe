#!/bin/busybox sh
# shellcheck shell=dash
# PID 1 of the stock Linux guest. It runs its job if it has one, else the root= system, else a shell.
#
# By injecting an exception, L1 can kill any command here and fail any system call. So a failure must never
# lead to more than a success would: not even a test for a file may choose the shell.

/bin/busybox mkdir -p /dev /proc /root-disk /sys /tmp /work
/bin/busybox --install -s /bin
export PATH=/bin:/work HOME=/work LD_LIBRARY_PATH=/lib
mount -t devtmpfs dev /dev
# Without a console init has no standard input, and some commands fail for that alone.
exec </dev/null
mount -t proc proc /proc
mount -t sysfs sys /sys
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr

# The builder sets `debug`, `job`, `answers` and `stock_kernel`.
# shellcheck source=/dev/null
. /etc/guest

load_modules() {
    for module in "$1"/*.ko; do
        [ ! -e "$module" ] || insmod "$module"
    done
}

# L1 chooses the policy, and the digest does not cover it. DEBUG is bit 3 of the report's byte 10.
may_debug() {
    local request=/sys/kernel/config/tsm/report/policy byte
    mkdir $request &&
        cat $request/privlevel_floor >$request/privlevel &&
        head -c 64 /dev/zero >$request/inblob &&
        byte=$(od -An -tu1 -j10 -N1 $request/outblob) &&
        rmdir $request &&
        [ $((byte & 8)) = 8 ]
}

run_job() {
    if [ "${answers?}" = false ] || nsvsm guest init answer; then
        cd /work && LD_LIBRARY_PATH=/work:/lib sh /job/command
    else
        echo "The guest could not attest L1's nonce, so its job does not run."
        return 1
    fi
}

argument() {
    tr ' ' '\n' </proc/cmdline | sed -n "s/^$1=//p" | tail -n 1
}

run_for_l1() {
    local device program
    exec </dev/ttyS0 >/dev/ttyS0 2>&1
    device=$(argument root)
    program=$(argument init)
    if [ -z "$device" ]; then
        echo "This is a nested guest, which L1 can debug. 'exit' powers it off."
        (cd /work && setsid -c sh) || true
    elif mount "$device" /root-disk; then
        for folder in /dev /proc /sys; do
            mount --move $folder /root-disk$folder
        done
        unset HOME LD_LIBRARY_PATH
        exec switch_root /root-disk "${program:-/sbin/init}"
    else
        return 1
    fi
}

load_modules /lib/modules
# It guards every virtio device, so without it there must be none. If init ends, the kernel panics.
insmod /lib/modules/own/nested_guest.ko || [ "${stock_kernel?}" = false ] || exit
# On dedicated vCPUs it stands in for sev-guest and virtio_mmio, and there is no serial port.
if [ -c /dev/nested-ports ]; then
    ln -s hvc0 /dev/ttyS0
else
    load_modules /lib/modules/reports
fi
mount -t configfs config /sys/kernel/config
if [ "${debug?}" = false ] || may_debug; then
    # L1's devices appear only now, and with them a keyed debug image's console.
    load_modules /lib/modules/transport
    if [ "${job?}" = false ]; then run_for_l1; else run_job >/dev/hvc0 2>&1; fi
else
    echo "This is a debug image, and no report says that its policy allows debugging. It stops." >/dev/ttyS0
    false
fi
status=$?
sync
# If L1 is not told the status, init ends and the kernel panics, which cannot pass for success.
nsvsm guest init status $status && poweroff -f
