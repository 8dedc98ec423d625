---
vnpu_guest_from: localhost
vnpu_guest_executable: vnpu
vnpu_guest_packages: [python3, python3-numpy, qemu-guest-agent, kmod, tar, gzip]
vnpu_guest_containers: true
vnpu_guest_iommu: true
vnpu_guest_reboot: false
