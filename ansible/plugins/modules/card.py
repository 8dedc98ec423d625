"""The module vnpu.vnpu.card."""

from typing import Any

from ansible.module_utils.basic import AnsibleModule
from ansible_collections.vnpu.vnpu.plugins.module_utils.command import COMMON_OPTIONS, NOT_FOUND, STATE, Vnpu, given
from ansible_collections.vnpu.vnpu.plugins.module_utils.result import finish

DOCUMENTATION = r"""
module: card
short_description: Manage an emulated card, or take any card out of the pool
description:
  - With O(cpus) and O(memory), makes an emulated card or changes it while it runs. A setting that is left out
    goes back to vnpu's default.
  - With O(platform), does the same for a real device that programs share through a shim.
  - Without them, the card must exist, and may be a real one. Only O(enabled) is then set.
author: The vnpu project
extends_documentation_fragment: [vnpu.vnpu.common, vnpu.vnpu.common.changes]
options:
  name:
    description: The card's name, or a real card's PCI address in quotes.
    type: str
    required: true
  state:
    description: Only an emulated card that has no slices can be removed.
    type: str
    choices: [present, absent]
    default: present
  cpus:
    description: The host CPUs that it owns, such as V(1), V(2-3) or V(0-7,^4).
    type: list
    elements: str
  platform:
    description: In place of O(cpus), a real device, such as V(cuda:0).
    type: str
  memory:
    description: The memory that its slices divide, such as V(4GiB).
    type: str
  policy:
    description: How slices share it. A policy's name or number, or V(/PATH/FILE.py:FUNCTION).
    type: str
  max_instances:
    description: The most slices that the host may cut.
    type: int
  sandbox:
    description: vnpu's default is V(true). Without it, a model can harm the host.
    type: bool
  hold_programs:
    description: vnpu's default is V(true). Without it, only models are held to a slice.
    type: bool
  engine:
    description: >-
      An engine's name, or a mapping of C(name), C(device), C(path), C(options), C(preemption_level) and C(memory_cap).
    type: raw
  enabled:
    description: Whether it gives new slices. Those that it has go on working. If left out, it stays as it is.
    type: bool
"""

EXAMPLES = r"""
- name: Make an emulated card
  vnpu.vnpu.card:
    name: npu0
    cpus: 2-3
    memory: 4GiB
    policy: weighted

- name: Take a real card out of the pool
  vnpu.vnpu.card:
    name: "0000:81:00.0"
    enabled: false
"""

RETURN = r"""
changes:
  description: What changed, or would. Each entry has C(action), C(kind), C(name), C(before) and C(after).
  returned: success
  type: list
  elements: dict
card:
  description: The JSON of C(vnpu card-info).
  returned: when O(state=present), unless check mode left a change undone
  type: dict
"""

OPTIONS = {
    "name": {"type": "str", "required": True},
    "state": STATE,
    "cpus": {"type": "list", "elements": "str"},
    "memory": {"type": "str"},
    "policy": {"type": "str"},
    "max_instances": {"type": "int"},
    "sandbox": {"type": "bool"},
    "hold_programs": {"type": "bool"},
    "platform": {"type": "str"},
    "engine": {"type": "raw"},
    "enabled": {"type": "bool"},
}


def spec_of(params: dict[str, Any]) -> dict[str, Any]:
    card, sizes = given(params, "name", "policy", "max_instances"), given(params, "memory", "platform")
    emulated = given(params, "sandbox", "engine", "hold_programs")
    card |= sizes if params["platform"] else {"emulated": sizes | emulated | {"cpus": ",".join(params["cpus"])}}
    return {"name": "vnpu.vnpu.card", "cards": [card]}


def exists(vnpu: Vnpu, name: str) -> bool:
    """Unlike a report, a dry run writes nothing, not even an empty ledger."""
    return vnpu.ask("card-disable", "--dry-run", subject=name, tolerated=[NOT_FOUND]) is not None


def main() -> None:
    module = AnsibleModule(
        COMMON_OPTIONS | OPTIONS,
        supports_check_mode=True,
        mutually_exclusive=[("cpus", "platform")],
        required_by=dict.fromkeys(("cpus", "sandbox", "engine", "hold_programs"), ("cpus", "memory")),
    )
    vnpu, params, name = Vnpu(module), module.params, module.params["name"]
    is_described = bool(given(params, "cpus", "platform"))
    if not is_described and (settings := given(params, "memory", "policy", "max_instances")):
        module.fail_json(msg=f"missing parameter(s) required by '{next(iter(settings))}': cpus or platform")
    if params["state"] == "absent":
        removed = vnpu.change("card-delete", subject=name, tolerated=[NOT_FOUND])
        if removed is None and exists(vnpu, name):
            module.fail_json(msg=f"The card '{name}' is not emulated, so it cannot be removed. Use `enabled: false`.")
        finish(module, removed)
    applied = vnpu.change_by_spec("apply", spec_of(params)) if is_described else None
    switched = None
    if params["enabled"] is not None and not (applied and module.check_mode and not exists(vnpu, name)):
        switched = vnpu.change("card-enable" if params["enabled"] else "card-disable", subject=name)
    finish(module, applied, switched, card=lambda: vnpu.ask("card-info", subject=name))


if __name__ == "__main__":
    main()
