# shellcheck shell=dash
# Each helper prints lines of NAME=VALUE for the test to check.

flat() { tr '\n' '|' <"$1"; }

# try NAME ARGUMENTS...: the status, the output and the errors of `nsvsm confine`.
try() {
    local name=$1 status
    shift
    nsvsm confine "$@" >/tmp/out 2>/tmp/err
    status=$?
    echo "$name=$status|$(flat /tmp/out)$(flat /tmp/err)"
}

# both NAME SCRIPT: runs it with $RUN empty, then with $RUN confining.
both() {
    local side status
    for side in plain confined; do
        RUN=$([ $side = plain ] || echo "nsvsm confine $OPTIONS --") sh -c "$2" >/tmp/out 2>/tmp/err
        status=$?
        echo "$1.$side=$status|$(sha256sum </tmp/out | cut -c1-16)|$(head -c 200 /tmp/out | tr -cd ' -~')"
    done
    echo "$1.errors=$(flat /tmp/err)"
}

policy() {
    printf 'version = 1\n%s\n' "$1" >policy.toml
}

seq 20000 | awk '{ print ($1 * 7919) % 20011, $1 }' >numbers
