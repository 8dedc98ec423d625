---
vnpu_boot_reboot: false
