"""The spec that puts a trial's workloads on slices in each mode, and how each is then started."""

import contextlib
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from vnpu.config.spec_file import load_spec
from vnpu.containers import podman
from vnpu.drivers import device_nodes
from vnpu.linux import tools
from vnpu.manager import Manager, lifecycle, workloads
from vnpu.tasks.task import Need, Request
from vnpu.tools import images
from vnpu.tools.conformance.arrivals import Order
from vnpu.tools.conformance.cases import Trial
from vnpu.tools.conformance.job import Job
from vnpu.tools.conformance.processes import InGuest, Local, Process
from vnpu.tools.conformance.settings import Settings
from vnpu.types.errors import BadInput, ProtocolError
from vnpu.types.records import Card, Slice
from vnpu.types.spec import ContainerSpec, Image, SliceSpec, Spec, VmSpec, Volume
from vnpu.types.units import MIB, WHOLE, parse_share, percent, round_up

ORIGIN = "vnpu conformance"  # No spec can have this name, so what bears it is a run's.
# A container idles until its workload is put into it. As process 1, it must catch SIGTERM itself.
_IDLE = ("sh", "-c", "trap exit TERM; sleep 2147483647 & wait")
_GUEST_MEMORY, _PER_WORKLOAD = 1024 * MIB, 128 * MIB


class Patterns(NamedTuple):
    """What each VM and container is made like."""

    vm: VmSpec | None = None
    container: ContainerSpec | None = None


def patterns_of(settings: Settings, cache: Path, tell: Callable[[str], None]) -> Patterns:
    """The template's, and for what it lacks those of `vnpu guest-image`."""
    spec = load_spec(Path(settings.template)) if settings.template else Spec()
    containers = [*spec.containers, *(container for vm in spec.vms for container in vm.containers)]
    if len(spec.vms) > 1 or len(containers) > 1 or any(vm.existing for vm in spec.vms):
        raise BadInput(f"{settings.template} is copied for each slice. Give it at most one new VM and one container.")
    vm, container = next(iter(spec.vms), None), next(iter(containers), None)
    if (settings.in_vm and vm is None) or ("container" in settings.mode and container is None):
        built = images.ensure(cache, tell)
        boot = {key: str(getattr(built, key)) for key in ("image", "kernel", "initrd", "cmdline")}
        vm = vm or replace(VmSpec(""), **boot)  # type: ignore[arg-type]
        container = container or ContainerSpec("", Image("folder", str(built.container_root)))
    return Patterns(vm, container)


