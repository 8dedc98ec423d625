"""The machine: sysfs, cgroups, systemd, processes and signals."""
