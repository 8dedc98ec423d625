"""An agent's device, which goes away while its VM is saved or migrated, and then comes back as a new one."""

import time
from pathlib import Path

from vnpu.guest import pci
from vnpu.guest.link import Link
from vnpu.guest.relay import Relay
from vnpu.linux import vnpu_devices
from vnpu.linux.loop import Loop
from vnpu.types.errors import NotReady
from vnpu.wire.window import Identity

LOOK_EVERY = 0.1
_SETTLING = 0.2  # The kernel lists a device before it has given its BARs a place.


class Driven:
    def __init__(self, folder: Path, identity: Identity, loop: Loop) -> None:
        self.folder, self._loop = folder, loop
        vnpu_devices.remember(folder, identity)
        self.device = pci.open_device(folder)
        try:
            self.link = Link(self.device, identity)
            self.link.start()
        except NotReady:
            self.device.close()
            raise
        self.relay = Relay(self.device, self.link, loop)
        if self.device.interrupt is not None:
            loop.watch(self.device.interrupt, self.device.clear_interrupt)

    def close(self) -> None:
        """Its mappings go with this object."""
        self.relay.drop_all()
        for descriptor in (self.device.interrupt, self.device.recall):
            if descriptor is not None:
                self._loop.forget(descriptor)
        self.device.close()


class Search:
    """For the device of that name, once the one that was let go has left."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._sysfs, self._name, self._old = folder, folder.parents[3], name, _identity_of(folder)
        self._seen, self._changed_at = self._devices(), time.monotonic()

    def step(self) -> vnpu_devices.VnpuDevice | None:
        if (devices := self._devices()) != self._seen:
            self._seen, self._changed_at = devices, time.monotonic()
        if self._old in devices or time.monotonic() - self._changed_at < _SETTLING:
            return None
        vnpu_devices.enable_all(self._sysfs)
        return next((found for found in vnpu_devices.find(self._sysfs) if found.identity.name == self._name), None)

    def _devices(self) -> set[int | None]:
        return set(map(_identity_of, self._folder.parent.iterdir())) - {None}


def _identity_of(folder: Path) -> int | None:
    """sysfs gives a new device a new inode, even at the same address."""
    try:
        return folder.stat().st_ino
    except OSError:
        return None
