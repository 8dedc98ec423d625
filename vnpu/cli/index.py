"""Which module holds each command. A module is imported only when its command runs, so that start-up stays short."""

from vnpu.types.errors import BadInput

COMMANDS = {
    "cards": ("card-create", "card-delete", "card-info", "card-list", "card-set"),
    "slices": (
        "slice-create",
        "slice-delete",
        "slice-info",
        "slice-list",
        "slice-resize",
        "slice-move",
        "slice-serve",
        "exec",
    ),
    "specs": ("apply", "delete", "domxml"),
    "storage": ("storage-list", "storage-delete"),
    "vms": (
        *("list", "dominfo", "dumpxml", "start", "reboot", "shutdown", "destroy", "autostart", "undefine"),
        *("console", "console-log", "guest-exec", "guest-info"),
        *("domstate", "domblklist", "domifaddr", "clone", "domrename", "edit", "reset"),
    ),
    "saving": (
        *("suspend", "resume", "managedsave", "save", "wake"),
        *("snapshot-create", "snapshot-list", "snapshot-revert", "snapshot-delete"),
    ),
    "migration": ("migrate", "host-drain"),
    "tuning": ("attach-slice", "detach-slice", "release", "vcpupin", "setvcpus", "setmem", "setcpushare", "check"),
    "hardware": (
        "template-list",
        "slice-load",
        "host-mode",
        "card-disable",
        "card-enable",
        "restore",
        "watch",
        "report",
    ),
    "host_setup": ("install-units", "install-rules"),
    "monitoring": ("top", "metrics", "alert-list", "alert-test", "profile"),
    "logs": ("logs", "events"),
    "catalog": (
        *("flavor-create", "flavor-import", "flavor-list", "flavor-show", "flavor-set", "flavor-delete"),
        *("image-create", "image-list", "image-show", "image-delete"),
        *("keypair-create", "keypair-list", "keypair-show", "keypair-delete"),
    ),
    "tasks": ("task-submit", "task-list", "task-info", "task-logs", "task-cancel", "task-wait"),
    "servers": ("server-create", "server-list", "server-show", "server-resize", "server-migrate", "server-delete"),
    "fleet": ("fleet-publish", "fleet-list", "fleet-forget", "server-call"),
    "main": ("remote-command",),
    "bench": ("bench",),
    "conformance": ("conformance",),
    "node": ("nodeinfo",),
    "containers": ("container-list", "container-logs", "container-start", "container-stop", "container-wait"),
    "guests": (
        "agent-start",
        "agent-set-up",
        "agent-pause",
        "agent-channel",
        "guest-image",
        "guest-package",
        "private-qemu",
    ),
    "overview": ("demo", "doctor", "tree"),
    "helps": ("help", "manual", "completion"),
}
MODULE_OF = {command: module for module, commands in COMMANDS.items() for command in commands}


def _is_virshs(name: str) -> bool:
    from vnpu.linux import tools

    if not name.replace("-", "").isalnum() or name.startswith("-") or tools.find("virsh") is None:
        return False
    return tools.run("virsh", "help", "--command", name, check=False).stdout.lstrip().startswith("NAME")


def unknown_command(name: str) -> BadInput:
    import difflib

    if _is_virshs(name):
        return BadInput(
            f"vnpu has no command {name!r}. `virsh {name}` works on vnpu's VMs; `vnpu check` then looks them over."
        )
    near = difflib.get_close_matches(name[:100].lower(), MODULE_OF, 1)
    fix = f"Did you mean '{near[0]}'?" if near else "See `vnpu help`."
    return BadInput(f"There is no command {name[:100]!r}. {fix}")
