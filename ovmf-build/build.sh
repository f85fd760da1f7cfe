#!/usr/bin/env bash
# Builds OVMF.fd in the current folder, which has our files: build.sh UPSTREAM_TARBALL DEBIAN_TARBALL OUTPUT PLATFORM_SCRIPT
#
# The length of the folder's path reaches the image, so the caller keeps it constant.
set -eo pipefail
# shellcheck disable=SC2034
upstream=$1 debian=$2 output=$3 platform=$4
jobs=$(nproc)

fail() {
    echo "$1" >&2
    exit 1
}

# edit FILE SED_SCRIPT. An edit that no longer applies would leave a hole without a word.
edit() {
    local before
    before=$(cksum <"$1")
    sed -i -E "$2" "$1"
    [ "$(cksum <"$1")" != "$before" ] || fail "$1 has changed: '$2' does nothing"
}

tar --extract --no-same-owner --file "$upstream" --strip-components=1
tar --extract --no-same-owner --file "$debian"
grep -v -e '^#' -e '^$' debian/patches/series | while read -r name; do
    patch --batch --strip=1 --input "debian/patches/$name"
done

SOURCE_DATE_EPOCH=$(date +%s --date "$(sed -n '/^ -- /{s/.*>  //p;q}' debian/changelog)")
export SOURCE_DATE_EPOCH PYTHON_COMMAND=python3 PYTHONHASHSEED=0

make -C BaseTools/Source/C -j "$jobs"
# edksetup.sh reads its caller's arguments, and unset variables.
set --
# shellcheck source=/dev/null
source ./edksetup.sh

for script in harden.sh hasten.sh "$platform"; do
    # shellcheck source=/dev/null
    source "./$script"
done
