"""The module vnpu.vnpu.vfs."""

from ansible.module_utils.basic import AnsibleModule
from ansible_collections.vnpu.vnpu.plugins.module_utils.command import COMMON_OPTIONS, Vnpu
from ansible_collections.vnpu.vnpu.plugins.module_utils.result import finish

DOCUMENTATION = r"""
module: vfs
short_description: Set a real card's number of SR-IOV virtual functions
description: vnpu keeps the count, and brings it back after a reboot. It refuses to change it while a VF is held.
author: The vnpu project
extends_documentation_fragment: [vnpu.vnpu.common, vnpu.vnpu.common.changes]
options:
  card:
    description: The card's name, or its PCI address in quotes.
    type: str
    required: true
  count:
    description: A number, or V(auto) for the card to have VFs only while slices need them.
    type: str
    required: true
"""

EXAMPLES = r"""
- name: Give a card four VFs
  vnpu.vnpu.vfs:
    card: "0000:81:00.0"
    count: 4
"""

RETURN = r"""
changes:
  description: What changed, or would. Each entry has C(action), C(kind), C(name), C(before) and C(after).
  returned: success
  type: list
  elements: dict
"""

OPTIONS = {"card": {"type": "str", "required": True}, "count": {"type": "str", "required": True}}


def main() -> None:
    module = AnsibleModule(COMMON_OPTIONS | OPTIONS, supports_check_mode=True)
    finish(module, Vnpu(module).change("card-set", f"--vfs={module.params['count']}", subject=module.params["card"]))


if __name__ == "__main__":
    main()
