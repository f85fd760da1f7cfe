# shellcheck shell=dash
# shellcheck disable=SC2016 # The guests expand those.
# Starts and ends GUESTS Linux guests in turn, and then two at once. Each guest runs the script on its disk.

state() {
    echo "$(nproc) $(awk '/MemTotal/ { print $2 }' /proc/meminfo) $(nsvsm guest list | tail -n +2 | wc -l)"
}

available() {
    echo 3 >/proc/sys/vm/drop_caches
    awk '/MemAvailable/ { print int($2 / 1024) }' /proc/meminfo
}

# Takes the guest's name, its number of vCPUs and its script. Leaves its VMM in $vmm.
start() {
    printf '%s\n' "$3" >"$1.disk"
    truncate -s 4K "$1.disk"
    nsvsm guest run guest.igvm --memory 256M --cpus "$2" --disk "$1.disk" </dev/null >"$1.out" 2>"$1.err" &
    vmm=$!
}

await() {
    until grep -qs "$2" "$1.out" || [ -s "$1.err" ]; do sleep 0.2; done
}

# A read of a port waits with interrupts off for the VMM, or for the vCPU that does.
SPIN='for cpu in 1 2; do taskset $cpu dd if=/dev/nested-ports of=/dev/null bs=1 & done; echo ready; wait'

run() {
    case $1 in
    exit) start exit 2 'nproc; exit 7' ;;
    panic) start panic 2 'echo c >/proc/sysrq-trigger' ;;
    reboot) start reboot 1 'reboot -f' ;;
    sysrq) start sysrq 2 'echo b >/proc/sysrq-trigger' ;;
    halt) start halt 1 'halt -f' ;;
    kill) start kill 2 'echo ready; sleep 600' && await kill ready && kill -KILL $vmm ;;
    spin) start spin 2 "$SPIN" && await spin ready && sleep 1 && kill -STOP $vmm && sleep 1 && kill -KILL $vmm ;;
    early)
        start early 2 'sleep 600'
        until grep -qs nsvsm-vcpu "/proc/$vmm/fdinfo"/* || [ -s early.err ]; do sleep 0.1; done
        sleep 1
        kill -KILL $vmm
        ;;
    esac
    wait "$vmm"
    echo "ended $1 $? $(cat "$1.out" "$1.err" | tr '\n' ' ')| $(state)"
    rm "$1.out" "$1.err"
}

echo "before=$(state)"
free_before=$(available)
count=0
while [ $count -lt "${GUESTS?}" ]; do
    for ending in exit kill panic spin reboot sysrq halt early; do
        [ $count -ge "$GUESTS" ] || run $ending 2>/dev/null
        count=$((count + 1))
    done
done

ATTEST='snpguest report report nonce --random --vmpl 3 >/dev/null && snpguest key key vcek --vmpl 3 >/dev/null &&
    nsvsm attest request -o evidence >/dev/null 2>&1 && echo "report $(xxd -p report | tr -d "\n")" &&
    echo "key $(xxd -p key | tr -d "\n")" && echo "evidence $(xxd -p evidence | tr -d "\n")"
    dmesg | sed -n "s/.*SNP running at /vmpl /p"; echo ready; sleep 600'
start first 1 "$ATTEST"
first=$vmm
start second 1 "$ATTEST"
await first ready
await second ready
for name in first second; do sed "s/^\([a-z]*\) /$name-\1=/" $name.out; done
echo "beside-two=$(nproc)"
echo "online=$( (echo 1 >/sys/devices/system/cpu/cpu1/online) 2>&1)"
echo "third=$(nsvsm guest run guest.igvm --memory 256M 2>&1 </dev/null)"
echo "confined=$(nsvsm confine -- true 2>&1)"
kill $first
wait $first 2>/dev/null
echo "beside-one=$(nsvsm confine -- awk 'BEGIN { for (i = 0; i < 50000; i++); print i }' 2>&1)"
kill $vmm
wait

echo "shell=$(echo 'echo $((6 * 7))th; exit' | nsvsm guest run debug.igvm --cpus 1 2>&1 | grep -c 42th)"
echo "after=$(state)"
echo "lost=$((free_before - $(available)))"
echo "disk=$(head -c 9 /dev/vda)"
