"""Where things live. Two state folders share nothing but the cache."""

import hashlib
from pathlib import Path

from vnpu.types.frozen import frozen


@frozen
class Layout:
    state: Path
    id: str  # Short, and made from the state folder's path.
    is_default: bool
    run: Path
    cache: Path
    cdi: Path
    vm_files: Path
    sysfs: Path

    @property
    def slices(self) -> Path:
        return self.run / "slices"

    @property
    def cdi_kind(self) -> str:
        return "vnpu.local/slice" if self.is_default else f"vnpu.local/slice-{self.id}"

    def cdi_file(self, name: str) -> Path:
        return self.cdi / self.cdi_file_name(name)

    def cdi_file_name(self, name: str) -> str:
        return f"vnpu-{self.id}-{name}.json"

    def card_folder(self, name: str) -> Path:
        return self.run / "cards" / name

    def port_folder(self, name: str) -> Path:
        return self.run / "ports" / name

    def vm_folder(self, name: str) -> Path:
        return self.vm_files / f"vnpu-{self.id}-{name}"

    def image_folder(self, name: str) -> Path:
        return self.vm_files / f"vnpu-{self.id}.image-{hashlib.sha256(name.encode()).hexdigest()[:16]}"

    def podman_name(self, name: str) -> str:
        return f"vnpu-{name}" if self.is_default else f"vnpu-{self.id}-{name}"
