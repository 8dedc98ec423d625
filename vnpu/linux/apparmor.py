"""What vnpu adds to libvirt's AppArmor profiles, in the places that libvirt leaves for additions.

libvirt grants a VM neither a vfio-user socket, nor a hot-plugged ivshmem one, nor the files of a private QEMU.
"""

from collections.abc import Iterable
from pathlib import Path

from vnpu.linux import files, machine, tools
from vnpu.types.errors import NotReady

PROFILES = Path("/etc/apparmor.d")
_DAEMONS = ("usr.sbin.libvirtd", "usr.sbin.virtqemud")
_TIMEOUT = 300


def is_on(sysfs: Path = Path("/sys")) -> bool:
    enabled = sysfs / "module/apparmor/parameters/enabled"
    return enabled.exists() and enabled.read_text().strip() == "Y" and tools.find("apparmor_parser") is not None


def load(profile: Path) -> None:
    tools.run("apparmor_parser", "--replace", "--skip-cache", profile, timeout=_TIMEOUT)


def grant(uuid: str, sockets: Iterable[str], private_qemu: Path | None, is_running: bool) -> None:
    """Make these all that vnpu grants one VM. No other VM gains anything."""
    profile = PROFILES / "libvirt" / f"libvirt-{uuid}"
    own = profile.with_suffix(".vnpu")
    rules = [f"{_quoted(socket)} rw,\n" for socket in sockets]
    rules += [f"{_quoted(private_qemu.parent, '/**')} rmix,\n"] if private_qemu else []
    if "".join(rules) == (own.read_text() if own.exists() else ""):
        return
    if not machine.is_root():
        raise NotReady("libvirt confines this VM with AppArmor, and only root can let it use vfio-user. Use sudo.")
    if rules:
        _include(profile, own)
        own.write_text("".join(rules))
    else:
        own.unlink()
    if is_running and profile.with_suffix(".files").exists():  # Else this VM is not confined.
        load(profile)


def let_libvirt_run(emulator: Path) -> None:
    """libvirt asks an emulator what it can do, and may itself run only programs in the system's folders."""
    rule = f"{_quoted(emulator)} PUx,"
    for profile in (PROFILES / name for name in _DAEMONS if is_on() and (PROFILES / name).exists()):
        local = PROFILES / "local" / profile.name
        if local.exists() and rule in local.read_text():
            continue
        if not machine.is_root():
            raise NotReady(
                f"AppArmor does not let libvirt run {emulator}. Run vnpu with sudo, install QEMU 10.1.1 or later, "
                f"or add `{rule}` to {local} and reload that profile."
            )
        with local.open("a") as file:
            file.write(f"\n{rule}  # vnpu's private QEMU\n")
        if not (PROFILES / "disable" / profile.name).exists():
            load(profile)


def _include(profile: Path, own: Path) -> None:
    """libvirt makes a VM's profile from its template at the first start, and keeps one that is there."""
    if profile.exists():
        text = profile.read_text()
    else:
        text = profile.with_name("TEMPLATE.qemu").read_text().replace("LIBVIRT_TEMPLATE", profile.name)
        text = _with_line(text, f"#include <libvirt/{profile.name}.files>")
    files.replace(profile, _with_line(text, f"include if exists <libvirt/{own.name}>"))


def _with_line(profile: str, line: str) -> str:
    body, brace, rest = profile.rpartition("}")
    return profile if line in profile else f"{body}  {line}\n{brace}{rest}"


def _quoted(path: str | Path, pattern: str = "") -> str:
    literal = "".join(
        f"\\{character}" if character in '\\"*?[]{}^@' else character for character in str(Path(path).resolve())
    )
    return f'"{literal}{pattern}"'
