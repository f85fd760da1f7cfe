#!/bin/sh
# In the shape of libvirt's line: JSON, flash from block nodes, a sandbox, and a VM that waits for its monitor. That
# listens on this script's standard input. As for a domain that names no model, the CPU is qemu64.
exec ./nsvsm-qemu -name guest=snp,debug-threads=on -S \
    -blockdev '{"driver":"file","filename":"OVMF.fd","node-name":"flash-storage","auto-read-only":true,"discard":"unmap"}' \
    -blockdev '{"node-name":"flash-format","read-only":true,"driver":"raw","file":"flash-storage"}' \
    -machine pc-q35-11.0,usb=off,dump-guest-core=off,memory-backend=pc.ram,confidential-guest-support=lsec0,pflash0=flash-format,hpet=off,acpi=on \
    -accel kvm -cpu qemu64 -m size=524288k -object '{"qom-type":"memory-backend-ram","id":"pc.ram","size":536870912}' \
    -overcommit mem-lock=off -smp 1,sockets=1,dies=1,clusters=1,cores=1,threads=1 -display none -no-user-config -nodefaults \
    -chardev socket,id=charmonitor,fd=7,server=on,wait=off -mon chardev=charmonitor,id=monitor,mode=control \
    -rtc base=utc -no-shutdown -boot strict=on \
    -device '{"driver":"pcie-root-port","port":8,"chassis":1,"id":"pci.1","bus":"pcie.0","addr":"0x2"}' \
    -global ICH9-LPC.noreboot=off -watchdog-action reset \
    -object '{"qom-type":"sev-snp-guest","id":"lsec0","cbitpos":51,"reduced-phys-bits":1,"policy":196864,"vcek-disabled":false}' \
    -sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny -msg timestamp=on "$@" 7<&0 </dev/null
