"""Commands that pause and save VMs, as in virsh."""

from pathlib import Path

import click

from vnpu.cli import common
from vnpu.cli.printing import Done
from vnpu.manager import lifecycle, saving
from vnpu.manager.core import Manager

_vm = click.argument("name", metavar="VM")
_snapshot = click.argument("snapshot")


@common.changing("suspend")
@_vm
def suspend(manager: Manager, name: str) -> Done:
    """Stop a VM's vCPUs. It keeps its memory and its slices.

    vnpu suspend infer
    """
    return Done("suspend", "Suspended", [f"VM '{name}'"] * lifecycle.set_paused(manager, name, True))


@common.changing("resume")
@_vm
def resume(manager: Manager, name: str) -> Done:
    """Let a suspended VM run again.

    vnpu resume infer
    """
    return Done("resume", "Resumed", [f"VM '{name}'"] * lifecycle.set_paused(manager, name, False))


@common.changing("managedsave", slow=True)
@_vm
def managedsave(manager: Manager, name: str) -> Done:
    """Save a VM's memory and stop it. `start` resumes it, and its programs see one slow call.

    vnpu managedsave infer
    """
    saving.save(manager, name, None)
    return Done("save", "Saved", [f"VM '{name}'"])


@common.changing("save", slow=True)
@_vm
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
def save(manager: Manager, name: str, file: Path) -> Done:
    """Save a VM's memory to a file and stop it. `wake` resumes it, unless it has been started meanwhile.

    vnpu save infer infer.state
    """
    saving.save(manager, name, file)
    return Done("save", "Saved", [f"VM '{name}'"])


@common.changing("wake", slow=True)
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--force", is_flag=True, help="Even if its disks are newer than the file.")
def wake(manager: Manager, file: Path, force: bool) -> Done:
    """Resume a VM from the file that `save` wrote, as `virsh restore` does.

    vnpu wake infer.state
    """
    return Done("wake", "Woke", [f"VM '{saving.wake(manager, file, force)}'"])


@common.changing("snapshot-create", slow=True)
@_vm
@click.argument("snapshot", required=False)
@click.option("--description", help="Kept with it.")
@click.option("--disk-only", is_flag=True, help="Without the memory, and in a new overlay.")
def snapshot_create(
    manager: Manager, name: str, snapshot: str | None, description: str | None, disk_only: bool
) -> Done:
    """Take a snapshot of a VM's disks and, if it runs, of its memory. It is named for the time by default.

    vnpu snapshot-create infer before-upgrade
    """
    made = saving.create_snapshot(manager, name, snapshot, description, disk_only)
    return Done("create", "Created", [f"snapshot '{made}'"])


@common.reporting("snapshot-list", "name", "created", "state", "parent", "is_current")
@_vm
def snapshot_list(manager: Manager, name: str) -> object:
    """List a VM's snapshots.

    vnpu snapshot-list infer
    """
    return saving.snapshots(manager, name)


@common.changing("snapshot-revert", slow=True)
@_vm
@_snapshot
def snapshot_revert(manager: Manager, name: str, snapshot: str) -> Done:
    """Take a VM back to a snapshot, and lose all that it has done since. It keeps the slices that it has now.

    vnpu snapshot-revert infer before-upgrade
    """
    saving.revert(manager, name, snapshot)
    return Done("revert", "Reverted", [f"VM '{name}' to '{snapshot}'"])


@common.changing("snapshot-delete")
@_vm
@_snapshot
def snapshot_delete(manager: Manager, name: str, snapshot: str) -> Done:
    """Delete one of a VM's snapshots.

    vnpu snapshot-delete infer before-upgrade
    """
    saving.delete_snapshot(manager, name, snapshot)
    return Done("delete", "Deleted", [f"snapshot '{snapshot}'"])
