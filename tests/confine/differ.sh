# shellcheck shell=dash
# Each line starts with its seed, and with where it is from.

policy 'write = ["."]'
for seed in $SEEDS; do
    for side in plain switch ring; do
        mkdir -m 777 "$seed.$side"
        run=$([ $side = plain ] || echo "nsvsm confine --policy ../policy.toml --forward $side")
        (cd "$seed.$side" && $run ../differ "$seed" "$STEPS" >/tmp/out 2>/tmp/err; echo "exit = $?" >>/tmp/out)
        sed "s/^/$seed $side: /" /tmp/out
        sed "s/^/$seed $side errors: /" /tmp/err
    done
done
