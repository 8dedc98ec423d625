import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.machine import CHECKOUT
from tests.support.models import NEGATE, assert_works
from tests.support.stand_ins import compile_c
from vnpu.card import gate_page, meter
from vnpu.types.platforms import PLATFORMS, shim_name

SHIMS = [CHECKOUT / "vnpu/shims" / shim_name(platform) for platform in PLATFORMS]


def symbols(shim, which):
    return subprocess.check_output(["nm", "--dynamic", "--format=just-symbols", which, shim], text=True).split()


def test_no_shim_asks_for_a_version_of_glibc_or_hooks_dlsym():
    for shim in SHIMS:
        assert not [name for name in symbols(shim, "--undefined-only") if "@" in name or "isoc" in name]
        assert "dlsym" not in symbols(shim, "--defined-only")


def test_a_worker_finds_no_front_in_place_of_a_vendors_library(host):
    host.card(a=(50, "64MiB"))
    assert_works(session := host.session("a", NEGATE))
    environment = Path(f"/proc/{host.usage('a')['worker_pid']}/environ").read_text().split("\0")
    (searched,) = (entry.partition("=")[2] for entry in environment if entry.startswith("LD_LIBRARY_PATH="))
    found = {name for folder in searched.split(":") if Path(folder).is_dir() for name in os.listdir(folder)}
    assert found and found.isdisjoint(name for platform in PLATFORMS.values() for name in platform.libraries)
    session.close()


def test_both_sides_agree_on_the_page(tmp_path):
    words = {"card_beat": gate_page.CARD_BEAT, "cap": gate_page.CAP, "memory": gate_page.MEMORY, "busy": gate_page.BUSY}
    checks = [f"offsetof(struct page, {name}) == {8 * word}" for name, word in words.items()]
    checks += [f"sizeof(struct page) - offsetof(struct page, failed_calls) == {8 * meter.WORDS}"]
    checks += [f"sizeof(struct hello) == {gate_page.HELLO.size}", f"PAGE_VERSION == {gate_page.VERSION}"]
    source = (
        f'#include <stddef.h>\n#include "{CHECKOUT}/shims/core/page.h"\nint main() {{ return {" && ".join(checks)}; }}'
    )
    compile_c(tmp_path / "check", source)
    assert subprocess.run(tmp_path / "check").returncode == 1


@pytest.mark.shims
def test_the_layers_places_are_those_of_khronos_header(tmp_path):
    source = (CHECKOUT / "shims/opencl.c").read_text()
    places = re.findall(r"[( ]([0-9]+), (cl\w+), ", source)
    checks = "".join(f'_Static_assert(offsetof(cl_icd_dispatch, {name}) == 8 * {at}, "{name}");' for at, name in places)
    header = compile_c("-", "#define CL_TARGET_OPENCL_VERSION 300\n#include <CL/cl_icd.h>", "-E", "-P")
    compile_c(tmp_path / "checks.o", f"{header}\n#define offsetof __builtin_offsetof\n{checks}", "-c")
    waits = dict(re.findall(r"COMMAND\(X, [0-9]+, (cl\w+), ([0-9]+)\)", source))
    for name, before in re.findall(r"\b(clEnqueue\w+)\(([^;]*?)num_events_in_wait_list", header):
        if not re.search("KHR|EXT|INTEL|ARM|IMG|GL|APPLE|SVMFree|Map(Buffer|Image)", name):
            assert int(waits.pop(name)) == re.sub(r"\([^()]*\)", "", before).count(","), name
    assert not waits


@pytest.mark.shims
def test_the_real_hip_runtime_loads_behind_its_front(host):
    """It finds no device here, but its own answer comes through."""
    assert "has 0 devices here" in host.run("card-create", "gpu", "--platform", "hip:0", status=3).stderr
