"""Commands that prepare a host, once."""

from pathlib import Path

import click

from vnpu.cli import common
from vnpu.cli.printing import Done, print_change
from vnpu.manager.target import Target
from vnpu.tools import security_rules, units


@click.command("install-rules")
@common.dry_run
@common.as_json
@click.pass_obj
def install_rules(target: Target, dry_run: bool, as_json: bool) -> None:
    """Install the AppArmor or SELinux rules that this host lacks. Confinement stays on.

    vnpu install-rules --dry-run
    """
    purposes = [rule.purpose for rule in security_rules.install(target.layout.sysfs, dry_run)]
    print_change(Done("install", "Installed", purposes), as_json, dry_run)


@click.command("install-units")
@click.option("--folder", type=click.Path(file_okay=False, path_type=Path), help="Only write them, into this folder.")
@common.dry_run
@common.as_json
@click.pass_obj
def install_units(target: Target, folder: Path | None, dry_run: bool, as_json: bool) -> None:
    """Install and enable the systemd units that run `restore` before libvirt starts, and `watch`.

    vnpu install-units --dry-run
    """
    print_change(Done("write", "Wrote", list(map(str, units.install(target, folder, dry_run)))), as_json, dry_run)