class Mounting:
    def __init__(self, manager: Manager, settings: Settings, card: Card, job: Job, patterns: Patterns) -> None:
        self._manager, self._settings, self._mode = manager, settings, settings.mode
        self._card, self._job, self._patterns = card, job, patterns

    def spec(self, trial: Trial) -> Spec:
        slices = [self.slice(_name(index), model, share) for index, (model, share) in enumerate(trial.tenants)]
        pairs = list(zip(slices, (model for model, _ in trial.tenants), strict=True))
        if self._mode == "host":
            return Spec(ORIGIN, slices=tuple(slices))
        if self._mode == "container":
            return Spec(ORIGIN, containers=tuple(self.container(wanted, model) for wanted, model in pairs))
        if self._mode == "vm":
            return Spec(
                ORIGIN, vms=tuple(self._vm(index, [wanted], [model]) for index, (wanted, model) in enumerate(pairs))
            )
        if self._mode == "vm-container":
            inner = [
                self.container(SliceSpec(f"{wanted.name}-all", parent=wanted.name), model) for wanted, model in pairs
            ]
        else:
            slices = [SliceSpec("conformance-whole", self._card.name, via="passthrough")]
            inner = [
                self.container(replace(wanted, card=None, parent=slices[0].name), model) for wanted, model in pairs
            ]
        return Spec(ORIGIN, vms=(self._vm(0, slices, [model for _, model in pairs], inner),))

    def slice(self, name: str, model: str, share: int) -> SliceSpec:
        """A real card's memory goes with its fixed sizes."""
        return SliceSpec(name, self._card.name, None, share, self._job.memory(model) if self._card.cpus else None)

    def container(self, wanted: SliceSpec, model: str) -> ContainerSpec:
        pattern = self._patterns.container
        assert pattern is not None
        volumes = (*pattern.volumes, *self._volumes([model]))
        return replace(pattern, name=wanted.name, slice=wanted, command=_IDLE, volumes=volumes)

    def granted(self, trial: Trial) -> list[int]:
        """A card of fixed sizes may give more than was asked."""
        names = [_name(index) for index in range(len(trial.tenants))]
        if trial.is_baseline:
            return [WHOLE]
        if self._mode != "passthrough-container":
            return [self._manager.record(Slice, name).grant.share for name in names]
        rows = lifecycle.guest_of(self._manager, self._vm_name(0)).report("slice-list")
        cut = {row["name"]: row.get("share") for row in rows}
        try:
            return [parse_share(cut.get(name)) for name in names]
        except BadInput:
            raise ProtocolError("The guest does not list the slices that it was told to cut.") from None

    def start(self, trial: Trial, index: int, share: int, cleanup: contextlib.ExitStack) -> Process:
        name, manager, card = _name(index), self._manager, self._card
        own = self._job.command(trial.tenants[index][0], trial.phase, self._settings.seconds, trial.is_baseline)
        command = [*self.preamble(share), *own]
        if trial.is_baseline:
            return Local(cleanup, command, _without_vnpu(card), card.cpus or os.sched_getaffinity(0))
        if self._settings.in_vm:
            guest = lifecycle.guest_of(manager, self._vm_name(index if self._mode == "vm" else 0))
            if self._mode == "vm":
                return InGuest(guest, name, ["vnpu", "exec", name, "--", *command] if card.cpus else command)
            inner = f"vnpu-{name}-all" if self._mode == "vm-container" else f"vnpu-{name}"
            return InGuest(guest, name, ["podman", "exec", "--interactive", inner, *command])
        environment = dict(os.environ)
        if self._mode == "container":
            enter = ["exec", "--interactive", manager.layout.podman_name(name)]
            command = [tools.require("podman"), *podman.global_options(), *enter, *command]
        elif (granted := manager.record(Slice, name)).attachment.kind in ("socket", "shim"):
            environment = workloads.environment(manager, [name])
        else:
            environment["VNPU_INSTANCE"] = granted.grant.instance or ""
        return Local(cleanup, command, environment, os.sched_getaffinity(0) - set(card.cpus) or card.cpus)

    def request(self, order: Order) -> Request:
        """What the task pool is asked for. It gives a real card's slices only to containers."""
        model, phase, share, *_ = order.kind
        wanted, pattern = self.slice("", model, share), self._patterns.container
        command = [*self.preamble(round(order.kind.granted * WHOLE)), *self._job.command(model, phase, order.seconds)]
        request = Request((Need(share, wanted.memory, wanted.card),), tuple(command), owner=ORIGIN)
        if self._mode == "container" and pattern:
            volumes = self.container(wanted, model).volumes
            return replace(request, image=pattern.image, env=pattern.env, volumes=volumes, network=pattern.network)
        if self._settings.clock == "simulated":
            return replace(request, image=Image("name", "never-run"))
        return replace(request, directory=os.getcwd())

    def preamble(self, share: int) -> list[str]:
        """What a workload is told of its slice, in words that work in every mode."""
        card = self._card.address or self._card.name
        return ["env", "-u", "VNPU_SHIM", f"VNPU_CARD={card}", f"VNPU_SHARE={percent(share)}"]

    def _vm(
        self, index: int, slices: Sequence[SliceSpec], models: Sequence[str], inner: Sequence[ContainerSpec] = ()
    ) -> VmSpec:
        pattern = self._patterns.vm
        assert pattern is not None
        # A client holds its model, and its queue another copy.
        memory = _GUEST_MEMORY + sum(round_up(2 * self._job.size(model) + _PER_WORKLOAD, 2 * MIB) for model in models)
        return replace(
            pattern,
            name=self._vm_name(index),
            memory=pattern.memory or memory,
            agent=True,
            start=True,
            slices=tuple(slices),
            containers=tuple(inner),
            files=(*pattern.files, *(() if inner else self._volumes(models))),
        )

    def _vm_name(self, index: int) -> str:
        return f"conformance-{self._manager.layout.id}-{index}"  # libvirt's names are for the whole host.

    def _volumes(self, models: Sequence[str]) -> list[Volume]:
        return [Volume(str(path), str(path), read_only=True) for path in self._job.folders(models)]


def _name(index: int) -> str:
    return f"conformance-{index}"


def _without_vnpu(card: Card) -> dict[str, str]:
    """For an emulated card, the build of ONNX Runtime, the provider and the device that its workers use."""
    environment, engine = {key: value for key, value in os.environ.items() if key != "VNPU_SLICE"}, card.engine
    if card.cpus:
        options = {"device_type": "GPU"} if engine.name == "openvino" and engine.device else {}
        environment["VNPU_PROVIDER"] = json.dumps([engine.provider.name, options | engine.options])
    if engine.path:
        environment["PYTHONPATH"] = engine.path
    if uuid := engine.device and device_nodes.nvidia_uuid(engine.device):
        environment["CUDA_VISIBLE_DEVICES"] = uuid
    return environment
