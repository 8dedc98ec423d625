---
- name: Look at the host before anything is installed
  ansible.builtin.command:
    argv: "{{ item }}"
  loop:
    - ["{{ vnpu_host_interpreter }}", -c, "import sys; sys.exit(sys.version_info < (3, 11))"]
    - [cat, /proc/sys/user/max_user_namespaces]
    - [df, --block-size=1M, --output=avail, /usr]
    - [test, -d, "{{ vnpu_host_venv }}"]
  register: vnpu_host_looks
  check_mode: false
  changed_when: false
  failed_when: false

- name: Refuse a host on which vnpu cannot work
  ansible.builtin.assert:
    that: item.holds
    fail_msg: "{{ item.otherwise }}"
    quiet: true
  loop:
    # One that is not there yet may come with the packages.
    - name: Python
      holds: "{{ vnpu_host_looks.results[0].rc != 1 }}"
      otherwise: "{{ vnpu_host_interpreter }} is older than 3.11. Name a newer Python in vnpu_host_python."
    - name: user namespaces
      holds: "{{ vnpu_host_looks.results[1].stdout | int > 0 }}"
      otherwise: vnpu's sandbox needs user namespaces. Set the sysctl user.max_user_namespaces above 0.
    - name: disk
      holds: "{{ vnpu_host_looks.results[3].rc == 0 or vnpu_host_looks.results[2].stdout_lines | last | int >= 2000 }}"
      otherwise: The packages and vnpu need 2000 MiB where /usr lies. Make room there.
  loop_control:
    label: "{{ item.name }}"
