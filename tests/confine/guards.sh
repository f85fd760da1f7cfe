# shellcheck shell=dash
# What is stopped, what is traced and what is attested, on the switch path.

taskset -p 1 $$ >/dev/null
echo hidden >/secret
ln -s /secret link
for action in refusals jump_to_data write_code read_kernel write_port exit_to_host; do
    try $action ./subject $action
done
try exhaust --memory 10M ./subject exhaust
try paths cat ../secret link
mkdir processes
mount -t proc proc processes
try other_proc ls processes
policy 'rule = [{ calls = ["umask"], arguments = [{ index = 0, equals = 0o22 }], action = "kill" }]'
try killed --policy policy.toml ./subject forwarded_loop 1
policy 'rule = [{ paths = ["numbers"], action = "kill" }]'
try killed_by_path --policy policy.toml cat numbers
ln numbers twin
policy 'rule = [{ calls = ["open"], paths = ["numbers"], action = "deny" }]'
try hard_link --policy policy.toml cat twin
policy 'rule = [{ calls = ["write"], arguments = [{ index = 0, equals = 1 }], action = "deny" }]'
try by_sendfile --policy policy.toml cat numbers
(cd / && try in_root cat secret)
TOKEN=token try environment --env GIVEN=given env
policy 'network = true'
ip link set lo up
try network --policy policy.toml ./subject network

try trace --trace --count "$WATCHED" ./subject call_watched 25
try stop --stop-at "$WATCHED" ./subject call_watched 25
for loop in map:1 map:10001 clock:1 clock:10001 forwarded:1 forwarded:101; do
    try $loop --stats ./subject "${loop%:*}_loop" "${loop#*:}"
done

nsvsm confine ./subject await_signal >waiting &
until grep -qs ready waiting; do kill -0 $! && usleep 100000 || exit; done
worker=$(grep -l "^PPid:.$!\$" /proc/[0-9]*/status)
echo "worker=$(grep -E '^(Uid|CapPrm|NoNewPrivs|Seccomp:)' "$worker" | tr -s '\t\n' ' ')"
try beside --memory 16M echo second guest
kill $!
wait $!
echo "terminated=$?"

try attested --evidence evidence.json --nonce c0ffee ./subject compute 1
echo "evidence=$(tr -d '\n' <evidence.json)"
echo "guests=$(nsvsm guest status | grep Guests | tr -s ' ')"
