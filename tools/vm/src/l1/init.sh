#!/bin/busybox sh
# shellcheck shell=dash
# PID 1 of the stock L1. It runs /job/command if there is one, else the root= system, else a shell.

# passt's sandbox needs a root that is mounted on something.
if [ -e /bin/passt ] && /bin/busybox mkdir /new-root 2>&-; then
    /bin/busybox mount -o bind / /new-root && cd /new-root && /bin/busybox mount -o move . / &&
        exec /bin/busybox chroot . /init
fi

/bin/busybox mkdir -p /dev /proc /run /sys /tmp /work
/bin/busybox --install -s /bin
export PATH=/bin HOME=/work LD_LIBRARY_PATH=/lib
mount -t devtmpfs dev /dev
mount -t sysfs sys /sys

load_modules() {
    # sev-guest does not load without SEV-SNP, which is no error here.
    while read -r chain; do
        for module in $chain; do insmod "/lib/modules/$module.ko"; done &
    done </etc/modules
    wait
    mount -t configfs config /sys/kernel/config

    # Under Secure Boot the kernel refuses our unsigned modules, so none can tell, and there are only the variables.
    if [ -c /dev/sev-guest ] && { ! read -r has_vtpm </sys/class/misc/nested-svsm/has_vtpm || [ "$has_vtpm" = 1 ]; }; then
        insmod /lib/modules/nested_svsm_tpm.ko
        mount -t securityfs security /sys/kernel/security
        insmod /lib/modules/efivarfs.ko && mount -t efivarfs efivars /sys/firmware/efi/efivars
    fi
} 2>/dev/kmsg

# A second CPU goes on meanwhile.
load_modules &
loader=$!
mount -t proc proc /proc
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr

# Prints the device of a virtio port, once the host has announced it.
port() {
    local name
    until name=$(grep -slx "$1" /sys/class/virtio-ports/*/name) && name=${name%/name} &&
        [ -c "/dev/${name##*/}" ]; do
        usleep 10000
    done
    echo "/dev/${name##*/}"
}

# Kills every process but this one and those named. All are stopped first, so that none can fork meanwhile.
kill_all_but() {
    local process
    kill -STOP -1
    for process in /proc/[0-9]*; do
        case " 1 $* " in
        *" ${process#/proc/} "*) ;;
        *) kill -KILL "${process#/proc/}" ;;
        esac
    done
    kill -CONT "$@"
} 2>/dev/null

run_job() {
    local log out err result input copiers command status device
    log=$(port log) out=$(port stdout) err=$(port stderr) result=$(port status)
    dmesg | tee /run/logged >"$log"

    # A port can be open only once, but the command may open /dev/stdout again.
    mkfifo /run/stdout /run/stderr
    cat /run/stdout >"$out" &
    copiers=$!
    cat /run/stderr >"$err" &
    copiers="$copiers $!"
    if [ -n "${job_input:-}" ]; then input=$(port stdin); else input=/dev/null; fi
    if [ -n "${job_channel:-}" ]; then ln -s "$(port channel)" /dev/channel; fi
    command=$(cat /job/command)
    wait $loader
    setsid sh -c "$command" <"$input" >/run/stdout 2>/run/stderr &
    wait $!
    status=$?
    # What the command left running would keep its output open.
    # shellcheck disable=SC2086
    kill_all_but $copiers
    wait
    # TPM2_Shutdown, which the kernel sends only when it powers off. Without it the TPM counts a failed authorization.
    [ ! -c /dev/tpmrm0 ] || printf '\200\001\000\000\000\014\000\000\001\105\000\000' >/dev/tpmrm0

    dmesg | grep -Fxvf /run/logged >"$log" &
    sync
    mkdir /run/debug && mount -t debugfs debug /run/debug
    wait
    for device in "$log" "$out" "$err"; do
        status="$status $(sed -n 's/^bytes_sent: //p' "/run/debug/virtio-ports/${device##*/}")"
    done
    echo "$status" >"$result"
    # The host ends the VM when it has all of that.
    while :; do sleep 1000; done
}

if [ -e /job/command ]; then
    cd /work && run_job
elif wait $loader; [ -n "${device:=$(tr ' ' '\n' </proc/cmdline | sed -n 's/^root=//p' | tail -n 1)}" ]; then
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
