---
vnpu_host_is_jammy: "{{ ansible_facts.distribution_release == 'jammy' }}"
vnpu_host_is_el9: "{{ ansible_facts.os_family == 'RedHat' and ansible_facts.distribution_major_version == '9' }}"
# Their own python3 is too old.
vnpu_host_python_package: "{{ 'python3.11' if vnpu_host_is_jammy or vnpu_host_is_el9 else 'python3' }}"
vnpu_host_interpreter: "{{ vnpu_host_python | default('/usr/bin/' ~ vnpu_host_python_package) }}"
vnpu_host_family_packages:
  Debian:
    - "{{ ['qemu-system-arm', 'ipxe-qemu'] if ansible_facts.architecture == 'aarch64' else 'qemu-system-x86' }}"
    - "{{ 'qemu-efi-aarch64' if ansible_facts.architecture == 'aarch64' else 'ovmf' }}"
    - qemu-utils
    - libvirt-daemon-system
    - libvirt-daemon-driver-qemu
    - libvirt-clients
    - libvirt-dev
    - podman
    - runc
    - "{{ [] if vnpu_host_is_jammy else ['netavark', 'passt'] }}"
    - iptables
    - dnsmasq-base
    - slirp4netns
    - fuse-overlayfs
    - uidmap
    - bubblewrap
    - libseccomp2
    - squashfs-tools
    - xorriso
    - libstdc++6
    - "{{ vnpu_host_python_package }}-venv"
    - "{{ vnpu_host_python_package }}-dev"
    - gcc
    - libc6-dev
    - pkg-config
  RedHat:
    - qemu-kvm
    - qemu-img
    - libvirt-daemon-kvm
    - libvirt-client
    - libvirt-devel
    - podman
    - bubblewrap
    - libseccomp
    - squashfs-tools
    - xorriso
    - "{{ vnpu_host_python_package }}-devel"
    - gcc
    - pkgconf-pkg-config
# Not the default of vnpu_host_packages, which Ansible would evaluate before the role has gathered its facts.
vnpu_host_base_packages: "{{ vnpu_host_packages | default(vnpu_host_family_packages.get(ansible_facts.os_family)) | flatten }}"
vnpu_host_libvirt: "{{ 'virtqemud' if ansible_facts.os_family == 'RedHat' else 'libvirtd' }}"

vnpu_host_from_wheel: "{{ vnpu_host_source.endswith('.whl') }}"
vnpu_host_from_git: "{{ not vnpu_host_from_wheel and vnpu_host_source is match('[a-z+]+://|[^/]+@[^/]+:') }}"
vnpu_host_copies: "{{ vnpu_host_venv }}/source"
vnpu_host_local_source: >-
  {{ vnpu_host_copies ~ '/git' if vnpu_host_from_git
  else vnpu_host_copies ~ '/' ~ vnpu_host_source | basename if vnpu_host_source_on_controller | bool
  else vnpu_host_source }}

vnpu_host_iommu_options:
  x86_64: "{{ (['intel_iommu=on'] if 'GenuineIntel' in ansible_facts.processor else []) + ['iommu=pt'] }}"
  aarch64: [iommu.passthrough=1]
vnpu_host_kernel_options: >-
  {%- set options = [] + (vnpu_host_iommu_options.get(ansible_facts.architecture, []) if vnpu_host_iommu | bool else []) -%}
  {%- for size, count in vnpu_host_huge_pages | dictsort -%}
  {%- set _ = options.append('hugepagesz=' ~ size ~ ' hugepages=' ~ count) -%}
  {%- endfor -%}
  {{ options }}
# systemd mounts the default size by itself.
vnpu_host_mounted_sizes: "{{ vnpu_host_huge_pages | reject('in', ['2M', '2048K']) | sort }}"

vnpu_host_stamp: "{{ vnpu_host_venv }}/source-digest"
# Check mode fetches nothing, so the source may be missing or old. The fetch's own result then speaks for it.
vnpu_host_fetch_pending: "{{ ansible_check_mode and (vnpu_host_copied is changed or vnpu_host_cloned is changed) }}"
vnpu_host_digest: >-
  {{ 'unknown' if vnpu_host_fetch_pending
  else (vnpu_host_source_files.files | map(attribute='checksum') | sort + [vnpu_host_source_file.stat.checksum]
  if not vnpu_host_from_wheel else [vnpu_host_source_file.stat.checksum]) | join | hash('sha256') }}
vnpu_host_outdated: "{{ vnpu_host_stamped.content | default('') | b64decode | trim != vnpu_host_digest }}"
vnpu_host_pip: "{{ [vnpu_host_venv ~ '/bin/python', '-m', 'pip', 'install', '--quiet'] + vnpu_host_pip_arguments }}"
