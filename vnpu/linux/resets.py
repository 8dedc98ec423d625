"""Which PCI functions still hold a tenant's state. A reboot resets them all, so the marks are kept in /run."""

import hashlib
import os
from pathlib import Path

from vnpu.linux import machine


def _prefix(sysfs: Path) -> Path:
    return machine.find_layout().run.with_name(f"unreset-{hashlib.sha256(os.fsencode(sysfs)).hexdigest()[:8]}-")


def last_tenants(sysfs: Path) -> dict[str, str]:
    """By address, the key of the VM that has had each since it was last reset."""
    prefix = _prefix(sysfs)
    return {mark.name.removeprefix(prefix.name): mark.read_text() for mark in prefix.parent.glob(f"{prefix.name}*")}


def mark(sysfs: Path, address: str, tenant: str | None) -> None:
    """None says that it is clean."""
    path = Path(f"{_prefix(sysfs)}{address}")
    if tenant is None:
        path.unlink(missing_ok=True)
    else:
        machine.make_folder(path.parent, 0o711)
        path.write_text(tenant)


def cause(address: str, tenant: str) -> str:
    return f"it could not be reset after the VM '{tenant.partition('/')[2]}' had it (see `vnpu card-enable {address}`)"
