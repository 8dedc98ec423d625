"""The module vnpu.vnpu.drain."""

from ansible.module_utils.basic import AnsibleModule
from ansible_collections.vnpu.vnpu.plugins.module_utils.command import COMMON_OPTIONS, Vnpu

DOCUMENTATION = r"""
module: drain
short_description: Move every VM off a host
description:
  - Each VM goes to the first host that takes it. The task fails if any stays, and says why.
author: The vnpu project
extends_documentation_fragment: [vnpu.vnpu.common, vnpu.vnpu.common.changes]
options:
  destinations:
    description: The other hosts, as qemu+ssh URIs.
    type: list
    elements: str
    required: true
  live:
    description: Otherwise running VMs are shut down for the move.
    type: bool
    default: true
  copy_storage:
    description: Copy their disks, if the hosts do not share them.
    type: bool
    default: false
"""

EXAMPLES = r"""
- name: Empty this host before it is patched
  vnpu.vnpu.drain:
    destinations: [qemu+ssh://beta/system, qemu+ssh://gamma/system]
    copy_storage: true
"""

RETURN = r"""
vms:
  description: Each VM's C(name), and its C(destination) or the C(reason) why it stays.
  returned: always
  type: list
  elements: dict
"""

_SOME_STAY = 1
OPTIONS = {
    "destinations": {"type": "list", "elements": "str", "required": True},
    "live": {"type": "bool", "default": True},
    "copy_storage": {"type": "bool", "default": False},
}


def main() -> None:
    module = AnsibleModule(COMMON_OPTIONS | OPTIONS, supports_check_mode=True)
    params = module.params
    options = ["--live" if params["live"] else "--stop", *["--copy-storage"] * params["copy_storage"]]
    vms = Vnpu(module).change("host-drain", *options, subject=params["destinations"], tolerated=[_SOME_STAY])
    result = {"changed": any(vm["destination"] for vm in vms), "vms": vms}
    if reasons := [f"'{vm['name']}' stays: {vm['reason']}" for vm in vms if vm["reason"]]:
        module.fail_json(msg=" ".join(reasons), **result)
    module.exit_json(**result)


if __name__ == "__main__":
    main()
