"""Which module holds each command. A module is imported only when its command runs, so that start-up stays short."""

from vnpu.types.errors import BadInput

COMMANDS = {
    "cards": ("card-create", "card-delete", "card-info", "card-list", "card-set"),
    "slices": ("slice-create", "slice-delete", "slice-info", "slice-list", "slice-resize", "slice-serve", "exec"),
    "specs": ("apply", "delete", "domxml"),
    "storage": ("storage-list", "storage-delete"),
    "vms": (
        *("list", "dominfo", "dumpxml", "start", "reboot", "shutdown", "destroy", "autostart", "undefine"),
        *("console", "console-log", "guest-exec", "guest-info"),
    ),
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
    "servers": ("server-create", "server-list", "server-show", "server-resize", "server-delete"),
    "fleet": ("fleet-publish", "fleet-list", "fleet-forget", "server-call"),
    "main": ("remote-command",),
    "bench": ("bench",),
    "conformance": ("conformance",),
    "node": ("nodeinfo",),
    "containers": ("container-list", "container-logs", "container-start", "container-stop", "container-wait"),
    "guests": ("agent-start", "agent-set-up", "agent-channel", "guest-image", "guest-package", "private-qemu"),
    "overview": ("demo", "doctor", "tree"),
    "helps": ("help", "manual", "completion"),
}
MODULE_OF = {command: module for module, commands in COMMANDS.items() for command in commands}


def unknown_command(name: str) -> BadInput:
    import difflib

    near = difflib.get_close_matches(name[:100].lower(), MODULE_OF, 1)
    fix = f"Did you mean '{near[0]}'?" if near else "See `vnpu help`."
    return BadInput(f"There is no command {name[:100]!r}. {fix}")
