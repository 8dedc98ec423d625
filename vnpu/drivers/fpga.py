"""An FPGA's regions: each goes to a container by its port, and the first can go to a VM by a VF."""

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from vnpu.drivers import device_nodes, vf_count, vfio
from vnpu.drivers.bitstream import Bitstream
from vnpu.drivers.device_nodes import CdiTarget, Edits, ExposeNodes
from vnpu.drivers.mechanism import CardRef, Mechanism, Probe, future_vfs
from vnpu.linux import device_use, dfl, files, kernel, machine, tools
from vnpu.types.errors import BadInput, NotReady, VnpuError
from vnpu.types.host import Host
from vnpu.types.offer import Offer, Template
from vnpu.types.plan import Step
from vnpu.types.records import Attachment, Card, Grant, Slice
from vnpu.types.topology import PciFunction
from vnpu.types.units import WHOLE


class _RegionStep(Step):
    card: CardRef
    region: int

    def _region(self) -> dfl.Region:
        for region in dfl.regions(self.card.folder()):
            if region.id == self.region:
                return region
        raise NotReady(f"The card {self.card} shows no region {self.region}. Load the kernel's dfl drivers.")

    def _fme(self) -> Path:
        return device_nodes.DEV / str(getattr(dfl.fme_of(self.card.folder()), "name", None))

    def _idle_port(self) -> Path:
        if (name := self._region().port) is None:
            raise VnpuError(f"Region {self.region} of {self.card} is given to a VF. Delete the slice that has it.")
        (folder,) = self.card.folder().glob(f"fpga_region/region*/{name}")
        if not kernel.wait_until(lambda: not device_use.user_of(self.card.sysfs, folder), device_nodes.LINGER):
            user = device_use.user_of(self.card.sysfs, folder)
            raise VnpuError(f"Region {self.region} of {self.card} is in use: {user}. End that first.")
        return device_nodes.DEV / name


class LoadRegion(_RegionStep, action="fpga.load", summary="loading its region"):
    """A reset clears a region's registers, and only another bitstream takes its logic away."""

    bitstream: Path | None
    blanks: tuple[Path, ...]
    loaded: Path  # Has the digest of what a slice has loaded, until that is wiped or the host reboots.

    def observe(self) -> None:
        self.card.check()
        self._idle_port()

    def do(self) -> None:
        self.card.check()
        if self.holds():
            return
        if self.bitstream is None:
            self._wipe()
            return
        wanted = self._fitting(Bitstream.read(self.bitstream))
        self._blank()  # Before there is anything that could not be wiped.
        self._idle_port()
        machine.make_folder(self.loaded.parent, 0o711)
        files.replace(self.loaded, "")
        self._load(wanted)
        files.replace(self.loaded, wanted.digest)

    def undo(self, _: None) -> None:
        if not self.card.change():
            if self.loaded.exists():
                self._wipe()
            dfl.reset(self._idle_port())
        self.loaded.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self.loaded.parent.rmdir()

    def delete(self, _: None) -> None:
        if self.bitstream and not self.card.change():  # It may have outlasted a reboot, and the record of it not.
            self._wipe()
        self.undo(None)

    def holds(self) -> bool:
        """A file that has gone since it was loaded changes nothing."""
        if self.bitstream is None or not self.loaded.exists():
            return self.bitstream is None and not self.loaded.exists()
        digest = self.loaded.read_text()
        return digest == Bitstream.read(self.bitstream).digest if self.bitstream.exists() else bool(digest)

    def _fitting(self, bitstream: Bitstream) -> Bitstream:
        if bitstream.interface != (interface := self._region().interface):
            raise BadInput(
                f"{bitstream.path} was built for the interface {bitstream.interface}, and the card {self.card} has "
                f"{interface}. Build it for that one."
            )
        return bitstream

    def _blank(self) -> Bitstream:
        interface = self._region().interface
        for blank in map(Bitstream.read, self.blanks):
            if blank.interface == interface:
                return blank
        raise NotReady(
            f"Nothing could wipe the card {self.card} for its next tenant. Add a harmless bitstream for the interface "
            f"{interface} to `blank_bitstreams` in the settings."
        )

    def _wipe(self) -> None:
        self._load(self._blank())
        self.loaded.unlink(missing_ok=True)

    def _load(self, bitstream: Bitstream) -> None:
        self._idle_port()
        if not bitstream.sets_clock:
            try:
                dfl.reconfigure(self._fme(), self.region, bitstream.bits)
            except OSError as error:
                raise VnpuError(f"{self.card} did not take {bitstream.path}: {error.strerror}. See `dmesg`.") from error
        elif tools.find("fpgaconf") and self.region == 0:  # The kernel leaves setting the clock to OPAE.
            tools.run("fpgaconf", bitstream.path, str(self.card), timeout=kernel.WRITE_TIMEOUT)
        else:
            raise NotReady(f"{bitstream.path} sets a clock, which takes OPAE's fpgaconf and a card's first region.")
        if (now := self._region().afu) != bitstream.afu:
            raise VnpuError(f"After loading {bitstream.path}, the region says that it is {now}, not {bitstream.afu}.")


