#!/bin/sh
# In the shape of COCONUT-SVSM's launch script: it asks QEMU for its version and for planes, and starts an IGVM file.
# $GUEST has further properties of the guest.
set -eu
version=$(./nsvsm-qemu --version | sed -n 's/.*version \([^ ]*\).*/\1/p')
test "${version%%.*}" -ge 11
./nsvsm-qemu -h | grep -q device-plane=

exec ./nsvsm-qemu -cpu EPYC-v4 \
    -machine q35,memory-backend=mem0,igvm-cfg=igvm0,accel=kvm,confidential-guest-support=cgs0,kernel-irqchip=split,device-plane=1 \
    -object memory-backend-memfd,size=512M,id=mem0,share=true,prealloc=false,reserve=false \
    -object igvm-cfg,id=igvm0,file=svsm.igvm \
    -object "sev-snp-guest,id=cgs0,cbitpos=,reduced-phys-bits=1,$GUEST" \
    -smp 2 -no-reboot -netdev user,id=vmnic,restrict=on -device e1000,netdev=vmnic,romfile= \
    -nographic -vga none -serial mon:stdio -serial null -serial null -serial null \
    -device isa-debug-exit,iobase=0xf4,iosize=0x04 "$@"
