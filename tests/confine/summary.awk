# Sums up the rounds that bench.sh prints. A ratio is taken within each round, so that a slow drift cancels out.

# Sorts one column of a title's rounds into `sorted`, each divided by the unconfined time if `relative`.
function collect(title, column, relative,    i, j, value) {
    for (i = 1; i <= rounds[title]; i++) {
        value = times[title, i, column] / (relative ? times[title, i, 1] : 1)
        for (j = i; j > 1 && sorted[j - 1] > value; j--) sorted[j] = sorted[j - 1]
        sorted[j] = value
    }
}

function median(n) { return (sorted[int((n + 1) / 2)] + sorted[int(n / 2) + 1]) / 2 }

# The rank at which the sign test's 95% interval for a median starts. It assumes no distribution, and 6 to 1,000 rounds.
function lowest_rank(n,    rank, chance, tail) {
    tail = chance = 0.5 ^ n
    for (rank = 0; tail <= 0.025; tail += chance) {
        rank++
        chance *= (n - rank + 1) / rank
    }
    return rank
}

BEGIN {
    FS = "\t"
    columns = split("unconfined\tconfined, switch\tconfined, ring\tunconfined again", names)
}

NF != columns + 1 { print; next }

{
    if (!rounds[$1]++) titles[++rows] = $1
    for (column = 1; column <= columns; column++) times[$1, rounds[$1], column] = $(column + 1)
}

END {
    for (row = 1; row <= rows; row++) {
        n = rounds[titles[row]]
        rank = lowest_rank(n)
        printf "%s: medians of %d rounds, with 95%% intervals\n", titles[row], n
        for (column = 1; column <= columns; column++) {
            collect(titles[row], column, 0)
            printf "  %-18s %12.2f ns", names[column], median(n)
            collect(titles[row], column, 1)
            if (column > 1) printf " %9.3fx (%.3f to %.3f)", median(n), sorted[rank], sorted[n + 1 - rank]
            print ""
        }
    }
}
