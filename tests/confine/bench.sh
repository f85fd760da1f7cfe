# shellcheck shell=dash
# The part of scripts/bench-confine that runs in L1. For each round it prints a title and four times in nanoseconds,
# between tabs: unconfined, by a switch, by the ring, and unconfined again.
set -e
dd if=/dev/zero of=file bs=64k count=200 2>/dev/null

# sample COLUMN ACTION STEPS: the best of three, in a process of its own, so that no column's idling slows another.
sample() {
    case $1 in
    1) nsvsm confine --forward switch ./subject "$2" "$3" 3 ;;
    2) nsvsm confine --forward ring ./subject "$2" "$3" 3 ;;
    *) ./subject "$2" "$3" 3 ;;
    esac <file >"time$1"
}

# row TITLE ACTION STEPS [ROUNDS]
row() {
    for round in $(seq "${4:-8}"); do
        # Over four rounds, each column takes each place once and follows each other column once.
        for turn in 0 1 3 2; do sample $(((round + turn) % 4)) "$2" "$3"; done
        echo "$1" | paste - time0 time1 time2 time3
    done
}

# The difference is small beside the drift of a shared machine.
row "step of computing" compute 100000000 100
row "getpid, served by the kernel" local_loop 20000
row "clock_gettime" clock_loop 20000
row "umask, forwarded" forwarded_loop 300
row "anonymous page fault" anonymous_faults 4000
row "page fault on 64 KiB of a file" file_faults 100
row "mmap, touch and munmap" map_loop 5000
