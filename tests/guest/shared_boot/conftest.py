"""One guest behind an IOMMU, booted once for this folder: the `vm` and `vm-container` modes, on either transport.

Its slice `a` is undivided. Half of `b` goes to the container `steady`, which calls for ever, and all of `c` to the
container `own`, which has run once. The host keeps the slice `neighbour`.

A test that needs another boot, or cannot undo its change, belongs in tests/guest/test_lifecycle.py.
"""

import hashlib
from pathlib import Path

import pytest

from tests.support import workloads
from tests.support.guests import Guest
from tests.support.machine import card_spec, eventually, sandboxed_host
from tests.support.workloads import container


def fingerprint(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest(), path.stat().st_uid


@pytest.fixture(scope="session")
def shared_host():
    with sandboxed_host() as item:
        yield item


@pytest.fixture(scope="session")
def own_image(images, tmp_path_factory):
    """Without /usr, which reaches it as a volume: an emulated guest takes minutes to load the whole image."""
    with workloads.imported(images, tmp_path_factory.mktemp("small"), "--exclude=./usr/*") as name:
        yield name


@pytest.fixture(scope="session")
def booted(images, own_image, shared_host):
    host, guest = shared_host, Guest(shared_host, "guest")
    workloads.write_job(host.folder / "job")
    (host.folder / "data").mkdir()
    (host.folder / "data/note").write_text("from the host")
    own = container(images, "own", "", {"from": "c"}, image=own_image, command=None, env={"GREETING": "hello"})
    own["volumes"].append(f"{images.container_root}/usr:/usr:ro")
    steady = container(images, "steady", "steady.py", {"from": "b", "share": 50})
    steady["volumes"].append("./data:/data")
    sizes = {"a": (40, "512MiB"), "b": (20, "128MiB"), "c": (20, "128MiB")}
    slices = [
        {"name": name, "card": "npu0", "share": share, "memory": memory} for name, (share, memory) in sizes.items()
    ]
    vm = workloads.vm(images, guest.name, slices=slices, files=["./job:/job"], containers=[own, steady])
    neighbour = {"name": "neighbour", "card": "npu0", "share": 20}
    spec = host.spec({"cards": [card_spec()], "slices": [neighbour], "vms": [vm]})
    image_before = fingerprint(images.image)
    host.run("apply", spec)
    host.run("container-wait", "own")
    eventually(guest.steady_lines, 120)
    eventually(lambda: host.json("slice-info", "c")["state"] == "available")
    yield guest
    guest.sh("echo unsynced > /root/last")
    (disk,) = host.json("delete", spec)["kept"]
    assert b"unsynced\n" in Path(disk).read_bytes()  # The guest was shut down, and not cut off.
    assert guest.name not in [row["name"] for row in host.json("list", "--all")]
    assert fingerprint(images.image) == image_before


@pytest.fixture
def guest(booted):
    """Fails the test that leaves the guest's slices changed, rather than one that comes after it."""

    def cut():
        return {
            row["name"]: (row["state"], [lease | {"usage": None} for lease in row["guest_slices"]])
            for row in booted.host.json("slice-list")
        }

    before = cut()
    yield booted
    eventually(lambda: cut() == before)  # A client that has just ended takes a moment to be seen off.


@pytest.fixture
def host(guest):
    return guest.host
