---
- name: Make the virtual environment
  ansible.builtin.command:
    argv: ["{{ vnpu_host_interpreter }}", -m, venv, "{{ vnpu_host_venv }}"]
    creates: "{{ vnpu_host_venv }}/bin/pip"

- name: Copy the wheel from the controller
  ansible.builtin.copy:
    src: "{{ vnpu_host_source }}"
    dest: "{{ vnpu_host_copies }}/"
    mode: "0644"
  when: vnpu_host_source_on_controller | bool
  register: vnpu_host_copied

- name: Clone the repository
  ansible.builtin.git:
    repo: "{{ vnpu_host_source | regex_replace('^git[+]', '') }}"
    version: "{{ vnpu_host_git_version }}"
    dest: "{{ vnpu_host_local_source }}"
  when: vnpu_host_from_git
  register: vnpu_host_cloned

# pip goes by the version alone for a wheel, and installs a folder every time. The content says when it must run.
- name: Take the source's checksums
  when: not vnpu_host_fetch_pending
  block:
    - name: Take the checksum of the wheel or the project file
      ansible.builtin.stat:
        path: "{{ vnpu_host_local_source }}{{ '' if vnpu_host_from_wheel else '/pyproject.toml' }}"
        follow: true
      register: vnpu_host_source_file

    - name: Refuse a source that is not there
      ansible.builtin.fail:
        msg: "{{ vnpu_host_source }} is neither a wheel nor vnpu's source on this host. Check vnpu_host_source."
      when: not vnpu_host_source_file.stat.exists

    - name: Take the checksums of the package's files
      ansible.builtin.find:
        paths: "{{ vnpu_host_local_source }}/vnpu"
        excludes: "*.pyc"
        recurse: true
        get_checksum: true
      when: not vnpu_host_from_wheel
      register: vnpu_host_source_files

- name: Read which source is installed
  ansible.builtin.slurp:
    src: "{{ vnpu_host_stamp }}"
  register: vnpu_host_stamped
  failed_when: false

- name: Install vnpu and its libraries
  ansible.builtin.command:
    argv: "{{ vnpu_host_pip + item + [vnpu_host_local_source] }}"
  loop: "{{ [[], ['--force-reinstall', '--no-deps']] if vnpu_host_from_wheel else [[]] }}"
  when: vnpu_host_outdated
  changed_when: true

- name: Record which source is installed
  ansible.builtin.copy:
    dest: "{{ vnpu_host_stamp }}"
    content: "{{ vnpu_host_digest }}\n"
    mode: "0644"

- name: Put the command on the PATH
  ansible.builtin.file:
    path: /usr/local/bin/vnpu
    src: "{{ vnpu_host_venv }}/bin/vnpu"
    state: link
    force: true
    follow: false
