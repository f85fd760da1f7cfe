# shellcheck shell=dash disable=SC2016,SC2034
# Debian's programs, and the subject's use of memory, threads and signals, plain and confined.
tar -xf debian.tar -C /

both sha256sum '$RUN sha256sum numbers'
both sort 'cat numbers | $RUN sort -n'
both gzip '$RUN gzip -c numbers'
both false '$RUN false'
both arguments 'X="a  b" $RUN sh -c '\''echo "$X" "$#" "$1" "$2"; exit 7'\'' name "" --trace'
both openssl '$RUN openssl enc -aes-256-cbc -pbkdf2 -iter 100 -S 0011223344556677 -k secret -in numbers'
both sysbench '$RUN sysbench cpu --threads=2 --events=40 --time=0 --cpu-max-prime=2000 run >/tmp/report &&
    grep -E "threads:|number of events" /tmp/report'

mkdir -m 777 data
policy 'write = ["data"]'
OPTIONS='--policy policy.toml'
both sqlite3 'rm -f data/db; $RUN sqlite3 data/db "create table t(n, m);" ".separator \" \"" ".import numbers t" \
    "create index i on t(n); select count(*), sum(n), max(m) from t where n % 3 = 0;" &&
    sqlite3 data/db "pragma integrity_check"'
OPTIONS=
for action in memory threads crowd reused_number open_many signals; do
    both $action "\$RUN ./subject $action"
done
