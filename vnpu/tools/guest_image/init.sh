#!/bin/sh
# All that the test guest starts. systemd would add a third to a boot without KVM.
export PATH=/usr/local/bin:/usr/sbin:/usr/bin
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mountpoint -q /dev || mount -t devtmpfs devtmpfs /dev
mkdir -p /dev/pts /dev/shm
mount -t devpts devpts /dev/pts
mount -t tmpfs tmpfs /dev/shm
mount -t tmpfs -o mode=755 tmpfs /run
mount -t tmpfs tmpfs /tmp
mount -o remount,rw /
ln -s /proc/self/fd /dev/fd
busybox ip link set lo up
modprobe --all virtio_console virtio_rng virtio_balloon loop overlay squashfs

[ ! -x /usr/local/bin/vnpu ] || vnpu agent-start
until port=$(grep -lx org.qemu.guest_agent.0 /sys/class/virtio-ports/*/name); do
    sleep 0.2
done
exec qemu-ga --statedir /run --path "/dev/$(basename "$(dirname "$port")")"
