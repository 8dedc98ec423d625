"""PyTorch on a real GPU."""

import json
import sys

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]
PROGRAM = """
import torch
x = torch.arange(1024.0, device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    x.add_(1)
for _ in range(1000):
    graph.replay()
try:
    torch.empty(2 << 30, dtype=torch.uint8, device="cuda")
except torch.OutOfMemoryError:
    print(int(x[0]), torch.cuda.mem_get_info()[1] >> 20)
"""


@pytest.mark.parametrize("allocator", ["backend:native", "backend:cudaMallocAsync", "expandable_segments:True"])
def test_graphs_compute_and_each_allocator_meets_the_cap(host, allocator):
    host.run("card-create", "gpu", "--platform", "cuda:0")
    host.run("slice-create", "a", "--card", "gpu", "--share", 50, "--memory", "1GiB")
    done = host.run("exec", "a", "--", "env", f"PYTORCH_CUDA_ALLOC_CONF={allocator}", sys.executable, "-c", PROGRAM)
    assert done.stdout.split() == ["1000", "1024"] and "vnpu:" not in done.stderr
    assert host.usage("a")["busy_seconds"] > 0
    assert "1024 MiB" in host.run("exec", "a", "--", "nvidia-smi", "--query-gpu=memory.total", "--format=csv").stdout


def test_shares_hold(host):
    figures = json.loads(host.run("bench", "shim-shares", "--platform", "cuda:0", "--effort", 0.3, "--json").stdout)
    assert all(abs(figure["value"]) < 10 for figure in figures if figure["unit"] == "points")
    assert figures[-1]["value"] == pytest.approx(0.3, abs=0.1)
