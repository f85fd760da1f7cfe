# shellcheck shell=dash
# Runs image.tar with podman and with ctr. Both live on the disk, which becomes their root.
root=/engines
mkdir -p $root /dev/shm
mount -t ext4 -o ro /dev/vda $root
mount -t cgroup2 cgroup /sys/fs/cgroup
mount -t tmpfs shm /dev/shm
for folder in dev proc sys work; do
    mount -o rbind /$folder $root/$folder
done
for folder in etc/cni etc/containers/containers.conf.d run tmp var; do
    mount -t tmpfs -o mode=755 memory $root/$folder
done
mkdir $root/var/tmp
mv nsvsm-oci /bin
mount -o bind /bin $root/usr/local/bin
mount -o bind /share $root/usr/local/share
cp containers.conf $root/etc/containers/containers.conf.d/nsvsm-oci.conf

inside() { env -i PATH=/usr/bin:/usr/local/bin /bin/chroot $root "$@"; }
# L1's kernel has no modules for overlays and bridges.
podman() { inside podman --storage-driver vfs --cgroup-manager cgroupfs --events-backend none --runtime nsvsm-oci "$@"; }
show() { echo "$1=$(xxd -p "$2" | tr -d '\n')"; }

podman load --quiet --input /work/image.tar >&2
# For a user that the image lacks, podman writes /etc/passwd anew each time.
job="--interactive --network none --user 5:6 --memory 200m --env COLOUR=blue"
# shellcheck disable=SC2086
podman run --rm $job --annotation nested-svsm.nonce=4c31 --annotation nested-svsm.receipt=job scratch a b c \
    <input >podman-output 2>podman-errors
echo "podman-status=$?"
show podman-output podman-output
show podman-errors podman-errors
show receipt $root/var/lib/nsvsm-oci/receipts/job/receipt.json

# shellcheck disable=SC2086
twin=$(podman create $job scratch a b c)
podman init "$twin" >&2
echo "twin=$(inside nsvsm-oci state "$twin" | tr -d '\n')"
podman rm --force --time 0 "$twin" >&2
echo "volume=$(podman run --rm --network none --volume /work:/data scratch 2>&1)"

printf 'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri"]\n' >containerd.toml
inside containerd --config /work/containerd.toml 2>containerd.log &
until grep -qs "successfully booted" containerd.log; do
    kill -0 $! || { cat containerd.log >&2 && exit 1; }
    sleep 1
done
inside ctr images import --snapshotter native --index-name job /work/image.tar >&2
mkfifo feed
inside ctr run --rm --snapshotter native --runc-binary nsvsm-oci --memory-limit $((200 << 20)) job second \
    <feed >ctr-output 2>ctr-errors &
exec 3>feed
cat input >&3
until cmp -s input ctr-output || ! kill -0 $!; do sleep 1; done
echo "list=$(inside nsvsm container list --json | tr -d '\n')"
inside ctr tasks kill --signal SIGUSR1 second
wait $!
echo "ctr-status=$?"
show ctr-output ctr-output
show ctr-errors ctr-errors
echo "left=$(find $root/run/nsvsm-oci $root/run/containerd/runc/default $root/var/tmp -mindepth 1)"
