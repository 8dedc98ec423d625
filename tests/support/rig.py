"""The real manager and commands, in this process, over a fake kernel and libvirt's test driver."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import pynvml
import yaml
from click.testing import CliRunner

from tests.support import bitstreams, fake_vendors
from tests.support.fake_amd import Instinct
from tests.support.fake_fpga import Fpga
from tests.support.fake_kernel import FakeKernel
from tests.support.fake_nvml import Nvml
from tests.support.machine import CARD_CPU
from vnpu.cli.main import cli
from vnpu.drivers import device_nodes, driver_files, vf_count
from vnpu.libvirt import domains
from vnpu.linux import device_use, kernel, resets, tools
from vnpu.linux.machine import find_layout
from vnpu.manager import hardware_claim

URI = "test:///default"
CARD = "0000:01:00.0"


class Rig:
    def __init__(self, folder, monkeypatch):
        self.folder, self.kernel, self.programs = folder, FakeKernel(folder / "sys"), {}
        self.layout, self.dev, self.proc = (
            find_layout(folder / "state", folder / "sys"),
            folder / "dev",
            folder / "proc",
        )
        for made in (self.dev, self.proc):
            made.mkdir()
        self._monkeypatch = monkeypatch
        run, find = tools.run, tools.find
        patches = {
            (kernel, "write"): self.kernel.accept,
            (kernel, "APPEAR_TIMEOUT"): 1,
            (device_nodes, "LINGER"): 0,
            (device_nodes, "DEV"): self.dev,
            (device_use, "PROC"): self.proc,
            (driver_files, "ASCEND_INSTALL_INFO"): folder / "ascend_install.info",
            (vf_count, "NVIDIA_SCRIPT"): folder / "sriov-manage",
            (tools, "find"): lambda name: name if name in self.programs else find(name),
            (tools, "run"): lambda name, *given, **how: (
                self.programs[name](*given) if name in self.programs else run(name, *given, **how)
            ),
        }
        for (module, name), value in patches.items():
            monkeypatch.setattr(module, name, value)
        domains.connection.cache_clear()  # The test driver forgets its domains with its last connection.

    def run(self, *arguments):
        options = ["-c", URI, "--state-dir", self.layout.state, "--sysfs-root", self.kernel.root]
        done = CliRunner().invoke(
            cli, list(map(str, (*options, *arguments))), standalone_mode=False, catch_exceptions=False
        )
        return done.stdout

    def json(self, *arguments):
        return json.loads(self.run(*arguments, "--json"))

    def spec(self, **content):
        (self.folder / "spec.yaml").write_text(yaml.safe_dump(content))
        return self.folder / "spec.yaml"

    def cut(self, name, *how, card=CARD):
        self.run("slice-create", name, "--card", card, *how)
        return self.json("slice-info", name)

    def domain(self, name="vm", devices=""):
        body = f"<name>{name}</name><memory>65536</memory><os><type>hvm</type></os><devices>{devices}</devices>"
        text = f"<domain type='test'>{body}</domain>"
        return domains.connection(URI).defineXML(text)

    def give(self, card=CARD, name="a"):
        """A whole card, to a domain of its own."""
        domain = self.domain(f"vm-{name}")
        self.run(
            "apply",
            self.spec(
                vms=[
                    {"name": domain.name(), "existing": True, "pins": "keep", "slices": [{"name": name, "card": card}]}
                ]
            ),
        )
        return domain

    def cdi(self, name):
        return json.loads(self.layout.cdi_file(name).read_text())["devices"][0]["containerEdits"]

    def clean_up(self):
        for domain in domains.list_all(URI):  # A traceback can keep a connection, and so these, for the next test.
            if domain.name != "test":
                domains.stop(URI, domain.uuid)
                if left := domains.find(URI, domain.uuid):
                    left.undefine()
        for made in (
            *self.layout.cdi.glob(f"*{self.layout.id}*"),
            self.layout.run,
            hardware_claim.pointer_of(self.layout),
        ):
            subprocess.run(["rm", "-rf", made], check=True)
        for address in resets.last_tenants(self.layout.sysfs):
            resets.mark(self.layout.sysfs, address, None)

    def changes(self):
        """Everything that the kernel and the vendors' tools have been asked to do."""
        return [
            *self.kernel.writes,
            *(change for tool in self.programs.values() for change in getattr(tool, "changes", ())),
        ]

    @contextlib.contextmanager
    def holding(self, address):
        """This process seems to have one of the device's nodes open."""
        number = os.stat(os.devnull).st_rdev
        self.kernel.write(
            self.kernel.folder(address) / "accel/accel0",
            dev=f"{os.major(number)}:{os.minor(number)}",
            uevent="DEVNAME=accel0",
        )
        (self.proc / "77").symlink_to("/proc/self")
        with open(os.devnull):
            yield
        (self.proc / "77").unlink()

    def ascend(self, mode="docker", family="310P", cards=1):
        chips = fake_vendors.chips_of(family, cards)
        for address in dict.fromkeys(chip.address for chip in chips):
            self.kernel.add(address, "devdrv_device_driver", ids=f"19e5:{fake_vendors.FAMILIES[family].pci_id}")
        self.programs["npu-smi"] = tool = fake_vendors.NpuSmi(family, chips, self.dev)
        tool.mode = mode
        if mode == "VM":
            self.kernel.offer_mdevs(CARD, *fake_vendors.mdev_types())
        for node in (*(f"davinci{chip.node}" for chip in chips), "davinci_manager", "devmm_svm", "hisi_hdc"):
            (self.dev / node).touch()
        return tool

    def amd(self, address=CARD, **how):
        return Instinct(self.kernel, self.dev, address, **how)

    def fpga(self, ports=2):
        """With a blank bitstream in the settings."""
        self.programs["FPGA"] = card = Fpga(self.kernel, self.dev, CARD, ports)
        self._monkeypatch.setattr(kernel, "ioctl", card.ioctl)
        self.settings(blank_bitstreams=[str(bitstreams.write(self.folder / "blank.gbs", bitstreams.BLANK))])
        return card

    def settings(self, **content):
        (self.folder / "settings.yaml").write_text(yaml.safe_dump(content))
        self._monkeypatch.setenv("VNPU_SETTINGS", str(self.folder / "settings.yaml"))

    def reboot(self):
        self.kernel.reboot()
        for tool in self.programs.values():
            if isinstance(tool, Fpga):
                tool.reboot()
            for chip in vars(tool).get("chips", ()):
                chip.vnpus.clear()
            vars(tool).update(mode="docker", instances={}, compute_instances={}, mig=vars(tool).get("mig") and False)
        subprocess.run(["rm", "-f", *self.layout.run.glob("loaded-*")], check=True)

    def container(self, name="c", env=None, **wanted):
        """Returns what podman, which here only takes note, was asked to run."""
        asked = []

        def podman(*arguments):
            asked.extend(arguments if "run" in arguments else ())
            return fake_vendors.answer("[]")

        self.programs["podman"] = podman
        own = {"name": name, "image": str(self.dev), "command": ["true"], "env": env or {}, "slice": wanted}
        self.run("apply", self.spec(name=name, containers=[own]))
        return asked

    def nodes(self, name):
        return [node["path"].removeprefix("/dev/") for node in self.cdi(name)["deviceNodes"]]

    def nvidia(self, mig=None, vfs=0):
        self.kernel.add(CARD, "nvidia", vfs=vfs, ids="10de:2330", kind=0x030200)
        self.programs["NVML"] = tool = Nvml(CARD, mig)
        self._monkeypatch.setattr(pynvml, "nvmlLib", tool)
        self._monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        minors = "".join(f"gpu3/gi{n}/access {n * 10}\ngpu3/gi{n}/ci0/access {n * 10 + 1}\n" for n in range(1, 9))
        self.kernel.write(self.proc / f"driver/nvidia/gpus/{CARD}", information="Device Minor: \t 3")
        self.kernel.write(self.proc / "driver/nvidia-caps", **{"mig-minors": minors})
        for node in ("nvidia3", "nvidiactl", "nvidia-uvm"):
            (self.dev / node).touch()
        return tool

    def vgpu(self):
        def on_vf(address):
            self.kernel.bind(address, "nvidia")
            self.kernel.write(self.kernel.folder(address) / "nvidia", current_vgpu_type=0)

        def manage(flag, address):
            self.kernel.make_vfs(self.kernel.folder(address), 4 * (flag == "-e"))
            self.kernel.list_vgpu_types(self.kernel.folder(address))
            return fake_vendors.answer("")

        self.nvidia(vfs=4)
        self.kernel.on_vf, self.programs[str(vf_count.NVIDIA_SCRIPT)] = on_vf, manage
        Path(vf_count.NVIDIA_SCRIPT).touch()
        self.run("card-set", CARD, "--vfs", 4)


