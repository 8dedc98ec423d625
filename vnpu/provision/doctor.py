"""Checks of the host, each with its fix. They change nothing."""

import contextlib
import functools
import importlib.util
import os
import pwd
import re
import stat
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from vnpu.host import emulators, machine, sandbox, sysfs, tools
from vnpu.ledger.store import Ledger
from vnpu.model.errors import NotReady, VnpuError
from vnpu.model.layout import Layout
from vnpu.model.plan import Resource, State
from vnpu.model.records import describe
from vnpu.provision import doctor_hardware as hardware
from vnpu.provision.doctor_hardware import Drawback
from vnpu.runtimes import domains

_OLDEST_LIBVIRT, _OLDEST_QEMU, _OLDEST_PODMAN = (9, 0), (7, 2), (4, 3)


class Finding(NamedTuple):
    check: str
    status: str  # "ok"; "warning" if things work less well; "fail" if something cannot work.
    detail: str


def examine(layout: Layout, uri: str) -> list[Finding]:
    topology = functools.cache(lambda: sysfs.read_topology(layout.sysfs))
    checks: dict[str, Callable[[], str]] = {
        "engine": _engine,
        "sandbox": _sandbox,
        "cpus": lambda: _cpus(layout),
        "ledger": lambda: _ledger(layout),
        "libvirt": lambda: _libvirt(uri),
        "kvm": _kvm,
        "transport": _transport,
        "disk-tools": _disk_tools,
        "podman": _podman,
        "confinement": lambda: _confinement(layout),
        "iommu": lambda: hardware.iommu(topology()),
        "modules": lambda: hardware.modules(layout, topology()),
        "groups": lambda: hardware.groups(topology()),
        "memlock": lambda: hardware.memlock(topology()),
        "boot": lambda: hardware.boot(layout, bool(_resources(layout))),
    }
    return [_run(name, check) for name, check in checks.items()]


def _run(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(name, "ok", check())
    except Drawback as drawback:
        return Finding(name, "warning", str(drawback))
    except VnpuError as error:
        return Finding(name, "fail", str(error))


def _at_least(name: str, found: tuple[int, ...], oldest: tuple[int, int]) -> str:
    text = f"{name} {'.'.join(map(str, found))}"
    if found < oldest:
        raise Drawback(f"{text} is older than any that vnpu is tested with. Upgrade to {oldest[0]}.{oldest[1]}.")
    return text


def _disk_tools() -> str:
    needed = [tools.require(tool) for tool in ("qemu-img", "mksquashfs")]
    if tools.find("xorriso") is None:
        raise Drawback("Without xorriso, no VM can be given to cloud-init, so `server-create` fails. Install it.")
    return ", ".join(needed)


def _engine() -> str:
    if importlib.util.find_spec("onnxruntime") is None:
        raise NotReady("Emulated cards need ONNX Runtime. Run `pip install onnxruntime`.")
    return "ONNX Runtime is installed"


def _sandbox() -> str:
    sandbox.check()
    return "workers get their own namespaces"


def _cpus(layout: Layout) -> str:
    count = len(sysfs.online_cpus(layout.sysfs))
    if count < 2:
        raise Drawback("With one CPU, VMs overlap an emulated card. Use two or more for steady shares.")
    return f"{count} online"


def _resources(layout: Layout) -> dict[str, Resource]:
    with contextlib.closing(Ledger(layout.state, writable=False)) as ledger:
        return ledger.resources()


def _ledger(layout: Layout) -> str:
    resources = _resources(layout)
    for resource in resources.values():
        if resource.state == State.QUARANTINED:
            raise NotReady(f"The {describe(resource.key)} is quarantined: {resource.problem} Then {resource.retry}.")
    return f"{len(resources)} resources in {layout.state}"


def _libvirt(uri: str) -> str:
    connection = domains.connection(uri)
    with domains.explained("find QEMU; install qemu-system-x86 (qemu-kvm on Fedora)"):
        versions = {"libvirt": connection.getLibVersion(), "QEMU": connection.getVersion()}
    oldest = {"libvirt": _OLDEST_LIBVIRT, "QEMU": _OLDEST_QEMU}
    found = [
        _at_least(name, (number // 10**6, number // 1000 % 1000), oldest[name]) for name, number in versions.items()
    ]
    return f"{' and '.join(found)} at {uri}"


def _kvm() -> str:
    if machine.is_root() and os.path.exists("/dev/kvm") and not os.stat("/dev/kvm").st_mode & stat.S_IWGRP:
        raise Drawback(
            "Only root may open /dev/kvm, so VMs are emulated, and a libvirtd that sees it is very slow. "
            "Give it to the group kvm with mode 660, as udev does, and restart libvirtd."
        )
    if not machine.has_kvm():
        raise Drawback("VMs are emulated, and slow. Turn on virtualization in the firmware or the outer hypervisor.")
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        raise Drawback("This user cannot open /dev/kvm, so its VMs are emulated. Join the group kvm.")
    return "VMs run at full speed"


def _transport() -> str:
    emulator = emulators.default_for(os.uname().machine)
    if emulator is not None and emulators.has_vfio_user(emulator):
        return f"{emulator} has vfio-user and ivshmem"
    return "ivshmem; vfio-user needs QEMU 10.1.1 or later, such as `vnpu private-qemu` unpacks"


def _podman() -> str:
    version = re.findall(r"\d+", tools.run("podman", "--version", timeout=30).stdout)
    if not machine.is_root():
        user, ranges = pwd.getpwuid(os.geteuid()).pw_name, Path("/etc/subuid")
        if not ranges.exists() or not re.search(rf"^({re.escape(user)}|{os.geteuid()}):", ranges.read_text(), re.M):
            raise Drawback(f"{user} has no range in /etc/subuid, which most images need. See `usermod --add-subuids`.")
    return _at_least("podman", tuple(map(int, version[:3])), _OLDEST_PODMAN)


def _confinement(layout: Layout) -> str:
    enforcing = layout.sysfs / "fs/selinux/enforce"
    if enforcing.exists() and enforcing.read_text().strip() == "1":
        raise Drawback(
            "SELinux is enforcing, and vnpu has no policy for it yet. If a VM or container cannot reach its "
            "slice, `ausearch -m avc -ts recent | audit2allow` shows the rules that it needs."
        )
    apparmor = layout.sysfs / "module/apparmor/parameters/enabled"
    if apparmor.exists() and apparmor.read_text().strip() == "Y":
        return (
            "AppArmor needs no rule for ivshmem. For vfio-user, add `/run/vnpu/*/ports/*/vfio.sock rw,` to "
            "/etc/apparmor.d/local/abstractions/libvirt-qemu"
        )
    return "no rule is needed: neither SELinux nor AppArmor is on"
