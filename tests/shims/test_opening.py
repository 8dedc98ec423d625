"""A shim stands before dlopen, which must still find what it would have found."""

import os
import subprocess

import pytest

from tests.support.machine import CHECKOUT
from tests.support.stand_ins import compile_c

# It says which copy it got, and whose hipMalloc.
OPENER = """
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
int main(int count, char **names) {
    Dl_info whose;
    void *library = dlopen(names[1], RTLD_NOW);
    if (!library) return puts(dlerror()), 1;
    dladdr(dlsym(library, "hipMalloc"), &whose);
    printf("%s %s", (char *)dlsym(library, "copy"), basename(whose.dli_fname));
}
"""
SHIM = "libvnpu-hip.so"


@pytest.fixture
def opened(tmp_path):
    compile_c(tmp_path / "opener", OPENER, "-Wl,--enable-new-dtags,-rpath,$ORIGIN/own")

    def open_among(asked, soname, *folders):
        for folder in folders:
            (tmp_path / folder).mkdir()
            source = f'char copy[] = "{folder}"; void hipMalloc() {{}}'
            file = tmp_path / folder / os.path.basename(asked)
            compile_c(file, source, "-shared", "-fPIC", f"-Wl,-soname,{soname}")
        environment = {"LD_PRELOAD": CHECKOUT / "vnpu/shims" / SHIM, "LD_LIBRARY_PATH": tmp_path / "chosen"}
        done = subprocess.run([tmp_path / "opener", asked], env=environment, capture_output=True, text=True)
        return done.stderr + done.stdout

    return open_among


@pytest.mark.parametrize("asked", ["libother.so", "$ORIGIN/own/libother.so"])
def test_another_library_is_found_beside_its_caller(opened, asked):
    assert opened(asked, "libother.so", "own") == "own libother.so"


@pytest.mark.parametrize("folders", [["own"], ["chosen"], ["own", "chosen"]], ids="+".join)
@pytest.mark.parametrize("soname", ["libamdhip64.so.6", "libamdhip64.so"])
def test_the_vendors_library_is_the_copy_that_the_linker_would_choose(opened, soname, folders):
    assert opened("libamdhip64.so", soname, *folders) == f"{folders[-1]} {SHIM}"


def test_an_unknown_version_is_refused_and_a_missing_one_is_missed(opened):
    assert opened("libamdhip64.so.99", "").startswith("libamdhip64.so.99: cannot open")
    refusal = opened("libamdhip64.so.99", "libamdhip64.so.99", "own")
    assert refusal.startswith("vnpu: A program cannot be held to its slice with libamdhip64.so.99. Update vnpu.")
    assert "cannot open" in refusal
