#!/bin/busybox sh
# shellcheck shell=dash
# PID 1 of the stock Linux guest. It runs /job if there is one, else the root= system, else a shell.

/bin/busybox mkdir -p /dev /proc /root-disk /sys /tmp
/bin/busybox --install -s /bin
export PATH=/bin
mount -t devtmpfs dev /dev
mount -t proc proc /proc
mount -t sysfs sys /sys
for module in /lib/modules/*.ko; do
    insmod "$module"
done
mount -t configfs config /sys/kernel/config

argument() {
    tr ' ' '\n' </proc/cmdline | sed -n "s/^$1=//p" | tail -n 1
}

device=$(argument root)
program=$(argument init)
if [ -e /job ]; then
    LD_LIBRARY_PATH=/lib sh /job >/dev/hvc0 2>&1
elif [ -n "$device" ]; then
    mount "$device" /root-disk || exit
    for folder in /dev /proc /sys; do
        mount --move $folder /root-disk$folder
    done
    exec switch_root /root-disk "${program:-/sbin/init}"
else
    echo "This is a nested guest. 'exit' powers it off."
    LD_LIBRARY_PATH=/lib setsid cttyhack sh
fi
sync
poweroff -f
