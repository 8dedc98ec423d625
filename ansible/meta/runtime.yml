---
requires_ansible: ">=2.16.0"
action_groups:
  vnpu: [card, facts, slice, snapshot, spec, vfs, vm]
