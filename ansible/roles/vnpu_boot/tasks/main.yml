---
- name: Find the boot loader's tool
  ansible.builtin.find:
    paths: /usr/sbin
    patterns: [update-grub, grubby]
    file_type: any
  register: vnpu_boot_tools

- name: Read the options that were set before
  ansible.builtin.slurp:
    src: "{{ vnpu_boot_record }}"
  register: vnpu_boot_recorded
  failed_when: false

- name: Configure the boot loader
  ansible.builtin.include_tasks: loader.yml
  when: vnpu_boot_loader != '' and (vnpu_boot_options + vnpu_boot_previous) | length > 0

- name: Read the running kernel's options
  ansible.builtin.slurp:
    src: /proc/cmdline
  register: vnpu_boot_cmdline

- name: Note whether a reboot is needed
  ansible.builtin.set_fact:
    vnpu_boot_reboot_needed: "{{ (vnpu_boot_missing + vnpu_boot_lingering) | length > 0 }}"

- name: Say that a reboot is needed
  ansible.builtin.debug:
    msg: >-
      A reboot is needed, for the kernel
      {{- ' to get: ' ~ vnpu_boot_missing | join(' ') if vnpu_boot_missing else '' }}
      {{- ', and' if vnpu_boot_missing and vnpu_boot_lingering else '' }}
      {{- ' to lose: ' ~ vnpu_boot_lingering | join(' ') if vnpu_boot_lingering else '' }}.
      {{- '' if vnpu_boot_loader else ' There is neither update-grub nor grubby, so first set that yourself.' }}
  when: vnpu_boot_reboot_needed

- name: Reboot, as asked
  when: vnpu_boot_reboot_needed and vnpu_boot_reboot | bool and vnpu_boot_loader != ''
  block:
    - name: Reboot
      ansible.builtin.reboot:

    - name: Read the new kernel's options
      ansible.builtin.slurp:
        src: /proc/cmdline
      register: vnpu_boot_cmdline

    # Or else every run would reboot again, and say nothing of why.
    - name: Check that the options took effect
      ansible.builtin.assert:
        that: ansible_check_mode or vnpu_boot_missing | length == 0
        fail_msg: The kernel still lacks {{ vnpu_boot_missing | join(' ') }}. Check which boot loader starts it.
        quiet: true

    - name: Note that no reboot is needed any more
      ansible.builtin.set_fact:
        vnpu_boot_reboot_needed: "{{ ansible_check_mode }}"
