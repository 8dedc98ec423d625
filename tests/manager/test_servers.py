"""Servers on one host, against real libvirt. Their disks are blank, so no test waits for a boot."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from lxml import etree

from tests.support.machine import eventually
from vnpu.libvirt import domains
from vnpu.linux.machine import default_uri

pytestmark = pytest.mark.vm
NAME = f"vnpu-test-server-{os.getpid()}"
CREATE = "server-create", NAME, "--image", "blank", "--flavor"


@pytest.fixture(scope="module")
def stocked(shared_host):
    shared_host.card()
    source = shared_host.folder / "blank.raw"
    subprocess.run(["qemu-img", "create", "-q", source, "2G"], check=True)
    shared_host.run("image-create", "blank", "--file", source)
    source.unlink()
    flavors = {"third": (64, 0, 33), "large": (128, 4, 80), "less-disk": (64, 3, 10), "tiny-disk": (64, 1, 10)}
    for name, (ram, disk, share) in flavors.items():
        shared_host.run("flavor-create", name, "--ram", ram, "--disk", disk, "--property", f"vnpu:share={share}")
    shared_host.run("flavor-create", "plain", "--ram", 64, "--vcpus", 2)
    return shared_host


@pytest.fixture
def host(stocked):
    yield stocked
    if names := stocked.names("server-list"):
        stocked.run("server-delete", *names)
    assert_no_server(stocked)


def assert_no_server(host):
    assert host.json("server-list") == host.json("slice-list") == []
    assert [item.name for item in domains.list_all(default_uri()) if item.name.startswith(NAME)] == []
    assert list(host.layout.vm_files.glob(f"*{host.layout.id}-{NAME}*")) == []


def disk_of(host, name):
    (path,) = etree.fromstring(host.run("dumpxml", name).stdout).xpath("//disk[target/@dev='vda']/source/@file")
    return json.loads(subprocess.check_output(["qemu-img", "info", "--force-share", "--output=json", path]))


def test_a_count_makes_numbered_servers_on_overlays_of_an_image_that_then_stays(host):
    host.run(*CREATE, "third", "--count", 3)
    rows, image = host.json("server-list"), host.json("image-show", "blank")
    names = [f"{NAME}-{number}" for number in (1, 2, 3)]
    assert [(row["name"], row["status"], row["host"]) for row in rows] == [(name, "ACTIVE", None) for name in names]
    assert [host.json("slice-info", row["slices"][0])["share"] for row in rows] == [33] * 3
    assert {disk_of(host, name)["backing-filename"] for name in names} == {image["path"]}
    assert image["used_by"] == names
    assert names[0] in host.run("image-delete", "blank", status=None).stderr and Path(image["path"]).exists()
    assert "no server 'typo'" in host.run("server-delete", names[0], "typo", status=3).stderr
    assert host.names("server-list") == names


@pytest.mark.parametrize(
    ("options", "status", "complaint"),
    [
        (("third", "--count", 4), 4, f"{NAME}-4"),
        (("third", "--count", 2, "--network", "no-such"), 1, "no-such"),
        (("tiny-disk",), 2, "Choose a flavor with a larger disk"),
        (("third", "--key-name", "nobody"), 3, "no keypair 'nobody'"),
        (("no-such",), 3, "no flavor 'no-such'"),
    ],
)
def test_a_failed_create_leaves_no_disk_domain_or_claim(host, options, status, complaint):
    assert complaint in host.run(*CREATE, *options, status=status).stderr
    assert_no_server(host)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_all_start_before_any_is_waited_for_and_go_if_the_wait_is_ended(host, ending):
    arguments = [*host.command, "--verbose", *CREATE, "third", "--count", "3", "--wait"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as command:
        for _ in range(3):
            assert any("waiting for its guest" in line for line in command.stderr)
        assert [item.state for item in domains.list_all(default_uri()) if item.name.startswith(NAME)] == ["running"] * 3
        assert [row["status"] for row in host.json("server-list")] == ["BUILD"] * 3
        command.send_signal(ending)
        command.communicate()
    eventually(lambda: host.json("server-list") == [])
    assert_no_server(host)


def test_a_resize_changes_memory_disk_and_slice_and_one_that_cannot_changes_nothing(host):
    host.run(*CREATE, "third")
    host.run("slice-create", "in-the-way", "--share", 50)
    before = host.json("dominfo", NAME)["id"]
    host.run("server-resize", NAME, "--flavor", "large", status=4)
    assert host.json("dominfo", NAME)["id"] == before
    host.run("slice-delete", "in-the-way")

    host.run("destroy", NAME)
    host.run("server-resize", NAME, "--flavor", "large")
    row = host.json("server-show", NAME)
    assert (row["status"], row["flavor"], host.json("dominfo", NAME)["max_memory"]) == ("SHUTOFF", "large", 128 << 20)
    assert (disk_of(host, NAME)["virtual-size"], host.json("slice-info", row["slices"][0])["share"]) == (4 << 30, 80)
    assert "cannot shrink" in host.run("server-resize", NAME, "--flavor", "less-disk", status=2).stderr
    assert not host.json("server-resize", NAME, "--flavor", "large")["changed"]

    host.run("server-resize", NAME, "--flavor", "plain")
    assert (host.json("slice-list"), host.json("dominfo", NAME)["vcpus"]) == ([], 2)
    assert disk_of(host, NAME)["virtual-size"] == 4 << 30
    host.run("server-resize", NAME, "--flavor", "third")
    assert [row["owner"] for row in host.json("slice-list")] == [f"vm/{NAME}"]


def test_a_server_outlives_its_flavor_and_keeps_its_name(host):
    host.run("flavor-create", "brief", "--ram", 64)
    host.run(*CREATE, "brief")
    host.run("flavor-delete", "brief")
    assert host.json("server-show", NAME)["flavor"] == "brief"
    assert "exists already" in host.run(*CREATE, "third", status=2).stderr
