# shellcheck shell=dash disable=SC2016
# The ring, in an L1 with two CPUs.

for calls in 1 201; do
    # With no output, nothing can block.
    try calls$calls --stats ./subject forwarded_loop $calls
done
both gzip 'cat numbers | $RUN gzip'
for action in threads crowd signals; do
    both $action "\$RUN ./subject $action"
done
