"""Runs last, and leaves things behind for the next boot to find."""

import json
from pathlib import Path

from lab import EDU, GUEST, IGB, NVME, snapshot, spec, vnpu


def test_slices_are_left_for_the_next_boot():
    slices = [
        {"name": "vf", "card": NVME, "via": "sriov"},
        {"name": "whole", "card": EDU},
        {"name": "tty", "card": "mtty", "template": "mtty-1"},
    ]
    nic = {"name": "nic", "card": IGB, "via": "sriov", "mac": "52:54:00:00:00:07"}
    vnpu(
        "apply",
        spec(
            {"slices": [nic], "vms": [{"name": "kept", "vcpus": 2, "slices": slices, "start": False, **GUEST}]}, "kept"
        ),
    )
    vnpu("install-units")
    Path("/root/before.json").write_text(json.dumps(snapshot()))
    assert len(snapshot()["mdevs"]) == 1
