"""Checks of the host, each with its fix. What can be tried is tried, and nothing of it is kept."""

import contextlib
import functools
import os
import pwd
import re
import stat
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from vnpu.card.children import try_engine
from vnpu.containers import podman
from vnpu.ledger.store import Ledger
from vnpu.libvirt import domains, emulators
from vnpu.linux import apparmor, kvm, machine, program_groups, sandbox, services, sysfs, systemd, tools
from vnpu.manager import state_folder
from vnpu.tools import doctor_hardware as hardware
from vnpu.tools import security_rules
from vnpu.tools.doctor_hardware import Drawback
from vnpu.types.engines import CardSettings
from vnpu.types.errors import NotReady, VnpuError
from vnpu.types.layout import Layout
from vnpu.types.plan import Resource, State
from vnpu.types.records import Card, describe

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
        "programs": _programs,
        "cpus": lambda: _cpus(layout),
        "services": lambda: _services(layout),
        "ledger": lambda: _ledger(layout),
        "libvirt": lambda: _libvirt(uri),
        "kvm": lambda: _kvm(uri),
        "transport": _transport,
        "disk-tools": _disk_tools,
        "guest-image": _guest_image,
        "podman": _podman,
        "confinement": lambda: _confinement(layout),
        "iommu": lambda: hardware.iommu(topology()),
        "modules": lambda: hardware.modules(layout, topology()),
        "groups": lambda: hardware.groups(topology()),
        "memlock": lambda: hardware.memlock(topology()),
        "boot": lambda: hardware.boot(layout, any(resource.is_on_hardware for resource in _resources(layout).values())),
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


def _try_worker(sandboxed: bool) -> None:
    try_engine(CardSettings("", tuple(os.sched_getaffinity(0))[:1], sandbox=sandboxed))


def _engine() -> str:
    _try_worker(sandboxed=False)
    return "ONNX Runtime ran a model"


def _sandbox() -> str:
    sandbox.check()
    try:
        _try_worker(sandboxed=True)
    except NotReady:
        _try_worker(sandboxed=False)  # If that fails too, the engine is the cause.
        raise
    return "a worker ran a model in its own namespaces"


def _programs() -> str:
    try:
        program_groups.check()
    except NotReady as refusal:
        raise Drawback(str(refusal)) from None
    return "a cgroup can hold programs to their slices"


def _services(layout: Layout) -> str:
    if not systemd.is_running():
        raise Drawback(
            "No systemd manages this user's services, so an emulated card that is killed stays down until the next "
            "vnpu command. Run `vnpu restore` at boot."
        )
    cards = [resource.record.name for resource in _resources(layout).values() if isinstance(resource.record, Card)]
    for name in cards:
        if not systemd.unit_file(services.unit_name(services.CARD, layout.card_folder(name)), lasting=True).exists():
            raise Drawback(
                f"The card '{name}' was not started as a service. Stop its supervisor_pid at a quiet time, and run "
                "`vnpu restore`."
            )
    if cards and not systemd.outlives_logins():
        raise Drawback("This user's cards stop at logout. Run `sudo loginctl enable-linger $USER`.")
    return "emulated cards run as systemd services"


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
    state_folder.check_is_no_copy(layout)
    state_folder.check_nothing_unknown(layout, resources)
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


def _kvm(uri: str) -> str:
    if machine.is_root() and os.path.exists("/dev/kvm") and not os.stat("/dev/kvm").st_mode & stat.S_IWGRP:
        raise Drawback(
            "Only root may open /dev/kvm, so VMs are emulated, and a libvirtd that sees it is very slow. "
            "Give it to the group kvm with mode 660, as udev does, and restart libvirtd."
        )
    if not machine.has_kvm():
        raise Drawback("VMs are emulated, and slow. Turn on virtualization in the firmware or the outer hypervisor.")
    try:
        kvm.try_vm()
    except PermissionError:
        raise Drawback("This user cannot open /dev/kvm, so its VMs are emulated. Join the group kvm.") from None
    except OSError as error:
        raise NotReady(f"KVM cannot make a VM: {error.strerror}. Stop any other hypervisor; see `dmesg`.") from None
    if not domains.observe(uri).kvm:
        raise Drawback(f"The libvirt at {uri} has not found KVM, so VMs are emulated. Restart its daemon.")
    if kvm.lacks_s2fwb():
        raise Drawback(
            "This CPU lacks FEAT_S2FWB, so a VM under KVM cannot have a slice of an emulated card. "
            "Give those to containers. Real cards are not affected."
        )
    return "KVM made a VM, and libvirt uses it"


def _transport() -> str:
    emulator = emulators.default_for(os.uname().machine)
    if emulator is None or not (found := emulators.probe(emulator)).version:
        raise NotReady("No QEMU runs here. Install qemu-system-x86 or qemu-system-arm (qemu-kvm on Fedora).")
    has_vfio_user, newer = found.has_vfio_user, "vfio-user needs QEMU 10.1.1 or later"
    if not found.lacks_ivshmem:
        rest = " and vfio-user" if has_vfio_user else f"; {newer}, such as `vnpu private-qemu` unpacks"
        return f"{emulator} has ivshmem{rest}"
    if not has_vfio_user:
        raise NotReady(
            f"{emulator} has no ivshmem-doorbell, and {newer}. So an emulated card can serve only containers. "
            "Install another build of QEMU, and name it as `emulator`."
        )
    return f"{emulator} has vfio-user, and no ivshmem"


def _guest_image() -> str:
    if tools.find("mmdebstrap") is None:
        raise Drawback("Without mmdebstrap, `vnpu demo` and `vnpu guest-image` fail. Install it, or use cloud images.")
    return "mmdebstrap is there to build it"


def _podman() -> str:
    version = tuple(map(int, re.findall(r"\d+", tools.run("podman", "--version", timeout=30).stdout)[:3]))
    if version < (4,):
        raise NotReady("This podman is older than 4.0, and cannot start vnpu's containers. Install 4.3 or later.")
    podman.check_works()
    if not machine.is_root():
        user, ranges = pwd.getpwuid(os.geteuid()).pw_name, Path("/etc/subuid")
        if not ranges.exists() or not re.search(rf"^({re.escape(user)}|{os.geteuid()}):", ranges.read_text(), re.M):
            raise Drawback(f"{user} has no range in /etc/subuid, which most images need. See `usermod --add-subuids`.")
    return _at_least("podman", version, _OLDEST_PODMAN)


def _confinement(layout: Layout) -> str:
    if rules := security_rules.missing(layout.sysfs):
        raise Drawback(
            f"This host lacks {', and '.join(rule.purpose for rule in rules)}. Run `sudo vnpu install-rules`."
        )
    if security_rules.has_selinux(layout.sysfs):
        return "SELinux has vnpu's module and labels"
    if apparmor.is_on(layout.sysfs):
        return "AppArmor is on; each VM is granted its own sockets as it is defined"
    return "no rule is needed: neither SELinux nor AppArmor is on"
