#!/usr/bin/env bash
# Builds libengine.a in the current, empty folder, and puts it and the licences of its sources into OUTPUT:
# build.sh LIBTPMS_TARBALL DEBIAN_TARBALL OPENSSL_SOURCE OUTPUT
set -euo pipefail
shopt -s extglob
upstream=$1 debian=$2 output=$4

# Every file gets a relative name, so that no path reaches the library.
ln -s "$(dirname "${BASH_SOURCE[0]}")" ours
ln -s "$3" openssl
mkdir libtpms generated objects

(
    cd libtpms
    tar --extract --no-same-owner --file "$upstream" --strip-components=1
    tar --extract --no-same-owner --file "$debian"
    grep -v -e '^#' -e '^$' debian/patches/series | while read -r name; do
        patch --batch --strip=1 --input "debian/patches/$name"
    done
    # It insists on a file to fall back on. If this edit misses, the link fails for want of fopen.
    sed -i 's/\(define  *FILE_BACKED_NV  *\)YES/\1NO/' src/tpm2/PlatformData.h
)

# OpenSSL's own build makes only its headers.
(
    cd generated
    perl ../openssl/Configure linux-x86_64 no-apps no-asm no-docs no-ec2m no-engine no-err no-filenames no-legacy \
        no-module no-secure-memory no-shared no-tests no-threads
    make -j "$(nproc)" build_generated
)

# The program has no SSE, and no FS segment to hold the stack protector's guard.
flags=(-c -std=gnu11 -ffreestanding -fno-pic -mgeneral-regs-only -fcf-protection=none -U_FORTIFY_SOURCE
    -fstack-protector-strong -mstack-protector-guard=global -fstack-clash-protection -fno-strict-aliasing
    -ffunction-sections -fdata-sections -fno-asynchronous-unwind-tables -fno-ident
    -Igenerated/include -Iopenssl/include -DOPENSSL_SUPPRESS_DEPRECATED=)

# compile FLAGS... <<<FILES
compile() {
    local file
    while read -r file; do
        echo "$file -o objects/${file//\//-}.o"
    done | xargs -L1 -P "$(nproc)" gcc "${flags[@]}" "$@"
}

# The host can watch the caches, so AES uses no tables.
printf '%s\n' openssl/crypto/{mem,mem_clr,mem_sec}.c \
    openssl/crypto/aes/aes_core.c \
    openssl/crypto/bn/asm/x86_64-gcc.c \
    openssl/crypto/bn/bn_{add,ctx,div,exp,gcd,intern,lib,mod,mont,mul,rand,recp,shift,sqr,word}.c \
    openssl/crypto/camellia/{camellia,cmll_misc}.c \
    openssl/crypto/des/{des_enc,ecb3_enc,set_key}.c \
    openssl/crypto/ec/{ec_lib,ec_mult,ecp_mont,ecp_smpl}.c \
    openssl/crypto/sha/{sha1dgst,sha256,sha512}.c |
    compile -O2 -DNDEBUG -DOPENSSL_AES_CONST_TIME -Iopenssl
# With this flag it takes Montgomery's method for every curve, as OpenSSL does on any PC.
compile -O2 -DNDEBUG -DOPENSSL_BN_ASM_MONT <<<openssl/crypto/ec/ec_cvt.c

flags+=(-Os -include stdio.h -D_POSIX_ -DTPM_POSIX -DTPM_LIBTPMS_CALLBACKS
    -DUSE_OPENSSL_FUNCTIONS_{SYMMETRIC,EC,ECDSA,RSA}"=0" -Ilibtpms/{include/libtpms,src,src/tpm2{,/crypto{,/openssl}}})
# platform.c stands in for those left out. Entropy.c is the one that falls back on rand().
printf '%s\n' libtpms/src/tpm2/!(DebugHelpers|Entropy|LibtpmsCallbacks|RunCommand|StateMarshal|TPMCmdp|Volatile).c \
    libtpms/src/tpm2/crypto/openssl/!(ExpDCache|Helpers).c | compile
printf '%s\n' ours/*.c | compile -Wall -Werror

ar rcsD "$output/libengine.a" objects/*.o
cp libtpms/debian/copyright "$output/copyright.libtpms"
cp openssl/LICENSE.txt "$output/copyright.openssl"
