---
- name: Gather the facts that the play has not
  ansible.builtin.setup:
    gather_subset: ["!all", processor]
  when: ansible_facts.processor is not defined or ansible_facts.os_family is not defined

- name: Check the variables
  ansible.builtin.assert:
    that: item.holds
    fail_msg: "{{ item.otherwise }}"
    quiet: true
  loop:
    # pip would take a bare word as a name on its index, where vnpu is not.
    - name: source
      holds: "{{ vnpu_host_from_wheel if vnpu_host_source_on_controller | bool else vnpu_host_from_git or vnpu_host_source is abs }}"
      otherwise: vnpu_host_source must be an absolute path on the host, a git URL, or a wheel on the controller.
    - name: huge pages
      holds: "{{ vnpu_host_huge_pages.items() | map('join', '=') | reject('match', '[0-9]+[KMG]=[0-9]+$') | length == 0 }}"
      otherwise: "vnpu_host_huge_pages maps sizes to counts. Write it like {2M: 1024, 1G: 8}."
    - name: packages
      holds: "{{ vnpu_host_packages is defined or ansible_facts.os_family in vnpu_host_family_packages }}"
      otherwise: vnpu_host_packages has no default for {{ ansible_facts.os_family }}. List QEMU, libvirt, podman and the rest.
  loop_control:
    label: "{{ item.name }}"

- name: Check the host
  ansible.builtin.import_tasks: check.yml

- name: Install the packages
  ansible.builtin.include_role:
    name: vnpu.vnpu.vnpu_packages
  vars:
    vnpu_packages_names: "{{ vnpu_host_base_packages + vnpu_host_extra_packages + (['git'] if vnpu_host_from_git else []) }}"

- name: Install vnpu
  ansible.builtin.import_tasks: install.yml

- name: Install the rules for AppArmor or SELinux
  ansible.builtin.command:
    argv: "{{ [vnpu_host_venv ~ '/bin/vnpu', 'install-rules', '--json'] + ['--dry-run'] * ansible_check_mode }}"
  check_mode: false
  register: vnpu_host_rules
  changed_when: vnpu_host_rules.rc == 0 and (vnpu_host_rules.stdout | from_json).changed
  when: not (ansible_check_mode and vnpu_host_outdated)

- name: Write the host's settings
  when: vnpu_host_settings is defined
  block:
    - name: Make the settings' folder
      ansible.builtin.file:
        path: /etc/vnpu
        state: directory
        mode: u+rwx

    - name: Write the settings
      ansible.builtin.copy:
        dest: /etc/vnpu/settings.yaml
        content: "{{ vnpu_host_settings | to_nice_yaml(indent=2) }}"
        mode: "0644"
        # Bad settings would stop every later command, and the restore at boot.
        validate: "{{ (vnpu_host_venv ~ '/bin/vnpu') | quote }} --settings %s nodeinfo"

- name: Install the units
  ansible.builtin.include_tasks: units.yml
  when: vnpu_host_units | bool

# libvirt backs a VM with a size of page only if that size has a mount.
- name: Mount the larger huge pages at boot
  ansible.builtin.blockinfile:
    path: /etc/fstab
    marker: "# {mark} huge pages, by Ansible's role vnpu.vnpu.vnpu_host"
    block: |
      {% for size in vnpu_host_mounted_sizes %}
      hugetlbfs /dev/hugepages{{ size }} hugetlbfs pagesize={{ size }},nofail,x-systemd.before={{ vnpu_host_libvirt }}.service 0 0
      {% endfor %}
    state: "{{ 'present' if vnpu_host_mounted_sizes else 'absent' }}"
    create: true
    mode: u+rw

- name: Set the kernel's options for the IOMMU and huge pages
  ansible.builtin.include_role:
    name: vnpu.vnpu.vnpu_boot
  vars:
    vnpu_boot_name: host
    vnpu_boot_options: "{{ vnpu_host_kernel_options }}"
    vnpu_boot_reboot: "{{ vnpu_host_reboot }}"
