"""Measures `vnpu server-create --count 8 --wait` against eight creates, each of which waits for its guest."""

import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.placement import process
from vnpu.linux.machine import find_layout
from vnpu.manager.target import Target
from vnpu.tools.images import ensure
from vnpu.types.storage import STORAGE

COUNT = 8


def main() -> None:
    for with_slices in (False, True):  # A card takes a core from the guests, which matters on a small host.
        together, in_turn = _measure(with_slices)
        what = f"server-create --count {COUNT}, {'with' if with_slices else 'without'} slices"
        print(f"{what}: {together / in_turn:.2f} of one by one ({together:.0f} s, {in_turn:.0f} s)")


def _measure(with_slices: bool) -> tuple[float, float]:
    images, name = ensure(find_layout().cache, print), f"vnpu-bench-{os.getpid()}"
    names = [f"{name}-{number}" for number in range(1, COUNT + 1)]
    with tempfile.TemporaryDirectory() as folder:

        def seconds(*arguments: object) -> float:
            started = time.perf_counter()
            process(Path(sys.executable).with_name("vnpu"), "--state-dir", folder, *map(str, arguments))()
            return time.perf_counter() - started

        if with_slices:
            seconds("card-create", "npu0", "--cpus", max(os.sched_getaffinity(0)), "--memory", "1GiB")
        try:
            boot = "--kernel", images.kernel, "--initrd", images.initrd, "--cmdline", images.cmdline
            seconds("image-create", "guest", "--file", images.image, *boot)
            seconds("flavor-create", "small", "--ram", 512, *["--property", "vnpu:template=eighth"] * with_slices)
            create = "server-create", "--here", "--image", "guest", "--flavor", "small", "--wait"
            in_turn = sum(seconds(*create, name) for name in names)
            seconds("server-delete", "--here", *names)
            return seconds(*create, name, "--count", COUNT), in_turn
        finally:
            _remove_everything(Path(folder))


def _remove_everything(folder: Path) -> None:
    manager = Target.of(None, folder, None, None).manager()
    manager.delete(manager.ledger.resources(), discard=STORAGE)


if __name__ == "__main__":
    main()
