"""A VM's serial console, and its log."""

import os
import re
from pathlib import Path

from vnpu.libvirt import domains
from vnpu.linux import tools
from vnpu.types.errors import NotFound, NotReady, VnpuError

_MOST_BYTES = 4 << 20  # virtlogd rolls a log over at half of this, but a plain file grows for as long as a guest likes.
_ESCAPE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*\x07?|[ -/]*[0-~])")


def command(uri: str, name: str, force: bool) -> list[str]:
    domain = domains.named(uri, name)
    if not domain.running:
        raise VnpuError(f"The VM '{domain.name}' is {domain.state}. Start it with `vnpu start {domain.name}`.")
    virsh = tools.find("virsh")
    if virsh is None:
        raise NotReady("A console needs virsh. Install libvirt's clients.")
    return [virsh, "--connect", uri, "console", "--domain", domain.uuid, *["--force"] * force]


def log_lines(uri: str, name: str) -> list[str]:
    """Without control codes, by which a guest could drive the host's terminal."""
    path = _log_file(uri, name)
    try:
        with path.open("rb") as file:
            file.seek(max(os.fstat(file.fileno()).st_size - _MOST_BYTES, 0))
            text = file.read(_MOST_BYTES).decode(errors="replace")
    except FileNotFoundError:
        return []  # It has never been started.
    except OSError as error:
        raise NotReady(f"Cannot read {path}: {error.strerror}. Run this as the user that libvirt runs as.") from error
    lines = _ESCAPE.sub("", text).removesuffix("\n").split("\n") if text else []
    return ["".join(filter(str.isprintable, line.expandtabs())) for line in lines]


def _log_file(uri: str, name: str) -> Path:
    from vnpu.libvirt.domxml import xml

    if domains.is_remote(uri):
        raise NotReady(f"The log is a file on the host of {uri}. Run vnpu there.")
    domain = domains.named(uri, name)
    root = xml.parse(domains.xml_of(uri, domain.uuid, inactive=False), "domain")
    for device in (*root.findall("devices/serial"), *root.findall("devices/console")):
        log, source = device.find("log"), device.find("source") if device.get("type") == "file" else None
        if path := (log is not None and log.get("file")) or (source is not None and source.get("path")):
            return Path(path)
    raise NotFound(
        f"The VM '{domain.name}' keeps no console log. Give its <serial> a <log file=...> with `virsh edit`."
    )
