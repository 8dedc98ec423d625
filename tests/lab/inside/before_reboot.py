"""Leaves slices and a VM behind, for test_after_reboot.py to find."""

import json
from pathlib import Path

from lab import EDU, GUEST, IGB, NVME, snapshot, spec, vnpu

slices = [
    {"name": "vf", "card": NVME, "via": "sriov"},
    {"name": "whole", "card": EDU},
    {"name": "tty", "card": "mtty", "template": "mtty-1"},
]
nic = {"name": "nic", "card": IGB, "via": "sriov", "mac": "52:54:00:00:00:07"}
vm = {"name": "kept", "vcpus": 2, "slices": slices, "start": False, **GUEST}
vnpu("apply", spec({"slices": [nic], "vms": [vm]}, "kept"))
vnpu("install-units")
Path("/root/before.json").write_text(json.dumps(snapshot()))
assert len(snapshot()["mdevs"]) == 1
