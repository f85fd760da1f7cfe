#!/usr/bin/env bash
# Builds OVMF.fd in the current, empty folder: build.sh UPSTREAM_TARBALL DEBIAN_TARBALL OUTPUT ovmf|amdsev
#
# The length of the folder's path reaches the image, so the caller keeps it constant.
set -eo pipefail
upstream=$1 debian=$2 output=$3 platform=$4
jobs=$(nproc)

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

if [ "$platform" = amdsev ]; then
    # Its GRUB unlocks disks with a launch secret, which SEV-SNP does not have.
    sed -i -e '/^ *PREBUILD /d' -e '/Grub\.inf/d' OvmfPkg/AmdSev/AmdSevX64.{dsc,fdf}
    # The loader checks only the blobs named kernel, initrd and cmdline, yet boots one named shim first.
    # Without this exemption, the verifier stops at any other name.
    loader=OvmfPkg/QemuKernelLoaderFsDxe/QemuKernelLoaderFsDxe.c
    exemption='^  if ((StrCmp (FileName, L"kernel") != 0) &&'
    grep -q "$exemption" "$loader" || { echo "$loader has changed: check how it verifies blobs" >&2 && exit 1; }
    sed -i "/$exemption/,/^  }/d" "$loader"
    # A refusal would hang without a word. This asks the host for Termination::OVMF_KERNEL_HASHES first.
    # An interrupt's handler would take the request in the MSR for its GHCB's address.
    sed -i 's/CpuDeadLoop ();/DisableInterrupts (); AsmWriteMsr64 (0xC0010130, 0x807100); AsmVmgExit (); &/' \
        OvmfPkg/AmdSev/BlobVerifierLibSevHashes/BlobVerifierSevHashes.c
    build -a X64 -t GCC5 -b RELEASE -p OvmfPkg/AmdSev/AmdSevX64.dsc -n "$jobs" -D TPM2_ENABLE=FALSE
    exec cp Build/AmdSev/RELEASE_GCC5/FV/OVMF.fd "$output"
fi

# OvmfPkgX64 always links the SVSM library, and its boot timeout is zero. CC_MEASUREMENT is for TDX.
# The platform does not build with NETWORK_ENABLE=FALSE, so only the optional network drivers are dropped.
build -a X64 -t GCC5 -b RELEASE -p OvmfPkg/OvmfPkgX64.dsc -n "$jobs" \
    -D FD_SIZE_4MB \
    -D SMM_REQUIRE=FALSE \
    -D NETWORK_SNP_ENABLE=FALSE \
    -D NETWORK_VLAN_ENABLE=FALSE \
    -D NETWORK_ISCSI_ENABLE=FALSE \
    -D NETWORK_PXE_BOOT_ENABLE=FALSE \
    -D BUILD_SHELL=FALSE \
    -D CC_MEASUREMENT_ENABLE=FALSE
cp Build/OvmfX64/RELEASE_GCC5/FV/OVMF.fd "$output"
