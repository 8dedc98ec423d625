#!/bin/sh
# mmdebstrap's last hook: makes the installed tree in $1 bootable, and trims it.
set -eu
root=$1
cd "$root"  # Without root, the folder that vnpu was started in may be closed to this process.

cat > "$root/etc/inittab" <<'END'
::once:/etc/init.sh
::shutdown:/usr/bin/busybox kill -9 -1
::shutdown:/usr/bin/busybox umount -a -r
END
chmod 755 "$root/etc/init.sh"
ln -sf /usr/bin/busybox "$root/sbin/init"
# The guest agent calls this, with -P or -r among the arguments.
cat > "$root/sbin/shutdown" <<'END'
#!/bin/sh
case " $* " in *" -r "*) exec busybox reboot ;; *) exec busybox poweroff ;; esac
END
chmod 755 "$root/sbin/shutdown"
echo vnpu-guest > "$root/etc/hostname"
echo '127.0.0.1 localhost' > "$root/etc/hosts"
: > "$root/etc/resolv.conf"
printf '[storage]\ndriver = "overlay"\nrunroot = "/run/containers/storage"\ngraphroot = "/var/lib/containers/storage"\n' \
    > "$root/etc/containers/storage.conf"

version=$(ls "$root/lib/modules")
modules=$root/lib/modules/$version/kernel
find "$modules/drivers" -mindepth 1 -maxdepth 1 \
    ! -name block ! -name char ! -name vfio ! -name virtio ! -name net -exec rm -r {} +
find "$modules/drivers/net" -mindepth 1 -maxdepth 1 -type d -exec rm -r {} +
rm -rf "$modules/sound" "$root/var/lib/apt/lists" "$root/var/cache/apt"
chroot "$root" depmod "$version"
chroot "$root" mktirfs -o /boot/initrd -m no -M no --include-modules=virtio_pci,virtio_blk,crc32c_generic,ext4 "$version"

mv "$root/boot/vmlinuz-$version" "$root/boot/kernel"
rm -f "$root"/boot/initrd.img-*
