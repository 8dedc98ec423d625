---
- name: Give a slice to a VM
  hosts: "{{ vnpu_target | default('vnpu_hosts') }}"
  gather_facts: false
  module_defaults:
    group/vnpu.vnpu.vnpu: "{{ vnpu_options | default({}) }}"
  vars:
    vnpu_needs: [vnpu_vm, vnpu_slice]
    vnpu_card_name: "{{ vnpu_card | default('npu0') }}"
    vnpu_vm_slice:
      name: "{{ vnpu_vm.name }}"
      card: "{{ vnpu_card_name }}"
    vnpu_spec:
      name: "{{ vnpu_name | default(vnpu_vm.name) }}"
      vms:
        - "{{ vnpu_vm | combine({'slices': [vnpu_vm_slice | combine(vnpu_slice)]}) }}"
  tasks:
    - name: Apply the spec
      ansible.builtin.import_tasks: tasks/apply.yml
