---
- name: Gather the facts that the play has not
  ansible.builtin.setup:
    gather_subset: ["!all"]
  when: ansible_facts.pkg_mgr is not defined or ansible_facts.architecture is not defined

- name: Install the packages
  ansible.builtin.include_role:
    name: vnpu.vnpu.vnpu_packages
  vars:
    vnpu_packages_names: "{{ vnpu_guest_packages + (['podman'] if vnpu_guest_containers | bool else []) }}"

- name: Install the guest package
  ansible.builtin.import_tasks: package.yml

- name: See whether systemd is running
  ansible.builtin.stat:
    path: /run/systemd/system
  register: vnpu_guest_systemd

- name: Start the agent
  ansible.builtin.systemd_service:
    name: vnpu-agent.service
    state: started
    daemon_reload: "{{ vnpu_guest_outdated }}"
  when: vnpu_guest_systemd.stat.exists and not (ansible_check_mode and vnpu_guest_outdated)

# QEMU's IOMMU is Intel's, whoever made the CPU.
- name: Set the kernel's option for interrupts
  ansible.builtin.include_role:
    name: vnpu.vnpu.vnpu_boot
  vars:
    vnpu_boot_name: guest
    vnpu_boot_options: "{{ ['intel_iommu=on'] if vnpu_guest_iommu | bool and ansible_facts.architecture == 'x86_64' else [] }}"
    vnpu_boot_reboot: "{{ vnpu_guest_reboot }}"
