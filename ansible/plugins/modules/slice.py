"""The module vnpu.vnpu.slice."""

from ansible.module_utils.basic import AnsibleModule
from ansible_collections.vnpu.vnpu.plugins.module_utils.command import COMMON_OPTIONS, NOT_FOUND, STATE, Vnpu, given
from ansible_collections.vnpu.vnpu.plugins.module_utils.result import finish

DOCUMENTATION = r"""
module: slice
short_description: Cut, resize or give back a slice of a card
description:
  - An emulated card's slice is resized while it works. A setting that is left out goes back to vnpu's default.
  - Naming another emulated card moves it there. A real card's slice never changes. Remove it first.
  - For the slices of VMs and containers, use M(vnpu.vnpu.spec).
author: The vnpu project
extends_documentation_fragment: [vnpu.vnpu.common, vnpu.vnpu.common.changes]
options:
  name:
    description: The slice's name.
    type: str
    required: true
  state:
    description: Removing a slice fails the calls of the programs that use it.
    type: str
    choices: [present, absent]
    default: present
  card:
    description: A card's name, or its PCI address in quotes. If left out, vnpu chooses.
    type: str
  parent:
    description: A slice to cut it from, instead of a card.
    type: str
    aliases: [from]
  share:
    description: Its percentage of the time. Required, except with O(parent), O(via), O(template) or a PCI address.
    type: str
  memory:
    description: A size such as V(1GiB). If left out, the same part as the share.
    type: str
  priority:
    description: V(high) preempts its siblings. vnpu's default is V(normal).
    type: str
  ceiling:
    description: The percentage that it may grow to.
    type: str
  policy:
    description: The policy among the slices that are cut from it.
    type: str
  via:
    description: How the card is cut, such as V(passthrough), V(sriov) or V(mdev).
    type: str
  template:
    description: A fixed size, by name.
    type: str
  mac:
    description: The address of a NIC's VF, in quotes.
    type: str
  decoders:
    description: The video decoders that a real card's slice needs at least.
    type: int
  encoders:
    description: The video encoders that it needs at least.
    type: int
  bitstream:
    description: A file on the host, to load into its region of an FPGA.
    type: path
  vlan:
    description: The VLAN of a NIC's VF.
    type: int
  spoof_check:
    description: Whether a NIC drops the VF's frames that have another source address.
    type: bool
  trust:
    description: Whether a NIC's VF may change its own address and modes.
    type: bool
"""

EXAMPLES = r"""
- name: Cut a quarter of a card
  vnpu.vnpu.slice:
    name: a
    card: npu0
    share: 25
    memory: 1GiB

- name: Give it back
  vnpu.vnpu.slice:
    name: a
    state: absent
"""

RETURN = r"""
changes:
  description: What changed, or would. Each entry has C(action), C(kind), C(name), C(before) and C(after).
  returned: success
  type: list
  elements: dict
slice:
  description: The JSON of C(vnpu slice-info), with the C(card) that was chosen and the C(cdi_name) for podman.
  returned: when O(state=present), unless check mode left a change undone
  type: dict
"""

TEXTS = ("card", "share", "memory", "priority", "ceiling", "policy", "via", "template", "mac")
SPEC_KEYS = {key: {"type": "str"} for key in TEXTS} | {
    "name": {"type": "str", "required": True},
    "decoders": {"type": "int"},
    "encoders": {"type": "int"},
    "bitstream": {"type": "path"},
    "vlan": {"type": "int"},
    "spoof_check": {"type": "bool"},
    "trust": {"type": "bool"},
}


def main() -> None:
    options = COMMON_OPTIONS | SPEC_KEYS | {"state": STATE, "parent": {"type": "str", "aliases": ["from"]}}
    module = AnsibleModule(options, supports_check_mode=True, mutually_exclusive=[("card", "parent")])
    vnpu, params = Vnpu(module), module.params
    if params["state"] == "absent":
        finish(module, vnpu.change("slice-delete", subject=params["name"], tolerated=[NOT_FOUND]))
    wanted = given(params, *SPEC_KEYS) | {"from": params["parent"]}
    found, moved = vnpu.ask("slice-info", subject=params["name"], tolerated=[NOT_FOUND]), None
    if found and found["usage"]["sessions"] is not None and params["card"] not in (None, found["card"]):
        moved = vnpu.change("slice-move", f"--card={params['card']}", subject=params["name"])
        wanted["card"] = None
    applied = vnpu.change_by_spec("apply", {"name": "vnpu.vnpu.slice", "slices": [wanted]})
    finish(module, moved, applied, slice=lambda: vnpu.ask("slice-info", subject=params["name"]))


if __name__ == "__main__":
    main()
