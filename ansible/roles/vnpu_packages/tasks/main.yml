---
- name: Install with apt
  when: ansible_facts.pkg_mgr == 'apt' and vnpu_packages_names | length > 0
  block:
    # So that a machine that has them all needs no mirror, and check mode no python3-apt.
    - name: See which packages are there
      ansible.builtin.command:
        argv: "{{ ['dpkg-query', '--show', '--showformat=${db:Status-Status} ${Package}\n'] + vnpu_packages_names }}"
        expand_argument_vars: false
      check_mode: false
      register: vnpu_packages_found
      changed_when: false
      failed_when: vnpu_packages_found.rc > 1

    - name: Install the missing packages
      ansible.builtin.apt:
        name: "{{ vnpu_packages_names }}"
        install_recommends: false
        update_cache: true
      when: vnpu_packages_missing | length > 0 and not ansible_check_mode

    # apt cannot plan with lists that check mode may not update.
    - name: Name the packages that would be installed
      ansible.builtin.debug:
        msg: "{{ vnpu_packages_missing }}"
      when: vnpu_packages_missing | length > 0 and ansible_check_mode
      changed_when: true

- name: Install with another package manager
  ansible.builtin.package:
    name: "{{ vnpu_packages_names }}"
  when: ansible_facts.pkg_mgr != 'apt'
