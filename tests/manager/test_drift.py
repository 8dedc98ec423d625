"""`apply` and `check` go by the host, and a slice serves only its own domain."""

import re

import pytest

from tests.support import disks
from tests.support.disks import spec_of, virsh

pytestmark = pytest.mark.vm
VM = {"agent": False, "description": "mine", "slices": [{"name": "a", "share": 10}]}


@pytest.fixture
def host():
    with disks.host_with_image() as item:
        item.card()
        yield item


def redefine(host, pattern, replacement):
    text, count = re.subn(pattern, replacement, virsh("dumpxml", "--inactive", host.vm).stdout, flags=re.DOTALL)
    assert count
    (host.folder / "edited.xml").write_text(text)
    virsh("define", host.folder / "edited.xml")


@pytest.mark.parametrize(
    ("what", "pattern", "replacement"),
    [
        ("slices", "<shmem.*</shmem>", ""),
        ("memory", ">131072<", ">262144<"),
        ("vCPUs", r">1</vcpu>(.*)cores='1'", r">2</vcpu>\1cores='2'"),
        ("pins", "<cputune>.*</cputune>", "<cputune><emulatorpin cpuset='0-1'/></cputune>"),
        ("description", ">mine<", ">yours<"),
        ("interfaces", "<interface.*</interface>", ""),
    ],
)
def test_an_edit_against_the_spec_is_found_and_taken_back(host, what, pattern, replacement):
    spec = spec_of(host, networks=[{"bridge": "vnpu-none"}], **VM)
    host.run("apply", spec)
    assert not host.json("apply", spec)["changed"] and not host.json("check", host.vm)["findings"]
    redefine(host, pattern, replacement)
    assert f"differs from its spec in its {what}" in host.run("check", host.vm, status=1).stdout
    assert what in host.run("apply", spec, "--dry-run").stdout and host.json("apply", spec)["changed"]
    assert not host.json("apply", spec)["changed"] and not host.json("check", host.vm)["findings"]


def test_a_vm_that_was_stopped_is_started(host):
    spec = spec_of(host, start=True, **VM)
    host.run("apply", spec)
    assert not host.json("apply", spec)["changed"]
    virsh("destroy", host.vm)
    assert "is shut off" in host.run("check", host.vm, status=1).stdout
    assert "is shut off" in host.run("apply", spec).stdout and host.vm in host.names("list")


def test_changed_files_are_packed_again_and_refused_while_the_vm_runs(host):
    (host.folder / "note").write_text("first")
    spec = spec_of(host, files=["./note:/note"])
    host.run("apply", spec)
    (host.folder / "note").touch()
    assert not host.json("apply", spec)["changed"]
    (host.folder / "note").write_text("the second text")
    virsh("start", host.vm)
    assert "note has changed" in host.run("apply", spec, status=1).stderr
    virsh("destroy", host.vm)
    assert host.json("apply", spec)["changed"] and not host.json("apply", spec)["changed"]
    assert b"the second text" in disks.disk_of(host.vm, "vdb").read_bytes()


def test_a_clone_cannot_take_the_slice_and_holds_nobody_up(host):
    host.run("apply", spec_of(host, image=None, **VM))
    clone = f"{host.vm}-clone"
    redefine(host, "<name>.*</uuid>(.*?)<log .*?/>", rf"<name>{clone}</name>\1")
    assert "not its own" in host.run("start", clone, status=1).stderr
    assert virsh("start", clone, check=False).returncode != 0
    host.run("start", host.vm)
    assert virsh("start", clone, check=False).returncode != 0 and host.vm in host.names("list")
