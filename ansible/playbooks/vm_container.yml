---
- name: Give slices to a VM, whose guest hands each to a container
  hosts: "{{ vnpu_target | default('vnpu_hosts') }}"
  gather_facts: false
  module_defaults:
    group/vnpu.vnpu.vnpu: "{{ vnpu_options | default({}) }}"
  vars:
    vnpu_needs: [vnpu_vm, vnpu_containers]
    vnpu_card_name: "{{ vnpu_card | default('npu0') }}"
    vnpu_vm_parts: >-
      {%- set parts = {'slices': [], 'containers': []} -%}
      {%- for container in vnpu_containers -%}
      {%- set cut = {'name': vnpu_vm.name ~ '-' ~ container.name, 'card': vnpu_card_name} | combine(container.slice) -%}
      {%- set _ = parts.slices.append(cut) -%}
      {%- set _ = parts.containers.append(container | combine({'slice': {'from': cut.name}})) -%}
      {%- endfor -%}
      {{ parts }}
    vnpu_spec:
      name: "{{ vnpu_name | default(vnpu_vm.name) }}"
      vms:
        - "{{ vnpu_vm | combine(vnpu_vm_parts) }}"
  tasks:
    - name: Apply the spec
      ansible.builtin.import_tasks: tasks/apply.yml
