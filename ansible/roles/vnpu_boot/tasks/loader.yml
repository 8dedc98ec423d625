---
- name: Make the folders
  ansible.builtin.file:
    path: "{{ item }}"
    state: directory
    mode: u+rwx
  loop: "{{ ['/etc/vnpu'] + (['/etc/default/grub.d'] if vnpu_boot_loader == 'update-grub' else []) }}"

- name: Add the options to GRUB's own
  ansible.builtin.copy:
    dest: /etc/default/grub.d/vnpu-{{ vnpu_boot_name }}.cfg
    content: |
      # Written by Ansible's role vnpu.vnpu.vnpu_boot.
      GRUB_CMDLINE_LINUX="$GRUB_CMDLINE_LINUX "{{ vnpu_boot_options | join(' ') | quote }}
    mode: "0644"
  when: vnpu_boot_loader == 'update-grub'
  register: vnpu_boot_drop_in

# Not a handler: it must come before the reboot, and be tried again by the next run if it fails.
- name: Update the boot entries
  ansible.builtin.command:
    argv: "{{ ['/usr/sbin/' ~ vnpu_boot_loader] + (vnpu_boot_grubby_arguments if vnpu_boot_loader == 'grubby' else []) }}"
  vars:
    vnpu_boot_grubby_arguments:
      - --update-kernel=ALL
      - --remove-args={{ vnpu_boot_previous | join(' ') }}
      - --args={{ vnpu_boot_options | join(' ') }}
  when: vnpu_boot_drop_in is changed or vnpu_boot_options != vnpu_boot_previous
  changed_when: true

- name: Record the options
  ansible.builtin.copy:
    dest: "{{ vnpu_boot_record }}"
    content: "{{ vnpu_boot_options | to_json }}\n"
    mode: "0644"
