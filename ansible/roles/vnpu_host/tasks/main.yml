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
  loop_control:
    label: "{{ item.name }}"

- name: Install the packages
  ansible.builtin.include_role:
    name: vnpu.vnpu.vnpu_packages
  vars:
    vnpu_packages_names: "{{ vnpu_host_packages + vnpu_host_extra_packages + (['git'] if vnpu_host_from_git else []) }}"

- name: Install vnpu
  ansible.builtin.import_tasks: install.yml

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

- name: Install the units
  ansible.builtin.include_tasks: units.yml
  when: vnpu_host_units | bool

- name: Set the kernel's options for the IOMMU and huge pages
  ansible.builtin.include_role:
    name: vnpu.vnpu.vnpu_boot
  vars:
    vnpu_boot_name: host
    vnpu_boot_options: "{{ vnpu_host_kernel_options }}"
    vnpu_boot_reboot: "{{ vnpu_host_reboot }}"
