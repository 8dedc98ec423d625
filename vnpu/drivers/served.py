"""What the emulated card and a guest's vNPU share: a daemon that serves each slice as a socket."""

import os
import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from vnpu.host import cdi_files, daemons
from vnpu.host.machine import make_folder
from vnpu.model.codec import to_plain
from vnpu.model.driver import Reading
from vnpu.model.errors import BadInput, VnpuError
from vnpu.model.host import Host
from vnpu.model.layout import Layout
from vnpu.model.plan import Action, Args, Resource, Step
from vnpu.model.records import Attachment, Card, Grant, Slice
from vnpu.model.spec import SliceSpec
from vnpu.model.units import MIB, WHOLE, format_share
from vnpu.render import cdi
from vnpu.sched import policies
from vnpu.sched.allowances import Node
from vnpu.wire import control
from vnpu.wire.sockets import SLICE_SOCKET


def make_daemon_folder(args: Args) -> Path:
    folder = Path(args["folder"])
    make_folder(folder.parent.parent, 0o711)
    make_folder(folder, 0o700)
    return folder


def _put_slice(args: Args) -> None:
    make_folder(Path(args["folder"]).parent, 0o700)
    control.call(Path(args["card_folder"]), "put_slice", **args["node"])


def _drop_slice(args: Args, _: None) -> None:
    if daemons.pid_of(Path(args["card_folder"])) is not None:
        control.call(Path(args["card_folder"]), "drop_slice", name=args["node"]["name"])
    shutil.rmtree(args["folder"], ignore_errors=True)


def _write_cdi(args: Args) -> None:
    """A slice that a VM has gets none."""
    content = args["cdi_name"] and cdi.device_file(
        args["cdi_name"], Path(args["socket_folder"]), daemons.PACKAGE_FOLDER
    )
    cdi_files.put(Path(args["path"]), content)


def _remove_cdi(args: Args, _: None) -> None:
    cdi_files.put(Path(args["path"]), None)


class ServedDriver:
    actions: Mapping[str, Action] = {
        "served.slice": Action("cutting it from its card", _put_slice, _drop_slice),
        "served.cdi": Action("setting its CDI file", _write_cdi, _remove_cdi),
    }
    enforced_by: str

    def policy_named(self, value: str) -> str:
        return policies.policy_named(value)

    def carve(self, card: Card, request: SliceSpec, whole_memory: int, owner: str | None) -> list[Grant]:
        if request.via not in (None, "passthrough"):
            raise BadInput(f"The card '{card.name}' is a vNPU and has no {request.via}. Leave out `via`.")
        share = WHOLE if request.share is None else request.share
        if not share and not request.memory:
            raise BadInput(f"The slice '{request.name}' has a share of 0, so it needs a memory size. Give one.")
        if request.ceiling is not None and request.ceiling < share:
            raise BadInput(
                f"The slice '{request.name}' has a ceiling of {format_share(request.ceiling)}, which is below its "
                f"share of {format_share(share)}. Raise the ceiling, or take it away."
            )
        memory = request.memory or (whole_memory if share == WHOLE else whole_memory * share // WHOLE // MIB * MIB)
        if request.template:
            raise BadInput(f"There is no template '{request.template}' here. See `vnpu template-list {card.name}`.")
        if request.nic:
            raise BadInput(f"The card '{card.name}' is a vNPU, and has no NIC settings. Leave them out.")
        if request.via == "passthrough" and (request.parent or (share, memory) != (WHOLE, whole_memory)):
            raise BadInput("`via: passthrough` gives a whole card. Leave out `share`, `memory` and `from`.")
        grant = Grant(share, max(memory, MIB), request.via or "time-slice", self.enforced_by)
        policy = request.policy and self.policy_named(request.policy)
        return [replace(grant, priority=request.priority, ceiling=request.ceiling, policy=policy)]

    def seat(
        self, host: Host, card: Card, grant: Grant, name: str, siblings: Sequence[Grant], held: Collection[str]
    ) -> Grant:
        return grant

    def setups(self, host: Host, card: Card, granted: Slice) -> tuple[Resource, ...]:
        return ()

    def attachment(self, host: Host, card: Card, grant: Grant, name: str, owner: str | None) -> Attachment:
        layout = host.layout
        return Attachment("socket", str(layout.slices / name / SLICE_SOCKET), f"{layout.cdi_kind}={name}")

    def slice_steps(self, host: Host, card: Card, granted: Slice) -> tuple[Step, ...]:
        layout = host.layout
        folder, node = str(layout.slices / granted.name), to_plain(Node.of(granted))
        cut = {"card_folder": str(layout.card_folder(granted.card)), "folder": folder, "node": node}
        device = {"cdi_name": granted.attachment.cdi_name, "socket_folder": folder}
        return Step("served.slice", cut), Step("served.cdi", {"path": str(layout.cdi_file(granted.name)), **device})

    def read(self, layout: Layout, card: Card, slices: Sequence[Slice]) -> Reading:
        try:
            details = control.call(layout.card_folder(card.name), "status")
        except VnpuError as error:
            return Reading(problem=str(error))
        served = details.pop("slices")
        if not details.pop("configured", True):
            return Reading(problem="The card has not finished starting.")
        broken = {granted.name for granted in slices if not self._attached(layout, granted)}
        return Reading(details, {name: use for name, use in served.items() if name not in broken})

    def _attached(self, layout: Layout, granted: Slice) -> bool:
        # Every command asks this of every slice, and making a Path costs more than the look itself.
        return os.access(f"{layout.cdi}/{layout.cdi_file_name(granted.name)}", os.F_OK)
