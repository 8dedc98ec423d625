"""atheris on the parsers that a guest or its QEMU can reach: no crash, no hang, and no large allocation."""

import re
import subprocess
import sys

import pytest

from tests.support.fuzz_targets import SEEDS
from tests.support.machine import CHECKOUT

pytestmark = pytest.mark.long


@pytest.mark.timeout(900)
@pytest.mark.parametrize("target", SEEDS)
def test_fuzzing_finds_nothing(target, tmp_path):
    for number, seed in enumerate(SEEDS[target]):
        (tmp_path / f"seed{number}").write_bytes(seed)
    limits = ["-runs=150000", "-seed=1", "-max_len=1024", "-timeout=10", "-rss_limit_mb=512"]
    command = [sys.executable, "-m", "tests.support.fuzz_targets", target, *limits, f"-artifact_prefix={tmp_path}/"]
    # A small parent in between, or the peak memory that libFuzzer checks would start at pytest's own.
    command = ["timeout", "--foreground", "850", *command, tmp_path]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    edges = [int(count) for count in re.findall(r"cov: (\d+)", done.stderr)]
    assert edges[-1] > edges[0] > 0  # Else it was not guided.
