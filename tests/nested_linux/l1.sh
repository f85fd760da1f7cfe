# shellcheck shell=dash
# L1's side of the test. Guest A has Debian's root file system. Guest B has a shell, and allows debugging.

mkdir files && mount /dev/vda files && cd files || exit

# Waits until the guest with the log $1.log and the process $2 has printed the line $3.
await() {
    until grep -qx "$3" "/tmp/$1.log"; do
        kill -0 "$2" || { cat "/tmp/$1.log" && exit 1; }
        sleep 1
    done
}

marker_at() {
    grep -ao 'marker=[a-z]*' || echo none
}

# A Linux guest has to find a VMPL and room whatever else runs.
confined() {
    nsvsm confine --stats echo ran 2>&1 | xargs
}

mkfifo /tmp/a.in /tmp/b.in
exec 3<>/tmp/a.in 4<>/tmp/b.in
nsvsm guest run a.igvm --cpus 2 --nonce 6e6f6e6365 --disk /dev/vdb --disk /dev/vdc --net tap0 --vsock /tmp/a.sock \
    <&3 >/tmp/a.log 2>&1 &
a=$!
nsvsm guest run b.igvm --cpus 1 <&4 >/tmp/b.log 2>&1 &
b=$!
cat >&4 <<'END'
sh >/dev/hvc0 2>&1 -c '
    printf "\ndebug-evidence=%s\nready\n" $(nsvsm attest request --nonce 0b | xxd -p | tr -d "\n")
    read line
    printf "\nb-reads-a=%s\n" $(dd if=/dev/mem bs=256 skip=$((0x8008000 / 256)) count=1 2>/dev/null | grep -c marker)
    echo c >/proc/sysrq-trigger'
END
await a $a ready
await b $b ready

echo "running=$(nsvsm guest list | grep -c igvm)"
echo "identity=$(cat /proc/$a/task/*/status | grep -E '^(Uid|CapPrm|NoNewPrivs|Seccomp:)' | sort -u | xargs)"
echo "beside-two=$(confined)"
echo "third=$(nsvsm guest run third.igvm 2>&1)"
echo "disk-in-use=$(nsvsm guest run third.igvm --disk /dev/vdb 2>&1)"
echo "too-many-cpus=$(nsvsm guest run third.igvm --cpus 3 2>&1)"

ip addr add 192.0.2.1/24 dev tap0 && ip link set tap0 up
for file in evidence.json device.json report.bin request.bin; do
    echo "$file=$(wget -qO- http://192.0.2.2/$file | xxd -p | tr -d '\n')"
done
echo "disk-in-guest=$(wget -qO- http://192.0.2.2/disk.md5)"
echo "disk-in-l1=$(md5sum </dev/vdc)"
echo "vsock-sent=$(seq 100000 | md5sum)"
echo "vsock-echoed=$({ echo CONNECT 7 && seq 100000; } | ./vsock /tmp/a.sock | tail -n +2 | md5sum)"

# Each guest's marker is on its command line, in the ninth page of its memory.
echo "l1-debugs-b=$(nsvsm guest dump $b --memory --address 0x18008000 --length 256 | marker_at)"
echo "registers=$(nsvsm guest dump $b | xargs)"
echo "l1-debugs-a=$(nsvsm guest dump $a --memory --address 0x8008000 --length 256 2>&1)"
echo "l1-reads-a=$(dd if=/dev/mem bs=256 skip=$((0x8008000 / 256)) count=1 2>/dev/null | marker_at)"
echo >&3
await a $a looked
echo >&4
wait $b
echo "panic-status=$?"
echo "beside-one=$(confined)"

# Each of these takes over B's memory and level, so each shows that the one before gave them back.
truncate -s 1M /tmp/disk
nsvsm guest run g.igvm --disk /tmp/disk 2>&1 | sed 's/^error: /garbage-ends=/'
echo "peek-ends=$(nsvsm guest run p.igvm 2>&1)"
nsvsm guest run s.igvm >/tmp/s.log 2>&1 &
await s $! spinning=allowed
nsvsm guest stop $!
echo "survivor=$(wget -qO- http://192.0.2.2/disk.md5)"

echo >&3
wait $a
echo "power-off-status=$?"
cat /tmp/a.log /tmp/b.log

# Two Linux guests and a confined program race for the two spare levels.
for _ in 1 2 3; do
    nsvsm confine sleep 1000 &
    nsvsm guest run s.igvm >/tmp/s.log 2>&1 &
    first=$!
    nsvsm guest run second.igvm >/tmp/second.log 2>&1 &
    await second $! spinning=allowed
    await s $first spinning=allowed
    running="${running:-} $(nsvsm guest list | grep -c igvm)"
    killall nsvsm
    wait
done 2>/dev/null
echo "at-once=${running# }"

for _ in $(seq 2 "$BOOTS"); do
    nsvsm guest run a.igvm --disk /dev/vdb >/tmp/a.log
    [ $? = 7 ] && grep -q '^vmpl=SEV' /tmp/a.log &&
        grep -qx cpus=2 /tmp/a.log && grep '^kernel: ' /tmp/a.log && echo booted again
done
echo "left=$(nsvsm guest status | sed -n 's/^Guests *//p')"
