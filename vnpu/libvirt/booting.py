"""Waiting for a guest that has just been started, and setting it up."""

import logging
import math
import time
from dataclasses import replace
from pathlib import Path

from vnpu.libvirt import seed
from vnpu.libvirt.guest_agent import Guest
from vnpu.types import vm_files
from vnpu.types.errors import NotReady, VnpuError
from vnpu.types.plan import Step
from vnpu.types.vm_files import GuestOrder

log = logging.getLogger(__name__)
_FIRST_BOOT_TIMEOUT = 1200  # The agent is installed late in it, perhaps while many others boot.
_USER_DATA_TIMEOUT = 1800
_QUESTION_TIMEOUT = 120
_AGENT_START_TIMEOUT = 120
_ADVICE = "Use an image that has cloud-init or qemu-guest-agent, and boots with this firmware."
_FAILED, _NO_SUCH_COMMAND = 1, 127
# A bare folder of that name has no origin.
_LACKS_NUMPY = "from importlib.util import find_spec; print(not getattr(find_spec('numpy'), 'origin', None))"


class SetUpGuest(Step, action="vm.guest", summary="waiting for its guest, then setting it up"):
    """A VM that is off is set up when `vnpu start` starts it."""

    waits = True
    uri: str
    uuid: str
    folder: Path
    order: GuestOrder | None
    cloud_init: bool = False

    def do(self) -> None:
        if self.order is None or not (guest := Guest(self.uri, self.uuid)).running:
            return
        console = self.folder / vm_files.CONSOLE_LOG
        if self.cloud_init:
            guest.wait_for_boot(console, _FIRST_BOOT_TIMEOUT, _ADVICE, _ConsoleWatch(guest.name))
            _set_up_across_reboots(guest, console, self.order)
            _check_numpy(guest, self.order)
        else:
            guest.wait_for_boot(console)
            guest.set_up(self.order)

    def repair(self) -> None:
        replace(self, order=self.order and replace(self.order, repair=True)).do()


class _ConsoleWatch:
    """Ends the long wait for an agent that will never come. Until there is one, a guest has only its console."""

    def __init__(self, name: str) -> None:
        self._name, self._deadline = name, math.inf

    def __call__(self, console: str) -> None:
        if reason := seed.FAILURE.search(console):
            raise NotReady(f"cloud-init could not install vnpu in the VM '{self._name}': {reason[1][:300]}")
        if seed.FINISHED.search(console):
            self._deadline = min(self._deadline, time.monotonic() + _AGENT_START_TIMEOUT)
        if time.monotonic() > self._deadline:
            raise NotReady(
                f"cloud-init has finished in the VM '{self._name}', and no guest agent answers. Let the image use "
                "the NoCloud source, and leave `vendor_data` on in the user data."
            )


def _set_up_across_reboots(guest: Guest, console: Path, order: GuestOrder) -> None:
    """User data may end with a reboot, which then comes just as the guest is being set up."""
    deadline = time.monotonic() + _FIRST_BOOT_TIMEOUT
    while time.monotonic() < deadline:
        boot = None
        try:
            boot = guest.boot_id()
            _wait_for_cloud_init(guest)
            guest.set_up(order)
            if _stays_up(guest, boot):
                return
        except VnpuError:
            if _stays_up(guest, boot):
                raise
        time.sleep(1)
        guest.wait_for_boot(console, advice="It went away after cloud-init. Check that the user data leaves it up.")
    raise NotReady(f"The VM '{guest.name}' keeps rebooting. Check its user data.")


def _stays_up(guest: Guest, boot: bytes | None) -> bool:
    try:
        state = guest.run(["systemctl", "is-system-running"], timeout=_QUESTION_TIMEOUT).stdout
        return state != b"stopping\n" and boot in (None, guest.boot_id())
    except NotReady:
        # An agent that still answers has refused the command, as some distributions' do.
        return boot is None and guest.answers()


def _wait_for_cloud_init(guest: Guest) -> None:
    """A failure is the user data's, and no reason to take the VM away from one who wants to look into it."""
    status = guest.run(["cloud-init", "status", "--wait"], timeout=_USER_DATA_TIMEOUT).status
    if status == _FAILED:
        log.warning("cloud-init failed in the VM '%s'. See its /var/log/cloud-init-output.log.", guest.name)
    elif status == _NO_SUCH_COMMAND:
        log.warning("The VM '%s' has no cloud-init, so it gets no host name, keys or user data.", guest.name)


def _check_numpy(guest: Guest, order: GuestOrder) -> None:
    """Stock images lack it. Containers bring their own."""
    if not order.cards or order.spec.containers:
        return
    if guest.run(["/usr/bin/python3", "-c", _LACKS_NUMPY], timeout=_QUESTION_TIMEOUT).stdout == b"True\n":
        log.warning(
            "The VM '%s' has no numpy, which programs need to use its vNPU. Add `packages: [python3-numpy]` to its "
            "user data or, if it reaches no mirror, install that in the image.",
            guest.name,
        )
