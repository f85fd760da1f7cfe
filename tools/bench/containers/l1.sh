# shellcheck shell=dash
# L1's part of scripts/bench-containers. The first disk has the apps, and the second is for direct writes.
set -e
mkdir /apps
mount -o ro /dev/vda /apps
cd /apps

for _ in 1 2 3; do
    for app in tiny large; do
        ./subject await "start-$app" nsvsm container run $app
    done
done

nsvsm container run idle

./subject direct direct-l1 /dev/vdb
nsvsm guest run direct.igvm --disk /dev/vdb >&2
./subject direct direct-l1 /dev/vdb

truncate -s 128M /tmp/input
./subject output port
nsvsm container run streams </tmp/input >/dev/null
./subject output port
