---
# As one archive, since copying its hundreds of files one by one takes minutes.
- name: Pack the package
  ansible.builtin.command: # noqa: command-instead-of-module (ansible-core only unpacks)
    argv: [tar, --create, --gzip, --file, "{{ vnpu_guest_workshop.path }}/package.tgz", --directory, "{{ vnpu_guest_folder }}", .]
  delegate_to: "{{ vnpu_guest_from }}"
  become: false
  changed_when: false

- name: Read the archive
  ansible.builtin.slurp:
    src: "{{ vnpu_guest_workshop.path }}/package.tgz"
  delegate_to: "{{ vnpu_guest_from }}"
  become: false
  no_log: true # Megabytes of base64.
  register: vnpu_guest_archive

- name: Make a temporary folder in the guest
  ansible.builtin.tempfile:
    state: directory
    prefix: vnpu-guest-
  changed_when: false
  register: vnpu_guest_landing

- name: Install from the temporary folder
  block:
    - name: Unpack the package
      ansible.builtin.shell:
        cmd: base64 --decode > package.tgz && tar --extract --gzip --no-same-owner --file package.tgz
        chdir: "{{ vnpu_guest_landing.path }}"
        stdin: "{{ vnpu_guest_archive.content }}"
      no_log: true
      changed_when: false

    - name: Run the installer
      ansible.builtin.command:
        argv: [sh, "{{ vnpu_guest_landing.path }}/install.sh"]
      changed_when: true
  always:
    - name: Remove the temporary folder in the guest
      ansible.builtin.file:
        path: "{{ vnpu_guest_landing.path }}"
        state: absent
      diff: false
      changed_when: false
