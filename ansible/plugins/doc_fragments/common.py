"""The options that every module has."""


class ModuleDocFragment:
    DOCUMENTATION = r"""
options:
  executable:
    description: The C(vnpu) command on the managed host. A bare name is looked for in E(PATH) and C(/usr/local/bin).
    type: path
    default: vnpu
  state_dir:
    description: The ledger's folder, if not vnpu's default for the remote user.
    type: path
  uri:
    description: libvirt's URI, if not vnpu's default for the remote user.
    type: str
  settings:
    description: The host's settings file, if not vnpu's default for the remote user.
    type: path
  sysfs_root:
    description: The folder that holds C(devices/) and C(bus/), if not C(/sys).
    type: path
requirements:
  - Python 3.11 or later
  - vnpu
notes:
  - To set the common options once, use C(module_defaults) with C(group/vnpu.vnpu.vnpu).
  - A failure has vnpu's message in C(msg), and its exit status in C(rc).
"""

    CHANGES = r"""
options: {}
attributes:
  check_mode:
    description: vnpu plans the change with C(--dry-run), and refuses what it would refuse for real.
    support: full
  diff_mode:
    description: Shows the main settings of each thing that changes, and the edits to a domain's XML.
    support: full
"""