def _t4_type(size, kind):
    about = (
        f"num_heads=4, frl_config=60, framebuffer={size << 10}M, max_resolution=5120x2880, max_instance={16 // size}"
    )
    return about, {"memory": size}, f"GRID T4-{size}{kind}"


# As a T4 numbers them: the classes that have no CUDA come first.
T4_TYPES = {223: (2, "B"), 226: (2, "A"), 227: (4, "A"), 228: (8, "A"), 231: (2, "Q"), 232: (4, "Q"), 233: (8, "Q")}
NVIDIA_TYPES = {f"nvidia-{number}": _t4_type(*kind) for number, kind in T4_TYPES.items()}


def nvidia_mdev(rig):
    rig.nvidia()
    rig.kernel.offer_mdevs(CARD, NVIDIA_TYPES, {"memory": 16})


# For each driver: how to set a card up, its mechanism, the share to ask, and how many of those fit.
CASES = {
    "emulated": (lambda rig: rig.run("card-create", "npu0", "--cpus", CARD_CPU, "--memory", "1G"), "time-slice", 25, 4),
    "whole": (lambda rig: rig.kernel.add(CARD), "passthrough", 100, 1),
    "sriov": (lambda rig: rig.kernel.add(CARD, vfs=4, ids="8086:0001"), "sriov", 20, 4),
    "ascend-vm": (lambda rig: rig.ascend("VM"), "mdev", 50, 2),
    "ascend-container": (lambda rig: rig.ascend(), "vnpu", 25, 4),
    "nvidia-mdev": (nvidia_mdev, "mdev", 20, 4),
    "nvidia-vgpu": (lambda rig: rig.vgpu(), "vgpu", 50, 2),
    "nvidia-mig": (lambda rig: rig.nvidia(mig=True), "mig", 40, 2),
    "ascend-duo": (lambda rig: rig.ascend(family="300I Duo"), "vnpu", 25, 4),
    "ascend-910a": (lambda rig: rig.ascend(family="910A"), "vnpu", 25, 4),
    "ascend-910b": (lambda rig: rig.ascend(family="910B"), "vnpu", 25, 4),
    "amd": (lambda rig: rig.amd(), "partition", 25, 4),
    "fpga": (lambda rig: rig.fpga(), "fpga", 50, 2),
    "fpga-vf": (lambda rig: rig.fpga(ports=1), "fpga-vf", 100, 1),
}
