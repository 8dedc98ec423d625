"""Measures `vnpu server-create --count 8 --wait` against eight creates, each of which waits for its guest."""

import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.placement import process
from vnpu.host.machine import find_layout
from vnpu.manager.target import Target
from vnpu.provision.images import ensure

COUNT = 8


def main() -> None:
    images, name = ensure(find_layout().cache, print), f"vnpu-bench-{os.getpid()}"
    names = [f"{name}-{number}" for number in range(1, COUNT + 1)]
    with tempfile.TemporaryDirectory() as folder:

        def seconds(*arguments: object) -> float:
            started = time.perf_counter()
            process(Path(sys.executable).with_name("vnpu"), "--state-dir", folder, *map(str, arguments))()
            return time.perf_counter() - started

        seconds("card-create", "npu0", "--cpus", max(os.sched_getaffinity(0)), "--memory", "1GiB")
        try:
            boot = "--kernel", images.kernel, "--initrd", images.initrd, "--cmdline", images.cmdline
            seconds("image-create", "guest", "--file", images.image, *boot)
            seconds("flavor-create", "eighth", "--ram", 512, "--property", "vnpu:template=eighth")
            create = "server-create", "--here", "--image", "guest", "--flavor", "eighth", "--wait"
            in_turn = sum(seconds(*create, one) for one in names)
            seconds("server-delete", "--here", *names)
            together = seconds(*create, name, "--count", COUNT)
        finally:
            _remove_everything(Path(folder))
    print(f"server-create --count {COUNT}: {together / in_turn:.2f} of one by one ({together:.0f} s, {in_turn:.0f} s)")


def _remove_everything(folder: Path) -> None:
    manager = Target.of(None, folder, None, None).manager()
    manager.delete(manager.ledger.resources())


if __name__ == "__main__":
    main()
