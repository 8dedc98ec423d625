---
# With the names that they provide: Docker's containerd.io is a runc, and Proxmox's pve-qemu-kvm a QEMU.
vnpu_packages_installed: >-
  {{ vnpu_packages_found.stdout_lines | select('match', 'installed ') | join(',')
  | regex_findall('(?:(?:^|,)installed|,) ([^ ,]+)') }}
vnpu_packages_missing: "{{ vnpu_packages_names | reject('in', vnpu_packages_installed) }}"
vnpu_packages_has_crb: >-
  {{ ansible_facts.distribution in ['Rocky', 'AlmaLinux', 'CentOS'] and ansible_facts.distribution_major_version | int >= 9 }}
