---
- name: Give a whole card to a VM, whose guest cuts it for containers
  hosts: "{{ vnpu_target | default('vnpu_hosts') }}"
  gather_facts: false
  module_defaults:
    group/vnpu.vnpu.vnpu: "{{ vnpu_options | default({}) }}"
  vars:
    vnpu_needs: [vnpu_vm, vnpu_containers]
    vnpu_card_name: "{{ vnpu_card | default('npu0') }}"
    vnpu_vm_parts:
      slices:
        - name: "{{ vnpu_vm.name }}"
          card: "{{ vnpu_card_name }}"
          via: passthrough
      containers: "{{ vnpu_containers | map('combine', {'slice': {'from': vnpu_vm.name}}, recursive=true) }}"
    vnpu_spec:
      name: "{{ vnpu_name | default(vnpu_vm.name) }}"
      vms:
        - "{{ vnpu_vm | combine(vnpu_vm_parts) }}"
  tasks:
    - name: Apply the spec
      ansible.builtin.import_tasks: tasks/apply.yml
