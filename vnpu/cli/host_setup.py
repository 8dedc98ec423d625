"""Commands that prepare a host, once."""

import json
import os
from pathlib import Path

import click

from vnpu.cli import common
from vnpu.host import machine, tools
from vnpu.manager.target import Target
from vnpu.model.errors import NotReady
from vnpu.provision import security_rules, units


@click.command("install-rules")
@common.dry_run
@common.as_json
@click.pass_obj
def install_rules(target: Target, dry_run: bool, as_json: bool) -> None:
    """Install the AppArmor or SELinux rules that this host lacks. Confinement stays on.

    \b
    vnpu install-rules --dry-run
    """
    rules = security_rules.missing(target.layout.sysfs)
    if rules and not dry_run and not machine.is_root():
        raise NotReady("This takes root. Run it with sudo.")
    for rule in () if dry_run else rules:
        rule.install()
    lines = [f"{'Would install' if dry_run else 'Installed'} {rule.purpose}" for rule in rules] or ["Nothing to change"]
    click.echo(json.dumps({"changed": bool(rules)}) if as_json else "\n".join(lines))


@click.command("install-units")
@click.option("--folder", type=click.Path(file_okay=False, path_type=Path), help="Only write them, into this folder.")
@common.dry_run
@common.as_json
@click.pass_obj
def install_units(target: Target, folder: Path | None, dry_run: bool, as_json: bool) -> None:
    """Install and enable the systemd units that run `restore` before libvirt starts, and `watch`.

    \b
    vnpu install-units --dry-run
    """
    if folder is None and not (os.geteuid() == 0 and os.path.isdir("/run/systemd/system")):
        raise NotReady("This takes root and systemd. Otherwise run `vnpu restore` at boot, before libvirt starts.")
    texts = {(folder or units.FOLDER) / name: text for name, text in units.texts(target.layout, target.options).items()}
    stale = {path: text for path, text in texts.items() if not path.exists() or path.read_text() != text}
    for path, text in {} if dry_run else stale.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    if folder is None and not dry_run:
        tools.run("systemctl", "enable", "--now", *(path.name for path in texts))
        if stale:  # One that was running has its old options.
            tools.run("systemctl", "daemon-reload")
            tools.run("systemctl", "try-restart", *(path.name for path in stale if "watch" in path.name))
    lines = [f"{'Would write' if dry_run else 'Wrote'} {path}" for path in stale] or ["Nothing to change"]
    click.echo(json.dumps({"changed": bool(stale)}) if as_json else "\n".join(lines))
