---
# Only a package's digest says whether the guest is up to date, so check mode too writes one, in a temporary folder.
- name: Make a temporary folder where the package comes from
  ansible.builtin.tempfile:
    state: directory
    prefix: vnpu-guest-
  delegate_to: "{{ vnpu_guest_from }}"
  become: false
  check_mode: false
  changed_when: false
  register: vnpu_guest_workshop

- name: Bring the guest up to date
  block:
    - name: Write the package
      ansible.builtin.command:
        argv: ["{{ vnpu_guest_executable }}", guest-package, "{{ vnpu_guest_folder }}"]
      delegate_to: "{{ vnpu_guest_from }}"
      become: false
      check_mode: false
      changed_when: false
      when: vnpu_guest_package is not defined

    - name: Read the package's digest
      ansible.builtin.slurp:
        src: "{{ vnpu_guest_folder }}/digest"
      delegate_to: "{{ vnpu_guest_from }}"
      become: false
      register: vnpu_guest_offered

    - name: Read the installed digest
      ansible.builtin.slurp:
        src: /opt/vnpu/digest
      register: vnpu_guest_installed
      failed_when: false

    - name: Say that the package would be installed
      ansible.builtin.debug:
        msg: The guest package {{ vnpu_guest_offered.content | b64decode | trim }} would be installed.
      changed_when: true
      when: vnpu_guest_outdated and ansible_check_mode

    - name: Carry the package over, and install it
      ansible.builtin.include_tasks: install.yml
      when: vnpu_guest_outdated and not ansible_check_mode
  always:
    - name: Remove the temporary folder
      ansible.builtin.file:
        path: "{{ vnpu_guest_workshop.path }}"
        state: absent
      delegate_to: "{{ vnpu_guest_from }}"
      become: false
      check_mode: false
      diff: false
      changed_when: false
