---
# What the four playbooks share. Each gives vnpu_spec, the card's name in vnpu_card_name, and its inputs in vnpu_needs.
- name: Check the variables
  ansible.builtin.validate_argument_spec:
    argument_spec:
      vnpu_state: {type: str, choices: [present, absent]}
      vnpu_remove_all_storage: {type: bool}
      vnpu_emulated:
        type: dict
        options:
          cpus: {type: list, required: true}
          memory: {type: str, required: true}
          policy: {type: str}
          max_instances: {type: int}
          sandbox: {type: bool}
          engine: {type: raw}

- name: Check that the playbook has its inputs
  ansible.builtin.assert:
    that: vnpu_lacking | length == 0
    fail_msg: This playbook needs {{ vnpu_lacking | join(' and ') }}. docs/ansible.md has an example.
    quiet: true
  vars:
    vnpu_lacking: "{{ vnpu_needs | reject('in', query('ansible.builtin.varnames', '^vnpu_')) }}"

- name: Make the emulated card
  vnpu.vnpu.card:
    name: "{{ vnpu_card_name }}"
    cpus: "{{ vnpu_emulated.cpus }}"
    memory: "{{ vnpu_emulated.memory }}"
    policy: "{{ vnpu_emulated.policy | default(omit) }}"
    max_instances: "{{ vnpu_emulated.max_instances | default(omit) }}"
    sandbox: "{{ vnpu_emulated.sandbox | default(omit) }}"
    engine: "{{ vnpu_emulated.engine | default(omit) }}"
  when: vnpu_emulated is defined and vnpu_state | default('present') == 'present'
  register: vnpu_card_result

- name: Make the host match the spec
  vnpu.vnpu.spec:
    definition: "{{ vnpu_spec | combine({'cards': [planned_card]} if card_is_only_planned else {}) }}"
    chdir: "{{ vnpu_chdir | default(omit) }}"
    state: "{{ vnpu_state | default('present') }}"
    prune: true
    remove_all_storage: "{{ vnpu_remove_all_storage | default(false) }}"
  vars:
    # The card outlives each spec, so it is in none. In check mode, though, the slices must be planned together with it.
    card_is_only_planned: "{{ ansible_check_mode and vnpu_card_result is changed }}"
    planned_card:
      name: "{{ vnpu_card_name }}"
      policy: "{{ vnpu_emulated.policy | default(none) }}"
      max_instances: "{{ vnpu_emulated.max_instances | default(none) }}"
      emulated:
        cpus: "{{ [vnpu_emulated.cpus] | flatten | join(',') }}"
        memory: "{{ vnpu_emulated.memory }}"
        sandbox: "{{ vnpu_emulated.sandbox | default(none) }}"
        engine: "{{ vnpu_emulated.engine | default(none) }}"
