"""What every platform's shim must do, on a stand-in for its driver."""

import pytest

from tests.support.machine import eventually, kill
from tests.support.stand_ins import VENDORS

pytestmark = [pytest.mark.shims, pytest.mark.parametrize("device", VENDORS, indirect=True)]
OUT_OF_MEMORY = {"cuda": 2, "hip": 2, "ascend": 207001, "level-zero": 0x70000003, "cudla": 2, "vpi": 11}


def test_each_launch_in_the_vendors_header_is_gated_on_its_own_stream(device):
    device.cut(a=100)
    assert len(device.launches) >= {"cuda": 80, "hip": 50, "level-zero": 12}.get(device.platform, 1)
    program = device.start("a")
    assert program(f"[name for name in {device.launches} if not is_gated(name)]") == []
    assert program.complaints() == ""


@pytest.mark.parametrize("by", ["path", "name"])
def test_a_program_that_opens_its_own_copy_of_the_library_is_held(device, by):
    device.cut(a=50)
    program = device.start("a", "env", f"LD_LIBRARY_PATH={device.folder}")
    folder = f"{device.folder}/" * (by == "path")
    assert program(f"driver = ctypes.CDLL('{folder}' + LIBRARY); allocate(257)") == OUT_OF_MEMORY[device.platform]
    assert program("allocate(256)") == 0


def test_a_launch_script_may_preload_something_else(device):
    device.cut(a=50)
    assert device.start("a", "env", "LD_PRELOAD=libm.so.6")("allocate(257)") == OUT_OF_MEMORY[device.platform]


def test_a_share_is_of_time_whatever_the_length_of_the_commands(device):
    device.cut(small=25, large=75)
    device.host.run("card-set", "gpu", "--policy", "weighted")
    small, large = device.start("small"), device.start("large")
    small.send("work(4, 0.005, 4)"), large.send("work(4, 0.0002, 100)")
    parts = small.answer(), large.answer()
    assert parts[0] / sum(parts) == pytest.approx(0.25, abs=0.08)


def test_memory_is_one_account_for_a_slices_processes_and_outlives_none(device):
    device.cut(a=50, b=50)
    first, second = device.start("a"), device.start("a")
    assert first("allocate(200)") == 0
    assert second("allocate(57), word('memory_in_use').value") == [OUT_OF_MEMORY[device.platform], 0]
    assert second("allocate(56)") == 0 and device.used("a") == 256
    assert device.start("b")("allocate(256)") == 0
    second("free()")
    assert device.used("a") == 200
    kill(first.pid)
    eventually(lambda: second("allocate(256)") == 0)
