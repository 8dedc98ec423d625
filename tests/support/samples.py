"""Other people's files from real hosts. Their licences keep them out of this repository."""

import functools
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.imagined import host_of
from tests.support.machine import CHECKOUT
from vnpu.linux.sysfs import read_topology

FOLDER = Path(os.environ.get("VNPU_TEST_DATA") or CHECKOUT.parent / "shared/data")
_ABSENT = "the sample files are not here; set VNPU_TEST_DATA to their folder"
_UNPACKED = tempfile.TemporaryDirectory(prefix="vnpu-hosts-")


def each(pattern):
    """Runs a test for each sample, which it takes as `sample`."""
    found = sorted(FOLDER.glob(pattern))
    absent = [pytest.param(None, marks=pytest.mark.skip(reason=_ABSENT))] * (not FOLDER.exists())
    assert found or absent
    return pytest.mark.parametrize("sample", found or absent, ids=lambda path: path and path.name.partition(".")[0])


def path(name):
    if not FOLDER.exists():
        pytest.skip(_ABSENT)
    return FOLDER / name


@functools.cache
def sysfs(name):
    folder = Path(_UNPACKED.name, name)
    folder.mkdir(exist_ok=True)
    subprocess.run(["tar", "--extract", "--file", path(f"hosts/{name}.tar.gz"), "--directory", folder], check=True)
    return folder / "sys"


@functools.cache
def host(name):
    return host_of(read_topology(sysfs(name)))
