"""Twenty plugs and unplugs on each transport, beside a neighbour that must not miss a call."""

import os

import pytest

from tests.support import workloads
from tests.support.hot_plug import plug_and_unplug
from tests.support.machine import card_spec, eventually
from vnpu.types.transports import TRANSPORTS

pytestmark = pytest.mark.long
VM = f"vnpu-test-plug-{os.getpid()}"


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_twenty_times_under_load(host, images, transport):
    workloads.write_job(host.folder / "job")
    own, plugged = ({"name": name, "card": "npu0", "share": 50, "memory": "256MiB"} for name in ("own", "plugged"))
    guest = workloads.vm(images, VM, transport, slices=[own], files=["./job:/job"])
    host.run("apply", host.spec({"cards": [card_spec()], "slices": [plugged], "vms": [guest]}))

    def calls():
        return host.run("guest-exec", VM, "--", "cat", "/tmp/steady.log").stdout.splitlines()

    host.run("guest-exec", VM, "--", "sh", "-c", "VNPU_SLICE=own python3 /job/steady.py > /tmp/steady.log 2>&1 &")
    before = len(eventually(calls, 120))
    plug_and_unplug(host, VM, "plugged", rounds=20)
    lines = calls()
    assert lines == [f"ok {number}" for number in range(len(lines))] and len(lines) > before + 20
