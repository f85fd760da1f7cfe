#!/bin/bash
# Runs Debian 13's virsh, unpacked in $DEBIAN, with the QEMU driver embedded. Start it as root of new namespaces for
# users, mounts, processes and the network. It hides this machine's devices and services, and has no privileges.
set -eu
libraries=$DEBIAN/usr/lib/x86_64-linux-gnu
mount -t overlay -o "lowerdir=$DEBIAN/usr/share:/usr/share" overlay /usr/share
mount -t tmpfs tmpfs /run
mkdir -p /run/dev /run/embed/etc
for device in null zero urandom; do
    touch /run/dev/$device
    mount --bind /dev/$device /run/dev/$device
done
mount --rbind /run/dev /dev
# libvirt starts a domain of the type kvm only if this exists.
[ "$TYPE" != kvm ] || touch /dev/kvm
ln -s "$PWD" /run/work
echo 'stdio_handler = "file"' >/run/embed/etc/qemu.conf

status=0
HOME=/run LIBVIRT_DRIVER_DIR=$libraries/libvirt/connection-driver LIBVIRT_STORAGE_FILE_DIR=$libraries/libvirt/storage-file \
    unshare --map-user=65534 --map-group=65534 "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" \
    "$DEBIAN/usr/bin/virsh" -c 'qemu:///embed?root=/run/embed' "$@" || status=$?
cat /run/embed/log/qemu/*.log >&2
exit $status
