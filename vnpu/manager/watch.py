"""Following cards as they come, go and fail, and telling the owner of each slice that it concerns."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple
from xml.sax.saxutils import quoteattr

from vnpu.libvirt import domains
from vnpu.libvirt.guest_agent import Guest
from vnpu.logs.events import announce
from vnpu.manager import reports
from vnpu.manager.core import Manager
from vnpu.types.errors import VnpuError
from vnpu.types.records import Slice, Vm, is_vm
from vnpu.wire.sockets import DEVICES_FOLDER, STATE_FILE

log = logging.getLogger(__name__)
NAMESPACE = "urn:vnpu:health:1"
_QUIET = 1.0  # A card comes with a burst of events.
_GUEST_TIMEOUT = 10


def events(interval: float) -> Iterator[bool]:
    """Yields at once, after each burst of device events, and every `interval`, since a failure makes none.

    True if a device has appeared.
    """
    try:
        import pyudev

        monitor = pyudev.Monitor.from_netlink(pyudev.Context(), source="kernel")
    except (ImportError, OSError) as error:  # As in a guest.
        log.warning(
            "Devices are looked at only every %g s (%s). pyudev and libudev would tell at once.", interval, error
        )
        while True:
            yield True
            time.sleep(interval)
    for subsystem in ("pci", "mdev"):
        monitor.filter_by(subsystem)
    monitor.start()
    yield False
    while True:
        actions: list[str] = []
        with contextlib.suppress(OSError):  # Its queue overflowed, which is also news.
            while device := monitor.poll(_QUIET if actions else interval):
                actions.append(device.action)
        yield "add" in actions


class SliceEvent(NamedTuple):
    slice: str
    owner: str | None
    state: str
    problem: str | None


class Watcher:
    def __init__(self, tell: Callable[[SliceEvent], None]) -> None:
        self._tell = tell
        self._known: dict[tuple[str, str | None], str | None] = {}

    def look(self, manager: Manager, appeared: bool) -> None:
        if appeared:
            # Only what has lapsed for lack of its card: whatever else has changed was somebody's decision.
            manager.recovery.restore([f"slice/{name}" for (name, _), problem in self._known.items() if problem])
        now = {
            (report.name, report.owner): report.problem for report in reports.slices(manager) if not report.is_changing
        }
        for (name, owner), problem in now.items():
            if problem != self._known.get((name, owner)):
                state = "unavailable" if problem else "available"
                self._tell(SliceEvent(name, owner, state, problem))
                message = f"The slice '{name}' is {state}. {problem or ''}".strip()
                announce(log, f"slice-{state}", message, slice=name, owner=owner)
                try:
                    _tell_owner(
                        manager, manager.record(Slice, name), {n: p for (n, o), p in now.items() if o == owner and p}
                    )
                except (VnpuError, OSError) as error:
                    log.warning("Cannot tell the owner of '%s': %s", name, error)
        self._known = now


def _tell_owner(manager: Manager, granted: Slice, problems: dict[str, str]) -> None:
    """In a file that only the owner can see, and for a VM in its metadata too, which raises a libvirt event."""
    state = f"unavailable: {problems[granted.name]}\n" if granted.name in problems else "available\n"
    if not is_vm(granted.owner):
        if (manager.layout.slices / granted.name).exists():
            (manager.layout.slices / granted.name / STATE_FILE).write_text(state)
        return
    vm = manager.record(Vm, str(granted.owner).partition("/")[2])
    guest, libvirt = Guest(vm.uri, vm.uuid), domains.bindings()
    if guest.running:
        listed = "".join(
            f"<slice name={quoteattr(name)} problem={quoteattr(text)}/>" for name, text in problems.items()
        )
        with domains.explained("mark the domain"):
            mark = f"<unavailable>{listed}</unavailable>" if listed else None
            domain = domains.require(vm.uri, vm.uuid)
            domain.setMetadata(
                libvirt.VIR_DOMAIN_METADATA_ELEMENT, mark, "health", NAMESPACE, libvirt.VIR_DOMAIN_AFFECT_LIVE
            )
        if vm.spec.agent:
            script = f'mkdir -p "$0" && cat > "$0/{STATE_FILE}"'
            guest.run(["sh", "-c", script, str(DEVICES_FOLDER / granted.name)], state.encode(), _GUEST_TIMEOUT)
