"""A program for `vnpu bench`, which knows nothing of vnpu. It uses pyopencl, or on CUDA PyTorch.

Each line on its input is an order, in JSON, and it answers with a line.
"""

import functools
import json
import random
import sys
import time
from typing import Any

_SPIN = """
kernel void spin(global float *values, int rounds) {
    float x = values[get_global_id(0)];
    for (int n = 0; n < rounds; n++) x = x * 0.999f + 0.001f;
    values[get_global_id(0)] = x;
}
"""
_ITEMS = 1024


class OpenCl:
    def __init__(self, index: int) -> None:
        import pyopencl

        devices = [device for platform in pyopencl.get_platforms() for device in platform.get_devices()]
        self._cl, self._context = pyopencl, pyopencl.Context([devices[min(index, len(devices) - 1)]])
        self._queue = pyopencl.CommandQueue(self._context)
        self._kernel = pyopencl.Program(self._context, _SPIN).build().spin
        self._values = self.allocate(4 * _ITEMS)
        self._kernel.set_arg(0, self._values)

    def launch(self, size: int) -> None:
        self._kernel.set_arg(1, size.to_bytes(4, sys.byteorder))
        self._cl.enqueue_nd_range_kernel(self._queue, self._kernel, (_ITEMS,), (16,))

    def finish(self) -> None:
        self._queue.finish()

    def allocate(self, size: int) -> Any:
        try:
            return self._cl.Buffer(self._context, self._cl.mem_flags.COPY_HOST_PTR, hostbuf=bytes(size))
        except self._cl.MemoryError:
            return None


class Torch:
    def __init__(self, index: int) -> None:
        import torch

        self._torch = torch
        torch.cuda.set_device(min(index, torch.cuda.device_count() - 1))

    @functools.cached_property
    def _rows(self) -> Any:
        """Not at the start, so that a process which only allocates holds nothing else."""
        return self._torch.ones(8192, 8192, device="cuda")

    def launch(self, size: int) -> None:
        self._rows[:size] @ self._rows[:, :4096]

    def finish(self) -> None:
        self._torch.cuda.synchronize()

    def allocate(self, size: int) -> Any:
        try:
            return self._torch.empty(size, dtype=self._torch.uint8, device="cuda")
        except self._torch.OutOfMemoryError:
            return None


def run(device: OpenCl | Torch, seconds: float, size: int, batch: int, period: float = 0) -> dict[str, Any]:
    """Requests of `batch` kernels each: one after another, or about one in each `period`."""
    latencies, began = [], time.monotonic()
    while (start := time.monotonic()) < began + seconds:
        for _ in range(batch):
            device.launch(size)
        device.finish()
        latencies.append(time.monotonic() - start)
        if period:
            time.sleep(max(start + period * random.uniform(0.5, 1.5) - time.monotonic(), 0))
    return {"rate": len(latencies) * batch / (start - began), "latencies": latencies if period else []}


def main(platform: str, index: str) -> None:
    device, held = (OpenCl if platform == "opencl" else Torch)(int(index)), []
    for order in map(json.loads, sys.stdin):
        while "fill" in order and (block := device.allocate(order["fill"])) is not None:
            held.append(block)
        print(json.dumps({"held": len(held) * order["fill"]} if "fill" in order else run(device, **order)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
