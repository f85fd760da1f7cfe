#!/bin/sh
# In the shape of Kata Containers' line: measured direct boot, one NUMA node, and a daemon whose monitor listens on a
# descriptor. That socket is this script's standard input.
exec ./nsvsm-qemu -name sandbox-1 -uuid 0e2f1c7a-52b4-4d0b-8d1e-6a3f9c54b7d2 \
    -machine q35,accel=kvm,kernel_irqchip=split,confidential-guest-support=snp -cpu EPYC-Milan,pmu=off \
    -qmp unix:fd=3,server=on,wait=off -m 512M,slots=10,maxmem=64G \
    -device pci-bridge,bus=pcie.0,id=pci-bridge-0,chassis_nr=1,shpc=off,addr=2,io-reserve=4k,mem-reserve=1m,pref64-reserve=1m \
    -device virtio-scsi-pci,id=scsi0,disable-modern=false \
    -object sev-snp-guest,id=snp,cbitpos=51,reduced-phys-bits=1,kernel-hashes=on,policy=196608 \
    -object rng-random,id=rng0,filename=/dev/urandom -device virtio-rng-pci,rng=rng0 \
    -rtc base=utc,driftfix=slew,clock=host -global kvm-pit.lost_tick_policy=discard \
    -vga none -no-user-config -nodefaults -nographic --no-reboot -daemonize \
    -object memory-backend-ram,id=dimm1,size=512M -numa node,memdev=dimm1 \
    -bios AMDSEV.fd -pidfile pid -smp 1,cores=1,threads=1,sockets=240,maxcpus=240 "$@" 3<&0 </dev/null
