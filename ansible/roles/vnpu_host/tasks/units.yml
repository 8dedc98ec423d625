---
- name: Say that the units would be checked
  ansible.builtin.debug:
    msg: The units come from the vnpu that is yet to be installed.
  when: ansible_check_mode and vnpu_host_outdated

- name: Install and enable the units
  when: not (ansible_check_mode and vnpu_host_outdated)
  block:
    # With --folder it needs no running systemd, so that an image can be prepared too.
    - name: Write the units
      ansible.builtin.command:
        argv: "{{ [vnpu_host_venv ~ '/bin/vnpu', 'install-units', '--json', '--folder=/etc/systemd/system'] + ['--dry-run'] * ansible_check_mode }}"
      check_mode: false
      register: vnpu_host_written
      changed_when: vnpu_host_written.rc == 0 and (vnpu_host_written.stdout | from_json).changed

    - name: See whether systemd is running
      ansible.builtin.stat:
        path: /run/systemd/system
      register: vnpu_host_systemd

    - name: Enable the units, and start them
      ansible.builtin.systemd_service:
        name: "{{ item.unit }}"
        enabled: true
        state: "{{ item.state | default(omit) if vnpu_host_systemd.stat.exists else omit }}"
        daemon_reload: "{{ vnpu_host_systemd.stat.exists and vnpu_host_written is changed }}"
      loop:
        - unit: vnpu-restore.service
          state: started
        # The watcher alone keeps running, and so has the old code until it is restarted.
        - unit: vnpu-watch.service
          state: "{{ 'restarted' if vnpu_host_outdated or vnpu_host_written is changed else 'started' }}"
        # The daemon exits when it is idle, so starting it would be a change at every run. Its socket starts it.
        - unit: "{{ vnpu_host_libvirt }}.service"
        - unit: "{{ vnpu_host_libvirt }}.socket"
          state: started
      loop_control:
        label: "{{ item.unit }}"
      when: not (ansible_check_mode and vnpu_host_written is changed)
