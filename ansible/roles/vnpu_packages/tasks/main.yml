---
- name: Gather the facts that the play has not
  ansible.builtin.setup:
    gather_subset: ["!all"]
  when: ansible_facts.pkg_mgr is not defined or ansible_facts.distribution is not defined

- name: Install with apt
  when: ansible_facts.pkg_mgr == 'apt' and vnpu_packages_names | length > 0
  block:
    # So that a machine that has them all needs no mirror, and check mode no python3-apt.
    - name: See which packages are there
      ansible.builtin.command:
        argv: [dpkg-query, --show, "--showformat=${db:Status-Status} ${Package}, ${Provides}\n"]
        expand_argument_vars: false
      check_mode: false
      register: vnpu_packages_found
      changed_when: false

    - name: Install the missing packages
      ansible.builtin.apt:
        name: "{{ vnpu_packages_missing }}"
        install_recommends: false
        fail_on_autoremove: true  # apt's --no-remove.
        update_cache: true
      when: vnpu_packages_missing | length > 0 and not ansible_check_mode

    # apt cannot plan with lists that check mode may not update.
    - name: Name the packages that would be installed
      ansible.builtin.debug:
        msg: "{{ vnpu_packages_missing }}"
      when: vnpu_packages_missing | length > 0 and ansible_check_mode
      changed_when: true

# Red Hat's kin keep libvirt-devel in a repository that is off. dnf removes nothing without allowerasing.
- name: Install with dnf, and its builders' repository
  ansible.builtin.dnf:
    name: "{{ vnpu_packages_names }}"
    enablerepo: crb
  when: vnpu_packages_has_crb

- name: Install with another package manager
  ansible.builtin.package:
    name: "{{ vnpu_packages_names }}"
  when: ansible_facts.pkg_mgr != 'apt' and not vnpu_packages_has_crb
