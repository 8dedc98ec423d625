"""What a guest costs its tenant, and how the two transports compare."""

import functools
import json
import os
import time
from collections.abc import Callable, Iterator

from vnpu.card.gate import cpu_seconds
from vnpu.libvirt import emulators
from vnpu.linux import daemons
from vnpu.tools.bench.figures import Figure, interleaved, median_of
from vnpu.tools.bench.rig import Rig, Setting, guest_images, own_command, rig_with, slice_of
from vnpu.tools.bench.speed import WHOLE_CARD, over_direct
from vnpu.types.transports import IVSHMEM, TRANSPORTS, VFIO_USER

_VOLUME = "/var/lib/containers/storage/volumes/pipes/_data"


def _vm(name: str, **more: object) -> dict[str, object]:
    boot = {key: value for key, value in guest_images().items() if key in ("image", "kernel", "initrd", "cmdline")}
    return {"name": name, **boot, **more}


def _shell(rig: Rig, vm: str, script: str) -> str:
    return rig.vnpu("guest-exec", vm, "--", "sh", "-c", script)


def _rate(rig: Rig, vm: str, pipes: str) -> float:
    answer = _shell(rig, vm, f"""echo '{{"seconds": 2}}' > {pipes}/orders; head -n 1 {pipes}/answers""")
    return float(json.loads(answer)["rate"])


def from_guest(setting: Setting) -> Iterator[Figure]:
    for wakeup in ("interrupt", "polling"):
        vm = _vm(
            "vnpu-bench", iommu=wakeup == "interrupt", files=["./job:/job"], slices=[WHOLE_CARD], transport=IVSHMEM
        )
        with rig_with(setting, vms=[vm]) as rig:
            yield from _in_guest(rig, f"a guest ({wakeup})")


def _in_guest(rig: Rig, where: str) -> Iterator[Figure]:
    def started(model: str) -> Callable[[], float]:
        load = f"vnpu exec a -- python3 /job/load.py /job/{model}.onnx 0<> orders 1<> answers 2> errors"
        _shell(rig, "vnpu-bench", f"mkdir /tmp/{model}; cd /tmp/{model}; mkfifo orders answers; {load} &")
        rate = functools.partial(_rate, rig, "vnpu-bench", f"/tmp/{model}")
        rate()
        return rate

    yield over_direct(rig, "resnet50", where, started("resnet50"), seconds=1)
    for model, subject in (("empty", "an empty call"), ("image", "a call that only takes resnet50's input")):
        rate = started(model)
        yield median_of(f"{subject}, from {where}", "ms", [1000 / rate() for _ in range(rig.setting.rounds(5))])
    status, port = rig.status(), daemons.pid_of(rig.layout.port_folder("a"))
    assert port is not None
    pids = [status["supervisor_pid"], status["scheduler_pid"], status["slices"]["a"]["worker_pid"], port]
    before = sum(map(cpu_seconds, pids))
    time.sleep(10)
    used = (sum(map(cpu_seconds, pids)) - before) * 10
    yield median_of(f"an idle card, with a session open in {where}", "% of a core", [used])


def transports(setting: Setting) -> Iterator[Figure]:
    """Two guests that differ only in their transport take turns on one card, each from a container."""
    models = {"large": "a 16 MiB tensor, in and out", "resnet50": "resnet50"}
    loads = [
        f"mkdir /pipes/{model}; cd /pipes/{model}; mkfifo orders answers; "
        f"python3 /job/load.py /job/{model}.onnx 0<> orders 1<> answers &"
        for model in models
    ]
    volumes = ["./job:/job:ro", "pipes:/pipes"]
    container = {"name": "bench", "image": guest_images()["container_root"], "volumes": volumes}
    container |= {"command": ["sh", "-c", " ".join([*loads, "wait"])]}
    emulator = _with_vfio_user()
    vms = [
        _vm(
            f"vnpu-bench-{name}", transport=name, emulator=emulator, memory="1536MiB", slices=[slice_of(name, 50, 1024)]
        )
        | {"containers": [container | {"slice": {"from": name}}]}
        for name in TRANSPORTS
    ]
    with rig_with(setting, "weighted", 2048, vms=vms) as rig:
        for model, subject in models.items():
            pipes = f"{_VOLUME}/{model}"
            rates = {name: functools.partial(_rate, rig, f"vnpu-bench-{name}", pipes) for name in TRANSPORTS}
            for name, rate in rates.items():
                _shell(rig, f"vnpu-bench-{name}", f"until [ -p {pipes}/answers ]; do sleep 1; done")
                rate()
            ratios = interleaved(rates[VFIO_USER], rates[IVSHMEM], setting.rounds(15))
            yield median_of(f"{subject}, from a container in a guest, by vfio-user", "of ivshmem", ratios)
        card = json.loads(_shell(rig, f"vnpu-bench-{VFIO_USER}", f"vnpu card-info {VFIO_USER} --json"))
    yield median_of(
        "DMA mappings made for each client, over all its calls", "mappings", [card["dma_maps"] / len(models)]
    )


def _with_vfio_user() -> str:
    system = emulators.default_for(os.uname().machine)
    return system if system and emulators.probe(system).has_vfio_user else own_command("private-qemu").strip()
