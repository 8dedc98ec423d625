"""What is particular to the smaller platforms."""

import pytest

pytestmark = pytest.mark.shims


def on(platform):
    return pytest.mark.parametrize("device", [platform], indirect=True)


@pytest.fixture
def program(device):
    device.cut(a=100)
    return device.start("a")


@on("hip")
def test_hip_reports_the_slice(program):
    program("allocate(56); left, total = c_uint64(), c_uint64(); driver.hipMemGetInfo(byref(left), byref(total))")
    assert program("left.value >> 20, total.value >> 20") == [200, 256]
    assert program("about = (c_uint64 * 512)(); driver.hipGetDeviceProperties(about, 0); about[32] >> 20") == 256


@on("hip")
def test_a_struct_that_is_passed_by_value_is_read(device, program):
    extent = "type('Extent', (ctypes.Structure,), {'_fields_': [(axis, c_uint64) for axis in 'xyz']})(1024, 1024, 3)"
    assert program(f"driver.hipMalloc3DArray(byref(made), (ctypes.c_int * 5)(32), {extent}, 0)") == 0
    assert device.used("a") == program("word('memory_in_use').value >> 20") == 12


@on("level-zero")
@pytest.mark.parametrize("fence", ["NULL", "stream"])
def test_a_queue_is_followed_whether_or_not_its_program_has_a_fence(device, program, fence):
    program("driver.zeCommandQueueCreate(NULL, NULL, (c_uint64 * 8)(), byref(made))")
    program(
        f"word('command_length').value = 300_000_000; driver.zeCommandQueueExecuteCommandLists(made, 1, NULL, {fence})"
    )
    assert program("driver.finish(made); time.sleep(0.05); word('commands_run').value") == 1
    assert device.host.usage("a")["busy_seconds"] >= 0.29


@on("level-zero")
def test_level_zero_reports_the_slice(program):
    ask = "about = (c_uint64 * 40)(); driver.zeDeviceGetMemoryProperties(NULL, byref(c_uint64(1)), about)"
    assert program(f"{ask}; about[4] >> 20") == 256


@on("cudla")
def test_a_dla_is_the_slices_own_and_never_standalone(program):
    assert program("driver.cudlaCreateDevice(c_uint64(1), byref(made), 0), word('device_given').value") == [0, 0]
    assert program("driver.cudlaCreateDevice(c_uint64(0), byref(made), 1)") == 13
    assert "standalone mode cannot be held" in program.complaints()


@on("vpi")
def test_floats_reach_the_driver(program):
    sigmas = "ctypes.c_float(1.5), ctypes.c_float(2.5)"
    assert program(f"driver.vpiSubmitGaussianFilter(stream, NULL, NULL, NULL, 3, 3, {sigmas}, 3)") == 0
    assert program("list((ctypes.c_float * 2).in_dll(driver, 'sigmas'))") == [1.5, 2.5]
