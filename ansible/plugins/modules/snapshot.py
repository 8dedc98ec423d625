"""The module vnpu.vnpu.snapshot."""

from ansible.module_utils.basic import AnsibleModule
from ansible_collections.vnpu.vnpu.plugins.module_utils.command import COMMON_OPTIONS, Vnpu
from ansible_collections.vnpu.vnpu.plugins.module_utils.result import finish

DOCUMENTATION = r"""
module: snapshot
short_description: Take, delete or go back to a VM's snapshot
description:
  - A snapshot of a running VM has its memory too. Its programs see one slow call.
author: The vnpu project
extends_documentation_fragment: [vnpu.vnpu.common, vnpu.vnpu.common.changes]
options:
  vm:
    description: The VM's name.
    type: str
    required: true
  name:
    description: The snapshot's name.
    type: str
    required: true
  state:
    description: V(reverted) always changes the VM, which loses all that it has done since.
    type: str
    choices: [present, absent, reverted]
    default: present
"""

EXAMPLES = r"""
- name: Keep a way back
  vnpu.vnpu.snapshot:
    vm: infer
    name: before-upgrade
"""

RETURN = r"""
changes:
  description: What changed, or would. Each entry has C(action), C(kind) and C(name).
  returned: success
  type: list
  elements: dict
"""

COMMANDS = {"present": "snapshot-create", "absent": "snapshot-delete", "reverted": "snapshot-revert"}


def main() -> None:
    options: dict[str, dict[str, object]] = {key: {"type": "str", "required": True} for key in ("vm", "name")}
    options["state"] = {"type": "str", "choices": list(COMMANDS), "default": "present"}
    module = AnsibleModule(COMMON_OPTIONS | options, supports_check_mode=True)
    vnpu, (vm, name, state) = Vnpu(module), (module.params[key] for key in ("vm", "name", "state"))
    exists = any(row["name"] == name for row in vnpu.ask("snapshot-list", subject=vm))
    is_so = state == ("present" if exists else "absent")
    finish(module, None if is_so else vnpu.change(COMMANDS[state], subject=(vm, name)))


if __name__ == "__main__":
    main()
