# shellcheck shell=bash
# Sourced by the scripts in this folder. It changes to the root of the checkout.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
cache=${NSVSM_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/nested-svsm}

# The outside tools that the tests compare against, the builder of the wheel, and the linters of Python, of our dependencies and of the action.
snpguest_version=0.11.0
deny_version=0.19.0
actionlint_version=1.7.12
python_packages=(sev-snp-measure==0.0.13 scipy==1.15.3 ruff==0.12.0 mypy==2.5.0 maturin==1.17.3 jwcrypto==1.6.4)
# shellcheck disable=SC2034
snpguest_root=$cache/snpguest-$snpguest_version python_root=$cache/python-$(cksum <<<"${python_packages[*]}" | cut -d' ' -f1)
# shellcheck disable=SC2034
deny_root=$cache/cargo-deny-$deny_version actionlint_root=$cache/actionlint-$actionlint_version
# shellcheck disable=SC2034
judge_root=$cache/judge-$(cat tests/judges/{*.go,go.mod,go.sum} | cksum | cut -d' ' -f1)
go_root=$cache/go

# Runs one of Go's programs in tests/judges. What Go downloads and compiles stays in the cache.
in_judges() {
    env -C tests/judges PATH="$go_root/toolchain/bin:$PATH" GOPATH="$go_root/path" GOCACHE="$go_root/build" \
        GOTOOLCHAIN=local GOFLAGS="-modcacherw -buildvcs=false" GOWORK=off CGO_ENABLED=0 "$@"
}

# install_crate NAME VERSION ROOT: a tool whose build takes longer than its runs, so it is not optimized.
install_crate() {
    env -u CARGO_TARGET_DIR CARGO_PROFILE_RELEASE_OPT_LEVEL=0 CARGO_PROFILE_RELEASE_LTO=off \
        cargo install --locked "$1" --version "$2" --root "$3"
}

# Changes to a copy of the checkout, in the folder `broken` of cargo's target folder, where cargo then builds too.
enter_copy() {
    CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}/broken")
    export CARGO_TARGET_DIR
    rm -rf "$CARGO_TARGET_DIR/checkout" && mkdir -p "$CARGO_TARGET_DIR/checkout"
    git ls-files -z --cached --others --exclude-standard | tar -c --ignore-failed-read --null -T - | tar -xm -C "$CARGO_TARGET_DIR/checkout"
    ln -sfn "$(realpath -m ../shared)" "$CARGO_TARGET_DIR/shared"
    cd "$CARGO_TARGET_DIR/checkout" || exit
}

say() { echo "==> $*" >&2; }

die() {
    echo "error: $*" >&2
    exit 1
}

# The scripts run what they find in the cache.
umask o-w
[ -z "$(find -H "$cache" -maxdepth 0 -perm -o+w 2>/dev/null)" ] ||
    die "anyone may have planted programs in $cache: set NSVSM_CACHE to a new folder"

# Installs what is missing, builds the program and sets $nsvsm to its path. $NSVSM names one that is built.
build_nsvsm() {
    nsvsm=${NSVSM:+$(realpath "$NSVSM")}
    [ -z "$nsvsm" ] || return 0
    scripts/setup
    say "Building nsvsm"
    cargo build --release --locked --package nsvsm
    # shellcheck disable=SC2034
    nsvsm=$(realpath "${CARGO_TARGET_DIR:-target}/release/nsvsm")
}
