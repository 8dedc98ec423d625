---
requires_ansible: ">=2.19.0"
action_groups:
  vnpu: [card, facts, slice, spec, vfs]
