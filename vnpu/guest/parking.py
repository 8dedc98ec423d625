"""An agent's device, which goes away while its VM is saved or migrated, and then comes back as a new one."""

import os
import time
from pathlib import Path

from vnpu.guest import detour, pci
from vnpu.guest.detour import Detour, SerialPort
from vnpu.guest.link import Link
from vnpu.guest.relay import Relay
from vnpu.linux import vnpu_devices
from vnpu.linux.loop import Loop
from vnpu.types.errors import NotReady
from vnpu.wire.window import Identity

LOOK_EVERY = 0.1
_SETTLING = 0.2  # The kernel lists a device before it has given its BARs a place.


class Driven:
    def __init__(self, device: pci.Device | Detour, identity: Identity, loop: Loop) -> None:
        self.device, self._loop = device, loop
        try:
            self.link = Link(device, identity)
            self.link.reset() if isinstance(device, Detour) else self.link.start()
        except NotReady:
            device.close()
            raise
        self.relay = Relay(device, self.link, loop)
        if device.interrupt is not None:
            loop.watch(device.interrupt, device.clear_interrupt)

    def close(self) -> None:
        """Its mappings go with this object."""
        self.relay.drop_all()
        for descriptor in (self.device.interrupt, self.device.recall):
            if descriptor is not None:
                self._loop.forget(descriptor)
        self.device.close()


class Search:
    """For the device of that name, once the one that was let go has left, and until then for a detour."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._sysfs, self._name, self._old = folder, folder.parents[3], name, _identity_of(folder)
        self._first = self._seen = self._devices()
        self._changed_at = self._looked_at = time.monotonic()
        descriptor = detour.open_port(self._sysfs, name)
        self.port = None if descriptor is None else SerialPort(descriptor)

    def accept_old(self) -> None:
        """The host has given up unplugging it."""
        self._old, self._first = None, set()

    def device(self) -> vnpu_devices.VnpuDevice | None:
        if self.port is not None and self.port.has_ended:
            self.accept_old()
        if (now := time.monotonic()) < self._looked_at + LOOK_EVERY:
            return None
        self._looked_at = now
        if (devices := self._devices()) != self._seen:
            self._seen, self._changed_at = devices, now
        if self._old in devices or devices <= self._first or now - self._changed_at < _SETTLING:
            return None
        vnpu_devices.enable_all(self._sysfs)
        return next((found for found in vnpu_devices.find(self._sysfs) if found.identity.name == self._name), None)

    def close(self) -> None:
        """That tells the host to take the detour away."""
        if self.port is not None:
            os.close(self.port.descriptor)

    def _devices(self) -> set[int | None]:
        return set(map(_identity_of, self._folder.parent.iterdir())) - {None}


def _identity_of(folder: Path) -> int | None:
    """sysfs gives a new device a new inode, even at the same address."""
    try:
        return folder.stat().st_ino
    except OSError:
        return None
