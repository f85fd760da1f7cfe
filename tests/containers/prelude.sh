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
