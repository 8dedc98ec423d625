---
- name: Give a slice to each container
  hosts: "{{ vnpu_target | default('vnpu_hosts') }}"
  gather_facts: false
  module_defaults:
    group/vnpu.vnpu.vnpu: "{{ vnpu_options | default({}) }}"
  vars:
    vnpu_needs: [vnpu_containers]
    vnpu_card_name: "{{ vnpu_card | default('npu0') }}"
    vnpu_spec:
      name: "{{ vnpu_name | default('vnpu.vnpu.container') }}"
      containers: >-
        {%- set placed = [] -%}
        {%- for container in vnpu_containers -%}
        {%- set _ = placed.append(container | combine({'slice': {'card': vnpu_card_name} | combine(container.slice)})) -%}
        {%- endfor -%}
        {{ placed }}
  tasks:
    - name: Apply the spec
      ansible.builtin.import_tasks: tasks/apply.yml
