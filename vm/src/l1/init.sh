#!/bin/busybox sh
# shellcheck shell=dash
# PID 1 of the stock L1. It runs /job/command if there is one, else the root= system, else a shell.

/bin/busybox mkdir -p /dev /proc /run /sys /tmp /work
/bin/busybox --install -s /bin
export PATH=/bin HOME=/work LD_LIBRARY_PATH=/lib
mount -t devtmpfs dev /dev
mount -t proc proc /proc
mount -t sysfs sys /sys
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr

# sev-guest does not load without SEV-SNP, which is no error here.
while read -r module; do
    insmod "/lib/modules/$module.ko" 2>/dev/kmsg
done </etc/modules
mount -t configfs config /sys/kernel/config

# Prints the device of a virtio port, once the host has announced it.
port() {
    local name
    until name=$(grep -slx "$1" /sys/class/virtio-ports/*/name) && name=${name%/name} &&
        [ -c "/dev/${name##*/}" ]; do
        usleep 10000
    done
    echo "/dev/${name##*/}"
}

run_job() {
    local log input job status
    log=$(port log)
    dmesg | tee /run/logged >"$log"

    # A port can be open only once, but the command may open /dev/stdout again.
    mkfifo /run/stdout /run/stderr
    cat /run/stdout >"$(port stdout)" &
    cat /run/stderr >"$(port stderr)" &
    if [ -n "${job_input:-}" ]; then input=$(port stdin); else input=/dev/null; fi
    setsid sh -c "$(cat /job/command)" <"$input" >/run/stdout 2>/run/stderr &
    job=$!
    wait $job
    status=$?
    # What the command left running would keep its output open.
    kill -KILL -$job 2>/dev/null
    wait

    dmesg | grep -Fxvf /run/logged >"$log"
    sync
    echo $status >"$(port status)"
}

if [ -e /job/command ]; then
    cd /work && run_job
elif [ -n "${device:=$(tr ' ' '\n' </proc/cmdline | sed -n 's/^root=//p' | tail -n 1)}" ]; then
    mkdir /root-disk
    mount "$device" /root-disk || exit
    mount --move /dev /root-disk/dev
    unset HOME LD_LIBRARY_PATH
    exec switch_root /root-disk /sbin/init
else
    echo "This is L1. 'exit' or Ctrl-C ends the VM."
    cd /work && setsid cttyhack sh
    sync
fi
poweroff -f
