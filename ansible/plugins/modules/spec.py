"""The module vnpu.vnpu.spec."""

from collections.abc import Iterator
from typing import Any

from ansible.module_utils.basic import AnsibleModule
from ansible_collections.vnpu.vnpu.plugins.module_utils.command import COMMON_OPTIONS, STATE, Vnpu
from ansible_collections.vnpu.vnpu.plugins.module_utils.result import finish

DOCUMENTATION = r"""
module: spec
short_description: Apply or delete a spec of cards, slices, VMs and containers
description: Makes the host match a vnpu spec, all of it or none, or removes what the spec names.
author: The vnpu project
extends_documentation_fragment: [vnpu.vnpu.common, vnpu.vnpu.common.changes]
options:
  path:
    description: A spec file on the managed host. Paths in it are relative to it.
    type: path
  definition:
    description:
      - The spec itself. It needs a C(name), which tells O(prune) what is this spec's own.
      - It is kept out of the host's log and the task's result, since a container's C(env) may hold secrets.
    type: dict
  chdir:
    description:
      - The folder on the managed host that relative paths in O(definition) start from. Without it, they are refused.
      - It must be writable, though no file appears in it.
    type: path
  state:
    description: V(absent) removes what the spec names and made. Disks and volumes are kept.
    type: str
    choices: [present, absent]
    default: present
  prune:
    description: With O(state=present), also remove what this spec made and no longer names.
    type: bool
    default: false
  remove_all_storage:
    description: With O(state=absent) or O(prune), also remove the disks and volumes that vnpu made.
    type: bool
    default: false
  adopt:
    description: With O(state=present), take over what another spec or a command made under the same names.
    type: bool
    default: false
"""

EXAMPLES = r"""
- name: Run a container on a quarter of a card
  vnpu.vnpu.spec:
    prune: true
    chdir: /srv/batch
    definition:
      name: batch
      containers:
        - name: batch
          image: app
          volumes: ["./job:/job:ro"]
          slice: {card: npu0, share: 25}

- name: Remove what a file names
  vnpu.vnpu.spec:
    path: /srv/infer.yaml
    state: absent
"""

RETURN = r"""
changes:
  description: What changed, or would. Each entry has C(action), C(kind), C(name), C(before) and C(after).
  returned: success
  type: list
  elements: dict
"""

OPTIONS = {
    "path": {"type": "path"},
    "definition": {"type": "dict", "no_log": True},
    "chdir": {"type": "path"},
    "state": STATE,
    "prune": {"type": "bool", "default": False},
    "remove_all_storage": {"type": "bool", "default": False},
    "adopt": {"type": "bool", "default": False},
}
# Ansible masks a secret wherever it occurs, so one like "1" would garble every message.
SHORTEST_SECRET = 6


def env_values(part: object) -> Iterator[str]:
    """At any depth and in any shape, since vnpu has not judged the spec yet."""
    if isinstance(part, list):
        for item in part:
            yield from env_values(item)
    elif isinstance(part, dict):
        env = part.get("env")
        if isinstance(env, dict):
            yield from map(str, env.values())
        elif isinstance(env, list):
            yield from (str(entry).split("=", 1)[-1] for entry in env)
        yield from env_values(list(part.values()))


def take_definition(module: AnsibleModule) -> dict[str, Any]:
    """Its no_log has kept it out of the log. Left at that, it would also mask every name and size in the diff."""
    definition: dict[str, Any] = module.params["definition"]
    module.params["definition"] = "VALUE_SPECIFIED_IN_NO_LOG_PARAMETER"
    module.no_log_values = {value for value in env_values(definition) if len(value) >= SHORTEST_SECRET}
    if not definition.get("name"):
        module.fail_json(msg="The definition has no `name`. Add one: it tells `prune` what is this spec's own.")
    return definition


def main() -> None:
    module = AnsibleModule(
        COMMON_OPTIONS | OPTIONS,
        supports_check_mode=True,
        required_one_of=[("path", "definition")],
        mutually_exclusive=[("path", "definition"), ("path", "chdir")],
    )
    params = module.params
    definition = None if params["definition"] is None else take_definition(module)
    command = "apply" if params["state"] == "present" else "delete"
    options = [f"--{name}" for name in ("prune", "adopt") if params[name] and command == "apply"]
    options += ["--remove-all-storage"] * (params["remove_all_storage"] and (params["prune"] or command == "delete"))
    if definition is None:
        finish(module, Vnpu(module).change(command, *options, subject=params["path"]))
    else:
        finish(module, Vnpu(module).change_by_spec(command, definition, *options, folder=params["chdir"]))


if __name__ == "__main__":
    main()
