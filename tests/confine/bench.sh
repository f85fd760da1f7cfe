# shellcheck shell=dash
# The part of scripts/bench-confine that runs in L1. Each figure is the best of several runs of 5 rounds,
# which take turns with those of the other columns.
set -e
dd if=/dev/zero of=file bs=64k count=200 2>/dev/null

# row TITLE ACTION STEPS [RUNS]
row() {
    runs=${4:-2}
    for _ in $(seq "$runs"); do
        ./subject "$2" "$3" 5 <file
        nsvsm confine --forward switch ./subject "$2" "$3" 5 <file
        nsvsm confine --forward ring ./subject "$2" "$3" 5 <file
    done | awk -v title="$1" -v runs="$runs" '
        { column = (NR - 1) % 3; if (NR <= 3 || $1 < best[column]) best[column] = $1 }
        END {
            if (NR != 3 * runs) exit 1
            printf "%-32s %12.2f", title, best[0]
            for (column = 1; column < 3; column++) printf " %12.2f (%7.3fx)", best[column], best[column] / best[0]
            print ""
        }'
}

printf '%-32s %12s %23s %23s\n' "Nanoseconds for one" Unconfined "Confined, switch" "Confined, ring"
# The difference is small beside the drift of a shared machine.
row "step of computing" compute 100000000 20
row "getpid, served by the kernel" local_loop 20000
row "clock_gettime" clock_loop 20000
row "umask, forwarded" forwarded_loop 300
row "anonymous page fault" anonymous_faults 4000
row "page fault on 64 KiB of a file" file_faults 100
row "mmap, touch and munmap" map_loop 5000
