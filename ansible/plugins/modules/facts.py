"""The module vnpu.vnpu.facts."""

from ansible.module_utils.basic import AnsibleModule
from ansible_collections.vnpu.vnpu.plugins.module_utils.command import COMMON_OPTIONS, NOT_READY, Vnpu

DOCUMENTATION = r"""
module: facts
short_description: Gather a host's topology, cards and slices
description: Sets C(ansible_facts.vnpu) from vnpu's reports. Sizes are bytes, and shares are percentages.
author: The vnpu project
extends_documentation_fragment: [vnpu.vnpu.common]
attributes:
  check_mode:
    description: Gathers the same facts. Like any report of vnpu's, it makes an empty ledger if there is none.
    support: full
options:
  gather:
    description: The reports to gather. V(vms) needs libvirt, and V(doctor) takes a few seconds.
    type: list
    elements: str
    choices: [node, cards, slices, containers, vms, doctor]
    default: [node, cards, slices, containers]
"""

EXAMPLES = r"""
- name: Gather vnpu's facts
  vnpu.vnpu.facts:

- name: Name the cards that are at least half free
  ansible.builtin.debug:
    msg: "{{ ansible_facts.vnpu.cards | selectattr('free_share', '>=', 50) | map(attribute='name') }}"
"""

RETURN = r"""
ansible_facts:
  description: The fact C(vnpu).
  returned: success
  type: dict
  contains:
    vnpu:
      description:
        - C(version), and a key for each entry of O(gather).
        - They hold the JSON of C(nodeinfo), C(card-list), C(slice-list), C(container-list), C(list --all), C(doctor).
      type: dict
"""

REPORTS = {
    "node": ["nodeinfo"],
    "cards": ["card-list"],
    "slices": ["slice-list"],
    "containers": ["container-list"],
    "vms": ["list", "--all"],
    "doctor": ["doctor"],
}


def main() -> None:
    usual = ["node", "cards", "slices", "containers"]
    gather = {"type": "list", "elements": "str", "choices": list(REPORTS), "default": usual}
    module = AnsibleModule(COMMON_OPTIONS | {"gather": gather}, supports_check_mode=True)
    vnpu = Vnpu(module)
    # A failed check is one of the doctor's findings, not a failure to gather them.
    facts = {name: vnpu.ask(*REPORTS[name], tolerated=[NOT_READY]) for name in module.params["gather"]}
    module.exit_json(changed=False, ansible_facts={"vnpu": facts | {"version": vnpu.version()}})


if __name__ == "__main__":
    main()
