"""The real manager and commands, in this process, over a fake kernel and libvirt's test driver."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import pynvml
import yaml
from click.testing import CliRunner

from tests.support import fake_vendors
from tests.support.fake_kernel import FakeKernel
from tests.support.fake_nvml import Nvml
from tests.support.machine import CARD_CPU
from vnpu.cli.main import cli
from vnpu.drivers import device_nodes, vf_count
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

    def ascend(self, mode="docker"):
        self.kernel.add(CARD, "devdrv_device_driver")
        self.programs["npu-smi"] = tool = fake_vendors.NpuSmi(CARD, self.dev)
        tool.mode = mode
        if mode == "VM":
            self.kernel.offer_mdevs(CARD, *fake_vendors.mdev_types())
        for node in ("davinci2", "davinci_manager", "devmm_svm", "hisi_hdc"):
            (self.dev / node).touch()
        return tool

    def nvidia(self, mig=None, vfs=0):
        self.kernel.add(CARD, "nvidia", vfs=vfs, ids="10de:2330", kind=0x030200)
        self.programs["NVML"] = tool = Nvml(CARD, mig)
        self._monkeypatch.setattr(pynvml, "nvmlLib", tool)
        self._monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        minors = "".join(f"gpu3/gi{n}/access {n * 10}\ngpu3/gi{n}/ci0/access {n * 10 + 1}\n" for n in range(1, 9))
        self.kernel.write(self.proc / f"driver/nvidia/gpus/{CARD}", information="Device Minor: \t 3")
        self.kernel.write(self.proc / "driver/nvidia-caps", **{"mig-minors": minors})
        for node in ("nvidia3", "nvidiactl"):
            (self.dev / node).touch()
        return tool

    def vgpu(self):
        def on_vf(address):
            types = "ID    : vGPU Name\n11   : NVIDIA H100-20C\n12   : NVIDIA H100-40C\n13   : NVIDIA H100-80C"
            self.kernel.bind(address, "nvidia")
            self.kernel.write(self.kernel.folder(address) / "nvidia", creatable_vgpu_types=types, current_vgpu_type=0)

        def manage(flag, address):
            self.kernel.make_vfs(self.kernel.folder(address), 4 * (flag == "-e"))
            return fake_vendors.answer("")

        self.nvidia(vfs=4)
        self.kernel.on_vf, self.programs[str(vf_count.NVIDIA_SCRIPT)] = on_vf, manage
        Path(vf_count.NVIDIA_SCRIPT).touch()
        self.run("card-set", CARD, "--vfs", 4)


NVIDIA_TYPES = {f"nvidia-{n}": (f"framebuffer={16384 // n}M, max_instance={n}", {"memory": 16 // n}) for n in (2, 4, 8)}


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
}
