# shellcheck shell=dash
# Mounts the workloads' root and starts the agent. The caller sets PLACE, CPUS, devices and window.
set -e
root=/bench

for module in /work/*.ko; do
    [ ! -e "$module" ] || insmod "$module"
done
for device in /dev/vda /dev/vdb ${devices?}; do
    tries=600
    until [ -b "$device" ]; do
        [ $((tries -= 1)) -gt 0 ] || { echo "$device did not appear" >&2 && exit 1; }
        usleep 100000
    done
done

mkdir -p $root /share
mount -t ext4 -o ro /dev/vda $root
mount -t ext4 /dev/vdb $root/scratch
mkdir -p $root/scratch/work $root/scratch/tmp /dev/shm
mount -t tmpfs shm /dev/shm
for folder in /dev /proc /sys; do
    mount -o rbind $folder $root$folder
done
mount -o bind $root/scratch/tmp $root/tmp
mount -o bind /bin $root/stock/bin
mount -o bind /share $root/stock/share
ip link set lo up

export RUN='' FILES=/scratch/files HOME=/tmp PYTHONPATH=/opt/pypi LANG=C.UTF-8
if [ "$PLACE" = confined ]; then
    printf 'version = 1\nread = ["/"]\nwrite = ["/scratch", "/tmp"]\n' >$root/scratch/policy.toml
    RUN="nsvsm confine --policy /scratch/policy.toml --user 0 --memory ${window?} --"
fi
export PATH=$FILES:/usr/bin:/bin:/usr/sbin:/sbin:/opt/pypi/bin:/stock/bin
unset LD_LIBRARY_PATH
exec /bin/taskset -c "0-$((CPUS - 1))" /bin/nsvsm bench agent $root
