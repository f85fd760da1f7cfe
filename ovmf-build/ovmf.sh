# shellcheck shell=bash
# The platform that boots anything.

# Its console is the serial port. A driver for virtio's would share buffers for each port in every boot.
edit OvmfPkg/OvmfPkgX64.fdf /VirtioSerialDxe/d

# OvmfPkgX64 always links the SVSM library, and its boot timeout is zero. CC_MEASUREMENT is for TDX.
# The platform does not build with NETWORK_ENABLE=FALSE, so only the optional network drivers are dropped.
build -a X64 -t GCC5 -b RELEASE -p OvmfPkg/OvmfPkgX64.dsc -n "${jobs:?}" \
    -D FD_SIZE_4MB \
    -D SMM_REQUIRE=FALSE \
    -D NETWORK_SNP_ENABLE=FALSE \
    -D NETWORK_VLAN_ENABLE=FALSE \
    -D NETWORK_ISCSI_ENABLE=FALSE \
    -D NETWORK_PXE_BOOT_ENABLE=FALSE \
    -D BUILD_SHELL=FALSE \
    -D CC_MEASUREMENT_ENABLE=FALSE
cp Build/OvmfX64/RELEASE_GCC5/FV/OVMF.fd "${output:?}"
