# shellcheck shell=dash
# L1's side of the test, for one kind of guest: $KIND is empty or --keyed. Each run prints its status, and
# leaves its output and evidence in hex.

mkdir files && mount /dev/vda files && cd files || exit
mkfifo /tmp/keys /tmp/control
exec 3<>/tmp/keys 4<>/tmp/control

start() {
    name=$1
    shift
    # shellcheck disable=SC2086
    nsvsm guest run $KIND "$name.igvm" --nonce 4c31 --control /tmp/control "$@" <&3 >/tmp/log 2>&1 &
    guest=$!
}

# Waits for the guest to print $1, or to end.
await() {
    for _ in $(seq 600); do
        if grep -q "$1" /tmp/log || ! kill -0 $guest 2>/dev/null; then return; fi
        sleep 0.5
    done
    echo "$name never printed $1:" && cat /tmp/log
    exit 1
}

finish() {
    wait $guest
    echo "$name-status=$?"
    echo "$name-output=$(xxd -p /tmp/log | tr -d '\n')"
    echo "$name-evidence=$(xxd -p /tmp/evidence 2>/dev/null | tr -d '\n')"
    rm -f /tmp/evidence
    # What this guest did not take must not reach the next.
    { timeout 0.2 cat <&3 || timeout 0.2 cat <&4 || true; } >/dev/null 2>&1
}

type_commands() {
    echo 'id; nsvsm attest request >/dev/hvc0; echo typed-to-the-end' >&3
}

# The guest is given time to go idle first. An exception would else end only a process, and one that arrives while
# Linux prints another can make it loop for ever.
inject() {
    sleep 2
    echo "$1" >&4
}

for image in program changed-program changed-acpi; do
    start $image --evidence /tmp/evidence
    finish
done
for image in hyper-v hyper-v-too; do
    start $image
    finish
done

# The second disk is a root file system of L1's own.
start job --disk /dev/vdb --cpus 1
await ready
type_commands
await typed-to-the-end
printf 'sysrq h\nsysrq 9\nsysrq p\nsysrq b\n' >&4
printf 'sysrq \n' >&4
await 'none of the commands'
echo survived-sysrq >&3
await survived-sysrq
inject nmi
inject exception
await 'it panicked'
finish

start forced-shell
type_commands
printf 'sysrq p\nnmi\n' >&4
finish

start forced-root --disk /dev/vdb
finish

# The same moves work on an honest debug image.
start shell
type_commands
await '^typed-to-the-end'
[ -n "$KIND" ] || { echo 'sysrq h' >&4 && await 'sysrq: '; }
inject nmi
await 'trying to continue'
inject exception
await 'it panicked'
finish
