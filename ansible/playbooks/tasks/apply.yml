---
# What the four playbooks share. Each gives vnpu_spec, and the card's name in vnpu_card_name.
- name: Make the emulated card
  vnpu.vnpu.card:
    name: "{{ vnpu_card_name }}"
    cpus: "{{ vnpu_emulated.cpus }}"
    memory: "{{ vnpu_emulated.memory }}"
    policy: "{{ vnpu_emulated.policy | default(omit) }}"
    engine: "{{ vnpu_emulated.engine | default(omit) }}"
  when: vnpu_emulated is defined and vnpu_state | default('present') == 'present'
  register: vnpu_card_result

- name: Make the host match the spec
  vnpu.vnpu.spec:
    definition: "{{ vnpu_spec | combine({'cards': [planned_card]} if card_is_only_planned else {}) }}"
    chdir: "{{ vnpu_chdir | default(omit) }}"
    state: "{{ vnpu_state | default('present') }}"
    prune: true
  vars:
    # The card outlives each spec, so it is in none. In check mode, though, the slices must be planned together with it.
    card_is_only_planned: "{{ ansible_check_mode and vnpu_card_result is changed }}"
    planned_card:
      name: "{{ vnpu_card_name }}"
      policy: "{{ vnpu_emulated.policy | default(none) }}"
      emulated:
        cpus: "{{ vnpu_emulated.cpus }}"
        memory: "{{ vnpu_emulated.memory }}"
        engine: "{{ vnpu_emulated.engine | default(none) }}"