class ExposePort(ExposeNodes, action="fpga.cdi", summary=ExposeNodes.summary):
    """Without the management engine's node, with which a tenant could reload its neighbours."""

    region: int

    def edits(self) -> Edits:
        ports = [region.port for region in dfl.regions(self.card.folder()) if region.id == self.region and region.port]
        return Edits({f"/dev/{port}": str(device_nodes.DEV / port) for port in ports})


class GivePortToVf(_RegionStep, action="fpga.release", summary="giving its port to a VF"):
    """The kernel makes exactly as many VFs as ports have been released."""

    def do(self) -> None:
        self.card.check()
        if self._region().port:
            self._idle_port()
            dfl.release(self._fme(), self.region)
        vf_count.set_count(self.card.sysfs, str(self.card), 1)
        kernel.settle(self.card.sysfs)

    def undo(self, _: None) -> None:
        root, folder = self.card.sysfs, self.card.folder()
        if self.card.change() or any(region.id == self.region and region.port for region in dfl.regions(folder)):
            return
        vf_count.set_count(root, str(self.card), 0)
        device_nodes.check_unused(root, str(self.card))
        dfl.take_back_ports(root, folder)

    def holds(self) -> bool:
        return not self.card.change() and vf_count.current(self.card.folder()) == 1


class FpgaRegion(Mechanism):
    via = "fpga"
    enforced_by = "card"
    serves: tuple[str, ...] = ("container",)

    def offer(self, probe: Probe, function: PciFunction) -> Offer | None:
        regions = dfl.regions(probe.folder(function.address))
        # From the end, since only the first can take a bitstream that sets a clock.
        templates = tuple(
            Template("region", WHOLE // len(regions), uses=((f"region {at.id}", 1),), details=(("region", at.id),))
            for at in reversed(regions)
        )
        return Offer(self.via, templates, tuple(size.uses[0] for size in templates)) if regions else None

    def pick_instance(
        self, host: Host, offer: Offer, grant: Grant, name: str, siblings: Sequence[Grant], held: Collection[str]
    ) -> Grant:
        return replace(grant, instance=str(grant.details["region"]))

    def exists(self, offer: Offer, grant: Grant) -> bool:
        return any(dict(size.uses) == grant.uses for size in offer.templates)

    def steps(self, host: Host, card: Card, granted: Slice) -> tuple[Step, ...]:
        load = _loading(host, card, granted)
        return load, ExposePort(load.card, CdiTarget.of(host, granted), load.region)

    def details(self, root: Path, card: Card) -> dict[str, object]:
        regions = dfl.regions(root / "bus/pci/devices" / str(card.address))
        return {"regions": [region._asdict() for region in regions]} if regions else {}


class FpgaVf(FpgaRegion):
    """The VF comes and goes with the slice, since a region is loaded and wiped only while its port is the host's.

    The slice takes up all regions, because taking its port back would cut off the others' tenants.
    """

    via = "fpga-vf"
    serves = ("vm",)

    def offer(self, probe: Probe, function: PciFunction) -> Offer | None:
        regions = super().offer(probe, function)
        vfs = regions and function.max_vfs and (probe.vfs_of(function) or future_vfs(probe.folder(function.address), 1))
        if not (regions and vfs):
            return None
        first = Template("first-region", WHOLE, uses=regions.capacity, details=(("region", 0), ("vf", vfs[0])))
        return regions._replace(templates=(first,))

    def attachment(self, host: Host, card: Card, grant: Grant, name: str, owner: str | None) -> Attachment:
        return Attachment("pci", grant.details["vf"], functions=(grant.details["vf"],))

    def steps(self, host: Host, card: Card, granted: Slice) -> tuple[Step, ...]:
        load, vf = _loading(host, card, granted), granted.grant.details["vf"]
        to_vm = vfio.BindVfio(load.card, vf), vfio.AssignFunctions(load.card, (vf,), granted.owner)
        return load, GivePortToVf(load.card, load.region), *to_vm


def _loading(host: Host, card: Card, granted: Slice) -> LoadRegion:
    region, bitstream = granted.grant.details["region"], granted.grant.asked and granted.grant.asked.bitstream
    blanks, loaded = (
        tuple(map(Path, host.settings.blank_bitstreams)),
        host.layout.run / f"loaded-{card.address}-{region}",
    )
    return LoadRegion(CardRef.of(host, card), region, Path(bitstream) if bitstream else None, blanks, loaded)
