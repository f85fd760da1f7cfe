# shellcheck shell=dash
# Starts each script that runs containers in L1. The apps are on the disk.

mkdir /apps && mount /dev/vda /apps

# Prints a file as NAME=HEX, or NAME=none.
show() {
    if [ -e "$2" ]; then echo "$1=$(xxd -p "$2" | tr -d '\n')"; else echo "$1=none"; fi
}

# Runs an app under the name of a case, and prints all that came of it.
try() {
    local name="$1" app="$2"
    shift 2
    nsvsm container run "/apps/$app" --name "$name" --memory "${memory:-144M}" --nonce 4c31 --receipt "$name.json" "$@" \
        >"$name.out" 2>"$name.err"
    echo "$name-status=$?"
    show "$name-output" "$name.out"
    show "$name-errors" "$name.err"
    show "$name-receipt" "$name.json"
}

# Prints the process of the VMM that runs the container of this name.
vmm_of() {
    nsvsm guest list | awk -v socket="/$1/vsock" 'index($0, socket) { print $1 }'
}

# Searches what L1 can read of the guest of the container of this name.
search_guest() {
    local vmm descriptor driver
    vmm=$(vmm_of "$1")
    for descriptor in "/proc/$vmm/fd"/*; do
        [ "$(readlink "$descriptor")" != /dev/nested-svsm ] || driver=${descriptor##*/}
    done
    sed -n 's/^nsvsm-range://p' "/proc/$vmm/fdinfo/$driver" | tail -n 1 | while read -r start size; do
        echo "window=$start $size"
        # What a guest on dedicated vCPUs shows L1 is its arena, which the file has at an offset of its own.
        if grep -q nsvsm-arena "/proc/$vmm/fdinfo/$driver"; then start=10000000000 size=800000; fi
        echo "in-guest=$(/apps/meddler guest "$vmm" "$driver" "$start" "$size")"
    done
}
