# shellcheck shell=dash
# L1 alters what it holds of an app, and searches all that it can read.

# Starts the filter's guest with further options, gives its init the order on standard input, and shows the answers.
play_supervisor() {
    local name="$1"
    shift
    nsvsm guest run /apps/filter/guest.igvm --memory 192M --disk /apps/filter/root.img:ro --vsock "/tmp/$name" \
        --host-data "$(sha256sum </apps/filter/initdata.toml | cut -c1-64)" "$@" </dev/null &
    /apps/meddler command "/tmp/${name}_1" >"$name.answers"
    wait $!
    show "$name" "$name.answers"
}

root_and_description() {
    local at
    at=$(cat /apps/offset)
    printf A | dd of=/apps/count/root.img bs=1 seek="$at" conv=notrunc 2>/dev/null
    try root count

    # A spare disk fails as soon as Linux finds it. Linux would pass over the next errors in silence.
    truncate -s 1M spare
    { until [ -e /tmp/early ]; do sleep 0.1; done && truncate -s 0 spare; } &
    play_supervisor early --disk spare </apps/early.json

    # The description that it wants, first under the app's own HOST_DATA, and then under the one that fits.
    play_supervisor lie </apps/lie.json
    cp /apps/altered.toml /apps/filter/initdata.toml
    try description filter </dev/null
}

# Starts the workload that holds a marker. It goes on at each line that it gets from descriptor 3.
hold() {
    rm -f disk lines && truncate -s 16M disk && mkfifo lines
    try "$1" hold --scratch-disk disk <lines &
    holder=$!
    exec 3>lines
    paused "$1" 1
}

paused() {
    until [ "$(grep -sc public-line "$1.out")" = "$2" ] || [ -s "$1.err" ]; do sleep 0.2; done
}

finish() {
    exec 3>&-
    wait $holder
}

root_and_description >first.txt &

hold honest
search_guest honest
vmm=$(vmm_of honest)
echo "in-vmm=$(/apps/meddler process "$vmm")"
echo "in-supervisor=$(/apps/meddler process "$(awk '/^PPid/ { print $2 }' "/proc/$vmm/status")")"
echo "on-scratch=$(/apps/meddler input <disk)"
echo "on-root=$(/apps/meddler input </apps/hold/root.img)"
nsvsm guest dump "$vmm" --memory >/dev/null 2>dump.txt
echo "dump=$? $(cat dump.txt)"
finish

hold altered
dd if=/dev/urandom of=disk bs=4096 seek=1 count=4095 conv=notrunc 2>/dev/null
finish

hold replayed
cp disk earlier
echo >&3
paused replayed 2
dd if=earlier of=disk bs=1M conv=notrunc 2>/dev/null
finish

wait
cat first.txt
