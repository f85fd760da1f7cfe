# shellcheck shell=dash disable=SC2016,SC2034
# Debian's programs, and the subject's use of memory, threads and signals, plain and confined.
tar -xf debian.tar -C /

both sha256sum '$RUN sha256sum numbers'
both sort 'cat numbers | $RUN sort -n'
both gzip '$RUN gzip -c numbers'
both false '$RUN false'
both xz 'cat numbers | $RUN /bin/xz -c'
both pipeline '$RUN cat numbers | $RUN sort -n | $RUN gzip | $RUN sha256sum'
both descriptors '$RUN sh -c "read -r line <&5; echo \$line >&7" 5<numbers 7>&1'
both ignored_sigpipe 'trap "" PIPE; { $RUN yes; echo $? >/tmp/status; } | head -n 1; cat /tmp/status'
OPTIONS='--env X --env Y=set'
both arguments 'X="a  b" Y=set $RUN sh -c '\''echo "$X" "$Y" "$#" "$1" "$2"; exit 7'\'' name "" --trace'
OPTIONS=
both openssl '$RUN openssl enc -aes-256-cbc -pbkdf2 -iter 100 -S 0011223344556677 -k secret -in numbers'
both sysbench '$RUN sysbench cpu --threads=2 --events=40 --time=0 --cpu-max-prime=2000 run >/tmp/report &&
    grep -E "threads:|number of events" /tmp/report'

mkdir -m 777 data
policy 'write = ["data"]'
OPTIONS='--policy policy.toml'
both sqlite3 'rm -f data/db; $RUN sqlite3 data/db "create table t(n, m);" ".separator \" \"" ".import numbers t" \
    "create index i on t(n); select count(*), sum(n), max(m) from t where n % 3 = 0;" &&
    sqlite3 data/db "pragma integrity_check"'
# The confined one has read the table through its mapping, if it got one, when the other changes and grows it.
cat >writers.sh <<'END'
rm -f data/db
sqlite3 data/db 'create table t(n); insert into t select 1 from generate_series(1, 200000)'
chmod 666 data/db
mkfifo to from
$RUN sqlite3 data/db <to >from &
exec 3>to 4<from
echo 'pragma mmap_size = 268435456; select sum(n) from t;' >&3
read -r size <&4 && read -r sum <&4 && echo "$sum "
sqlite3 data/db 'update t set n = 11; insert into t select 0 from generate_series(1, 50000)'
echo "select sum(n) || ' ' from t; update t set n = n + 1; pragma integrity_check;" >&3
exec 3>&-
cat <&4
rm to from
wait $! && sqlite3 data/db "select ' ' || sum(n) || ' ' from t; pragma integrity_check"
END
both writers '. ./writers.sh'
OPTIONS=
for action in memory threads crowd reused_number open_many signals; do
    both $action "\$RUN ./subject $action"
done
