"""The module vnpu.vnpu.vm."""

from ansible.module_utils.basic import AnsibleModule
from ansible_collections.vnpu.vnpu.plugins.module_utils.command import COMMON_OPTIONS, NOT_FOUND, Vnpu
from ansible_collections.vnpu.vnpu.plugins.module_utils.result import finish

DOCUMENTATION = r"""
module: vm
short_description: Start, pause, save, copy or move a VM
description:
  - To make or change a VM, use M(vnpu.vnpu.spec).
author: The vnpu project
extends_documentation_fragment: [vnpu.vnpu.common, vnpu.vnpu.common.changes]
options:
  name:
    description: The VM's name.
    type: str
    required: true
  state:
    description:
      - V(saved) has libvirt keep its memory, or writes that to O(file). V(running) resumes from there.
      - V(reset) presses its reset button, and so always changes it.
      - V(moved) sends it to the O(destination). A VM that is not on this host counts as moved.
      - V(present) only makes it, by O(clone_of) or O(renamed_from).
    type: str
    choices: [present, running, paused, saved, reset, moved]
    default: present
  file:
    description: Where its memory is saved, and from where a VM that is shut off is woken.
    type: path
  clone_of:
    description: If there is no such VM, make it as a copy of this one, which must be shut off.
    type: str
  renamed_from:
    description: If there is no such VM, give this one its name.
    type: str
  destination:
    description: The other host, as a qemu+ssh URI.
    type: str
  live:
    description: Otherwise a running VM is shut down for the move.
    type: bool
    default: true
  copy_storage:
    description: Copy its disks, if the hosts do not share them.
    type: bool
    default: false
"""

EXAMPLES = r"""
- name: Move a VM off this host
  vnpu.vnpu.vm:
    name: infer
    state: moved
    destination: qemu+ssh://beta/system
    copy_storage: true
"""

RETURN = r"""
changes:
  description: What changed, or would. Each entry has C(action), C(kind) and C(name).
  returned: success
  type: list
  elements: dict
"""

# By the state that is wanted and the state that it has.
COMMANDS = {
    "running": {"shut off": ["start"], "paused": ["resume"]},
    "paused": {"shut off": ["start", "suspend"], "running": ["suspend"]},
    "saved": {"paused": ["resume", "managedsave"], "running": ["managedsave"]},
    "reset": {"shut off": ["start"], "paused": ["resume", "reset"], "running": ["reset"]},
}
OPTIONS = {
    "name": {"type": "str", "required": True},
    "state": {
        "type": "str",
        "default": "present",
        "choices": ["present", "running", "paused", "saved", "reset", "moved"],
    },
    "file": {"type": "path"},
    "live": {"type": "bool", "default": True},
    "copy_storage": {"type": "bool", "default": False},
    **{key: {"type": "str"} for key in ("clone_of", "renamed_from", "destination")},
}


def main() -> None:
    module = AnsibleModule(
        COMMON_OPTIONS | OPTIONS,
        supports_check_mode=True,
        mutually_exclusive=[("clone_of", "renamed_from")],
        required_if=[("state", "moved", ["destination"])],
    )
    vnpu, params, reports = Vnpu(module), module.params, []
    file = params["file"]
    name, state, former = params["name"], params["state"], params["clone_of"] or params["renamed_from"]
    found = vnpu.ask("domstate", subject=name, tolerated=[NOT_FOUND] if former or state == "moved" else [])
    if state == "moved":
        options = ["--live" if params["live"] else "--stop", *["--copy-storage"] * params["copy_storage"]]
        finish(module, found and vnpu.change("migrate", *options, subject=(name, params["destination"])))
    if found is None:
        reports.append(vnpu.change("clone" if params["clone_of"] else "domrename", subject=(former, name)))
    for command in COMMANDS.get(state, {}).get(found["state"] if found else "shut off", []):
        if not (module.check_mode and reports):  # The next cannot be planned before the last is done.
            by_file = {"managedsave": ("save", name, file), "start": ("wake", file)} if file else {}
            own, *subject = by_file.get(command, (command, name))
            reports.append(vnpu.change(own, subject=subject))
    finish(module, *reports)


if __name__ == "__main__":
    main()
