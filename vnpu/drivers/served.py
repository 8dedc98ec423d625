"""What the emulated card and a guest's vNPU share: a daemon that serves each slice as a socket."""

import os
import shutil
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from vnpu.containers import cdi, hook
from vnpu.linux import daemons, files
from vnpu.linux.machine import make_folder
from vnpu.linux.program_groups import ProgramGroup
from vnpu.sched import policies
from vnpu.sched.allowances import Node
from vnpu.types.codec import from_plain, to_plain
from vnpu.types.driver import Reading
from vnpu.types.errors import BadInput, VnpuError
from vnpu.types.host import Host
from vnpu.types.layout import Layout
from vnpu.types.plan import Resource, Step
from vnpu.types.records import LEASE_SEPARATOR, Attachment, Card, Grant, Slice
from vnpu.types.reports import GuestSlice, Usage
from vnpu.types.spec import SliceSpec
from vnpu.types.units import MIB, WHOLE, percent
from vnpu.wire import control, notices, sockets
from vnpu.wire.sockets import SLICE_SOCKET

PAUSE_TIMEOUT = 60.0


def make_daemon_folder(folder: Path) -> Path:
    make_folder(folder.parent.parent, 0o711)
    make_folder(folder, 0o700)
    return folder


class ServeSlice(Step, action="served.slice", summary="cutting it from its card"):
    card_folder: Path
    folder: Path
    node: Node

    def do(self) -> None:
        """It takes the slice from any other card that serves it, so the step before also undoes a move."""
        make_folder(self.folder.parent, 0o700)
        own, name, listed = self.card_folder.name, self.node.name, sockets.cards_of(self.folder)
        folders = (self.card_folder.with_name(card) for card in listed if card != own)
        if others := [folder for folder in folders if daemons.pid_of(folder) is not None]:
            notices.pause([*others, self.card_folder], PAUSE_TIMEOUT, name=name)
            self._list_cards(*(folder.name for folder in others), own)
            control.call(self.card_folder, "drop_slice", name=name, has_moved=True)  # Its sockets may be the other's.
        control.call(self.card_folder, "put_slice", **to_plain(self.node))
        for folder in others:
            control.call(folder, "drop_slice", name=name, has_moved=True)
        if listed != [own]:
            self._list_cards(own)

    def _list_cards(self, *names: str) -> None:
        files.replace(self.folder / sockets.CARDS_FILE, " ".join(names))

    def undo(self, _: None) -> None:
        if daemons.pid_of(self.card_folder) is not None:
            control.call(self.card_folder, "drop_slice", name=self.node.name)
        if (group := ProgramGroup(self.folder)).exists():  # A killed supervisor has left it.
            group.remove()
        shutil.rmtree(self.folder, ignore_errors=True)


class ExposeSocket(Step, action="served.cdi", summary="setting its CDI file"):
    path: Path
    cdi_name: str | None  # None for a slice that a VM has.
    socket_folder: Path
    has_hook: bool = False

    def do(self) -> None:
        name, folder = self.cdi_name, self.socket_folder
        entry = hook.entry(folder) if self.has_hook else None
        cdi.put(self.path, cdi.device_file(name, folder, daemons.PACKAGE_FOLDER, entry) if name else None)

    def undo(self, _: None) -> None:
        cdi.put(self.path, None)


class ServedDriver:
    enforced_by: str
    can_hold_programs = False

    def policy_named(self, value: str) -> str:
        return policies.policy_named(value)

    def carve(self, card: Card, request: SliceSpec, whole_memory: int, owner: str | None) -> list[Grant]:
        if request.via not in (None, "passthrough"):
            raise BadInput(f"The card '{card.name}' is a vNPU and has no {request.via}. Leave out `via`.")
        share = WHOLE if request.share is None else request.share
        memory = request.memory or (whole_memory if share == WHOLE else whole_memory * share // WHOLE // MIB * MIB)
        if request.template:
            raise BadInput(f"There is no template '{request.template}' here. See `vnpu template-list {card.name}`.")
        if request.nic:
            raise BadInput(f"The card '{card.name}' is a vNPU, and has no NIC settings. Leave them out.")
        if request.decoders or request.encoders or request.bitstream:
            raise BadInput(f"The card '{card.name}' is a vNPU, and has no video engine or bitstream. Leave that out.")
        if request.via == "passthrough" and (request.parent or (share, memory) != (WHOLE, whole_memory)):
            raise BadInput("`via: passthrough` gives a whole card. Leave out `share`, `memory` and `from`.")
        grant = Grant(share, max(memory, MIB), request.via or "time-slice", self.enforced_by)
        policy = request.policy and self.policy_named(request.policy)
        return [replace(grant, priority=request.priority, ceiling=request.ceiling, policy=policy)]

    def pick_instance(
        self, host: Host, card: Card, grant: Grant, name: str, siblings: Sequence[Grant], held: Collection[str]
    ) -> Grant:
        return grant

    def setups(self, host: Host, card: Card, granted: Slice) -> tuple[Resource, ...]:
        return ()

    def attachment(self, host: Host, card: Card, grant: Grant, name: str, owner: str | None) -> Attachment:
        layout = host.layout
        return Attachment("socket", str(layout.slices / name / SLICE_SOCKET), f"{layout.cdi_kind}={name}")

    def slice_steps(self, host: Host, card: Card, granted: Slice) -> tuple[Step, ...]:
        layout, folder = host.layout, host.layout.slices / granted.name
        serve = ServeSlice(layout.card_folder(granted.card), folder, Node.of(granted))
        path, name = layout.cdi_file(granted.name), granted.attachment.cdi_name
        return serve, ExposeSocket(path, name, folder, self.can_hold_programs)

    def read(self, layout: Layout, card: Card, slices: Sequence[Slice]) -> Reading:
        try:
            details = control.call(layout.card_folder(card.name), "status")
        except VnpuError as error:
            return Reading(problem=str(error))
        served = details.pop("slices")
        if not details.pop("configured", True):
            return Reading(problem="The card has not finished starting.")
        broken = {granted.name for granted in slices if not self._attached(layout, granted)}
        reading = Reading(details, {name: from_plain(Usage, use) for name, use in served.items() if name not in broken})
        for name, lease in served.items():
            held, _, inner = name.partition(LEASE_SEPARATOR)
            if inner:
                parent, ceiling = lease["parent"].partition(LEASE_SEPARATOR)[2], lease["ceiling"]
                terms = percent(lease["share"]), lease["memory"], lease["priority"], ceiling and percent(ceiling)
                own = GuestSlice(inner, *terms, parent or None, reading.slices[name])
                reading.guest_slices.setdefault(held, []).append(own)
        return reading

    def _attached(self, layout: Layout, granted: Slice) -> bool:
        # Every command asks this of every slice, and making a Path costs more than the look itself.
        return os.access(f"{layout.cdi}/{layout.cdi_file_name(granted.name)}", os.F_OK)
