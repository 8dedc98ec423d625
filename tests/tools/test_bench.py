"""Each measure of `vnpu bench` runs, and cleans up. What it measures is not judged here."""

import math

import pytest

from tests.support.machine import processes_naming
from vnpu.tools.bench import MEASURES

pytestmark = pytest.mark.long


@pytest.mark.timeout(900)
def test_every_measure_gives_figures_and_leaves_nothing(host):
    figures = host.json("bench", *MEASURES, "--effort", 0, "--model", "shufflenet")
    assert {figure["measure"] for figure in figures} == set(MEASURES)
    assert all(math.isfinite(figure["value"]) and figure["samples"] for figure in figures)
    assert processes_naming("vnpu-bench") == []
