"""CUDA and NVML, through NVIDIA's own Python bindings, which find each call by cuGetProcAddress."""

import pytest

from tests.support.stand_ins import PACKAGES

pytestmark = pytest.mark.shims
MIB = 1 << 20
NO_MEMORY = 2


@pytest.fixture
def program(device):
    device.cut(a=50)
    own = device.start("a")
    own(f"sys.path.append('{PACKAGES}'); from cuda.bindings import driver as cu; cu.cuDevicePrimaryCtxRetain(0)")
    return own


def look_up(name, version, flags=0):
    return f"driver.cuGetProcAddress_v2(b'{name}', byref(made), {version}, c_uint64({flags}), NULL)"


def test_a_lookup_gives_the_wrapper_of_the_form_that_was_asked_for(device, program):
    for symbol in device.launches:
        name, is_per_thread = symbol.partition("_")[0], symbol.endswith(("_ptsz", "_ptds"))
        program(look_up(name, 12090, 2 * is_per_thread))
        assert program(f"made.value == ctypes.cast(driver.{symbol}, c_void_p).value"), symbol
    assert program.complaints() == ""


def test_a_version_with_another_signature_is_left_as_the_driver_gives_it(program):
    for version in (2000, 99000):
        program(look_up("cuMemAlloc", version))
        assert program("ctypes.CFUNCTYPE(ctypes.c_int)(made.value)()") == 77
    assert program.complaints().count("This version of cuMemAlloc is not held") == 1


def test_graphs_are_charged(program):
    assert program("work(3, 0.002, 10, 'cuGraphLaunch')") < 0.6


def test_a_capture_is_given_no_event_and_no_wait(program):
    program("launch(); cu.cuStreamBeginCapture(stream.value, cu.CUstreamCaptureMode(0))")
    assert program("all(launch() for _ in range(500)), cu.cuStreamEndCapture(stream.value)[0]") == [True, 0]


def test_queries_show_the_slice_and_never_less_than_nothing(device, program):
    program("cu.cuMemAlloc(56 << 20)")
    assert program("cu.cuMemGetInfo(), cu.cuDeviceTotalMem(0)") == [[0, 200 * MIB, 256 * MIB], [0, 256 * MIB]]
    program("word('memory_in_use').value = (8 << 30) - 5; 0")  # Other processes' contexts.
    assert program("cu.cuMemGetInfo()") == [0, 5, 256 * MIB]
    program("word('memory_in_use').value = 0; cu.cuMemAllocAsync(1, 0); word('default_pool').value = 1 << 30; 0")
    assert program("cu.cuMemGetInfo()") == [0, 0, 256 * MIB]


def test_nvml_shows_the_slice_on_its_own_gpu_alone(program):
    program("allocate(56); import pynvml; pynvml.nvmlInit()")
    for version in ("None", "pynvml.nvmlMemory_v2"):
        ask = "own = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex({}), " + version + ")"
        assert program(f"{ask.format(0)}; own.total >> 20, own.used >> 20, own.free >> 20") == [256, 56, 200]
        assert program(f"{ask.format(1)}; own.total >> 30") == 8


def test_what_the_driver_refuses_or_pads_past_the_cap_leaves_no_charge(device, program):
    assert program("cu.cuMemAllocPitch(1, 1 << 20, 4)[0], word('memory_in_use').value") == [NO_MEMORY, 0]
    assert program("word('memory_in_use').value = 8 << 30; allocate(1)") == NO_MEMORY
    assert program("cu.cuMemAlloc((1 << 64) - 1)[0]") == NO_MEMORY
    assert device.used("a") == 0


def test_arrays_and_managed_memory_count_until_their_context_goes(device, program):
    program(
        "about = cu.CUDA_ARRAY3D_DESCRIPTOR(); about.Width = about.Height = 1024; "
        "about.Depth = about.NumChannels = 2; 0"
    )
    program(
        "about.Format = cu.CUarray_format.CU_AD_FORMAT_FLOAT; "
        "cu.cuArray3DCreate(about)[0], cu.cuMemAllocManaged(4 << 20, 1)"
    )
    assert device.used("a") == program("word('memory_in_use').value >> 20") == 20
    program("launch(); cu.cuDevicePrimaryCtxReset(0)")
    assert device.used("a") == 0 and program("launch()")


def test_a_pool_is_charged_for_what_it_has_reserved(device, program):
    program("_, block = cu.cuMemAllocAsync(200 << 20, 0); cu.cuMemFreeAsync(block, 0)")
    assert device.used("a") == 224
    assert program("cu.cuMemAllocAsync(224 << 20, 0)[0], allocate(20)") == [0, 0]
    assert program("cu.cuMemAllocAsync(1 << 20, 0)[0], word('memory_in_use').value >> 20") == [NO_MEMORY, 244]
    assert device.used("a") == 244


def test_a_pools_unused_memory_is_given_up_before_an_allocation_is_refused(device, program):
    program("_, block = cu.cuMemAllocAsync(200 << 20, 0); cu.cuMemFreeAsync(block, 0)")
    assert program("allocate(256)") == 0


def test_the_hosts_memory_is_not_charged(device, program):
    program("host = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_HOST_NUMA; 0")
    assert (
        program("about = cu.CUmemAllocationProp(); about.location.type = host; cu.cuMemCreate(1 << 30, about, 0)[0]")
        == 0
    )
    program("about = cu.CUmemPoolProps(); about.location.type = host; _, pool = cu.cuMemPoolCreate(about); 0")
    assert program("cu.cuMemAllocFromPoolAsync(1 << 30, pool, 0)[0]") == 0 and device.used("a") == 0


def test_a_released_block_counts_while_it_is_mapped(device, program):
    program("about = cu.CUmemAllocationProp(); about.location.type = cu.CUmemLocationType(1); 0")
    for at in (1 << 40, (1 << 40) + 100 * MIB):
        program(
            f"_, block = cu.cuMemCreate(100 << 20, about, 0); "
            f"cu.cuMemMap({at}, 100 << 20, 0, block, 0); cu.cuMemRelease(block)"
        )
    assert program("cu.cuMemCreate(100 << 20, about, 0)[0]") == NO_MEMORY
    program("cu.cuMemUnmap(1 << 40, 200 << 20)")
    assert device.used("a") == 0


@pytest.mark.parametrize(("mebibytes", "runs"), [(64, True), (300, False)])
def test_a_graphs_allocations_count_and_can_be_freed(device, program, mebibytes, runs):
    program(
        f"cu.cuStreamBeginCapture(stream.value, cu.CUstreamCaptureMode(0)); "
        f"_, block = cu.cuMemAllocAsync({mebibytes} << 20, stream.value); 0"
    )
    program("cu.cuStreamEndCapture(stream.value)[0]")
    assert program("launch('cuGraphLaunch'), cu.cuMemFreeAsync(block, 0)") == [runs, [0]]
    assert device.used("a") == mebibytes * runs


@pytest.mark.parametrize(("asked", "seen"), [("1", "GPU-a0a0a0a0-a0a0-a0a0-a0a0-a0a0a0a0a0a0"), ("", "")])
def test_a_launch_script_cannot_choose_another_gpu_or_library(device, asked, seen):
    device.cut(a=50)
    program = device.start(
        "a", "env", f"CUDA_VISIBLE_DEVICES={asked}", f"LD_LIBRARY_PATH={device.folder}", "PYTHONPATH=/"
    )
    assert program("(ctypes.c_char * 128).in_dll(driver, 'seen_devices').value.decode()") == seen
    assert program("allocate(257)") == NO_MEMORY
