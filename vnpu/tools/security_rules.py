"""The rules that a host's security module needs once, before vnpu is used. A VM's own are added as it is defined."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from vnpu.linux import apparmor, machine, tools
from vnpu.linux.daemons import PACKAGE_FOLDER
from vnpu.types.errors import NotReady

FILES = Path(__file__).with_name("rules")
SELINUX_MODULE = FILES / "vnpu.cil"
_BWRAP_PROFILE = FILES / "vnpu-bwrap"
_RESTRICTS_NAMESPACES = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
_READABLE_BY_CONTAINERS = "usr_t"
_TIMEOUT = 600


class Rule(NamedTuple):
    purpose: str
    install: Callable[[], None]


def has_selinux(sysfs: Path) -> bool:
    return (sysfs / "fs/selinux/enforce").exists()


def missing(sysfs: Path) -> list[Rule]:
    rules = []
    if apparmor.is_on(sysfs) and _denies_bwrap():
        rules.append(Rule("an AppArmor profile that lets ordinary users' sandboxes make namespaces", _allow_bwrap))
    if has_selinux(sysfs) and not _is_known_type(sysfs, "vnpu_port_t"):
        rules.append(Rule("an SELinux module that lets VMs and containers reach their slices", _load_module))
    if has_selinux(sysfs) and _type_of(PACKAGE_FOLDER) not in (_READABLE_BY_CONTAINERS, "lib_t"):
        rules.append(Rule(f"an SELinux label that lets containers read {PACKAGE_FOLDER}", _label_package))
    return rules


def _denies_bwrap() -> bool:
    """Two profiles for one program would cancel each other, so a host that has one keeps it."""
    if not _RESTRICTS_NAMESPACES.exists() or _RESTRICTS_NAMESPACES.read_text().strip() != "1":
        return False
    return not any(
        b"/usr/bin/bwrap " in path.read_bytes() for path in apparmor.PROFILES.glob("*bwrap*") if path.is_file()
    )


def _allow_bwrap() -> None:
    apparmor.load(_BWRAP_PROFILE)
    shutil.copyfile(_BWRAP_PROFILE, apparmor.PROFILES / _BWRAP_PROFILE.name)


def _is_known_type(sysfs: Path, name: str) -> bool:
    """Any user may ask the loaded policy whether a context is valid."""
    try:
        with (sysfs / "fs/selinux/context").open("r+b", buffering=0) as question:
            question.write(f"system_u:object_r:{name}:s0".encode())
    except OSError:
        return False
    return True


def _type_of(path: Path) -> str:
    return os.getxattr(path, "security.selinux").decode().split(":")[2]


def _load_module() -> None:
    tools.run("semodule", "--install", SELINUX_MODULE, timeout=_TIMEOUT)
    tools.run("restorecon", "-R", "-i", "/run/vnpu", timeout=_TIMEOUT)


def _label_package() -> None:
    tools.run("chcon", "--recursive", "--type", _READABLE_BY_CONTAINERS, PACKAGE_FOLDER, timeout=_TIMEOUT)


def install(sysfs: Path, dry_run: bool) -> list[Rule]:
    """Returns those that were missing."""
    rules = missing(sysfs)
    if rules and not dry_run and not machine.is_root():
        raise NotReady("This takes root. Run it with sudo.")
    for rule in () if dry_run else rules:
        rule.install()
    return rules
