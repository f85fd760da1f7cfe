#!/bin/sh
# Makes /disk, a Debian system whose root is encrypted: make-disk.sh VERSION PASSPHRASE
#
# It runs as root of a user namespace, in a tree of unpacked packages that also has our driver's. /system is the tree that
# becomes the root. What it does for the vTPM is what docs/guide/encrypted-disk.md tells its reader to do.
set -eu
version=$1
passphrase=$2
release=$(ls /usr/lib/modules)
uuid=6e73766d-0000-4000-8000-000000000001

# What the packages' own scripts would have done.
ln -s mawk /usr/bin/awk
systemd-sysusers
ldconfig
ldconfig -r /system
depmod "$release"

dkms install -k "$release" "nested-svsm/$version"

echo "root UUID=$uuid none tpm2-device=auto,tpm2-measure-pcr=yes" >/etc/crypttab
mkdir -p /etc/systemd/system/systemd-cryptsetup@.service.d
printf '[Service]\nEnvironment=SYSTEMD_FORCE_MEASURE=1\n' >/etc/systemd/system/systemd-cryptsetup@.service.d/measure.conf
cat >/etc/dracut.conf.d/tpm.conf <<END
add_dracutmodules+=" systemd-cryptsetup tpm2-tss "
install_items+=" /etc/crypttab /etc/systemd/system/systemd-cryptsetup@.service.d/measure.conf "
END

# Each program and each device costs an emulated CPU much time. So the initramfs loses the units that this machine can do
# without, and udev looks only at disks.
units=/lean/etc/systemd/system
mkdir -p $units/systemd-udev-trigger.service.d
for unit in dracut-cmdline dracut-cmdline-ask dracut-initqueue initrd-udevadm-cleanup-db kmod-static-nodes modprobe@ \
    systemd-sysctl systemd-tmpfiles-setup systemd-tmpfiles-setup-dev systemd-tmpfiles-setup-dev-early; do
    ln -s /dev/null "$units/$unit.service"
done
printf '[Service]\nExecStart=\nExecStart=modprobe virtio_blk\n' >$units/systemd-udev-trigger.service.d/disks.conf
# Only then does systemd's journal say why the TPM kept a key.
mkdir $units/systemd-cryptsetup@.service.d
printf '[Service]\nEnvironment=SYSTEMD_LOG_LEVEL=debug\n' >$units/systemd-cryptsetup@.service.d/debug.conf
dracut --quiet --no-hostonly --no-early-microcode --lz4 --include /lean / --drivers virtio_blk \
    --modules "systemd systemd-initrd dracut-systemd kernel-modules base" /initrd "$release"

# The unlocked system runs the script that is on its second disk, and powers off.
cat >/system/init <<'END'
#!/bin/sh
export PATH=/usr/bin:/usr/sbin
tr -d '\000' </dev/vdb | sh -e
exec poweroff -ff
END
chmod +x /system/init
rm -r /system/usr/share

cat >/grub.cfg <<END
linux /vmlinuz root=/dev/mapper/root console=ttyS0 rd.shell=0 rd.emergency=poweroff systemd.import_credentials=no \
module_blacklist=efivarfs ro init=/init quiet panic=-1 no_timer_check pci=lastbus=0 cryptomgr.notests fsck.mode=skip
initrd /initrd
boot
END
mkfs.vfat -C /esp $((64 << 10))
mmd -i /esp ::EFI ::EFI/BOOT ::EFI/debian
mcopy -i /esp /usr/lib/shim/shimx64.efi.signed ::EFI/BOOT/BOOTX64.EFI
mcopy -i /esp /usr/lib/grub/x86_64-efi-signed/grubx64.efi.signed ::EFI/BOOT/grubx64.efi
mcopy -i /esp /grub.cfg ::EFI/debian
mcopy -i /esp "/boot/vmlinuz-$release" ::vmlinuz
mcopy -i /esp /initrd ::initrd

mke2fs -q -t ext4 -O ^has_journal -b 4096 -d /system /root.img 112M
truncate -s +8M /root.img
printf %s "$passphrase" | cryptsetup reencrypt -q --encrypt --reduce-device-size 8M --disable-locks --resilience none \
    --pbkdf pbkdf2 --pbkdf-force-iterations 1000 --uuid $uuid --key-file - /root.img

truncate -s 186M /disk
printf 'label: gpt\nstart=1MiB, size=64MiB, type=uefi\nsize=120MiB, type=linux\n' | sfdisk -q /disk
dd if=/esp of=/disk bs=1M seek=1 conv=notrunc,sparse status=none
dd if=/root.img of=/disk bs=1M seek=65 conv=notrunc,sparse status=none
