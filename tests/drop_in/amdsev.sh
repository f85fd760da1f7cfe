#!/bin/sh
# In the shape of AMD's launch script: OVMF in two flash devices, and room for more vCPUs and memory. It
# follows the link to QEMU before it starts it.
exec "$(readlink -e nsvsm-qemu)" -enable-kvm -cpu EPYC-v4 -machine q35 -smp 2,maxcpus=255 -m 512M,slots=5,maxmem=8704M -no-reboot \
    -drive if=pflash,format=raw,unit=0,file=OVMF_CODE.fd,readonly -drive if=pflash,format=raw,unit=1,file=guest.fd \
    -machine memory-encryption=sev0,vmport=off \
    -object memory-backend-memfd,id=ram1,size=512M,share=true,prealloc=false -machine memory-backend=ram1 \
    -object sev-snp-guest,id=sev0,cbitpos=51,reduced-phys-bits=1,certs-path=certs.bin \
    -nic none -nographic -monitor pty -monitor unix:monitor,server,nowait "$@"
