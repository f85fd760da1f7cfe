#!/bin/sh
# Runs in the Debian root file system. With no second disk, it only says that it has booted.
export PATH=/usr/bin:/bin
exec 3<&0 >/dev/hvc0 2>&1
echo "vmpl=$(busybox dmesg | busybox grep -o 'SEV: SNP running at VMPL.')"
busybox dmesg | busybox sed 's/^/kernel: /'
echo "cpus=$(nproc)"
echo "debian=$(cat /etc/debian_version) $(busybox grep ' / ' /proc/mounts)"

if [ -b /dev/vdb ]; then
    mkdir /www && cd /www || exit
    nsvsm attest request --nonce 6e6f6e6365 -o evidence.json
    nsvsm attest request --nonce 6e6f6e6365 --via device -o device.json
    echo "alarms=$(busybox dmesg | busybox grep -i 'fatal\|request failed')"
    snpguest report report.bin request.bin --random --vmpl 3 >/dev/null
    for key in key1 key2; do
        snpguest key $key vcek --vmpl 3 >/dev/null
    done
    echo "keys=$(wc -c <key1) $(sha256sum key1 key2 | cut -c 1-64 | uniq | wc -l)"

    seq 200000 | head -c 1048573 >/tmp/pattern
    for _ in $(seq 101); do cat /tmp/pattern; done | head -c 100M | tee /dev/vdb | md5sum >disk.md5
    sync

    echo 0 >/sys/devices/system/cpu/cpu1/online && echo 1 >/sys/devices/system/cpu/cpu1/online
    echo "replugged=$(busybox taskset 2 nproc --all)"
    busybox ip addr add 192.0.2.2/24 dev eth0 && busybox ip link set eth0 up && busybox httpd -h /www
    vsock
    echo ready
    read -r _ <&3
    echo "a-reads-b=$(dd if=/dev/mem bs=256 skip=$((0x18008000 / 256)) count=1 2>/dev/null | busybox grep -c marker)"
    echo looked
    read -r _ <&3
fi
sync
exit 7
