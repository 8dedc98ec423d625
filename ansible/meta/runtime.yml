---
requires_ansible: ">=2.16.0"
action_groups:
  vnpu: [card, drain, facts, slice, snapshot, spec, vfs, vm]
