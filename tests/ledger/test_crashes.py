"""kill -9 and Ctrl-C of `apply` and `delete`, against real libvirt and podman. No test waits for a boot."""

import os
import signal
import subprocess

import pytest

from tests.support import crash_matrix, workloads
from tests.support.machine import card_spec, eventually, processes_naming, traces_of
from vnpu.containers import podman
from vnpu.libvirt import domains
from vnpu.linux.machine import default_uri

pytestmark = pytest.mark.vm
VM = f"vnpu-test-crash-{os.getpid()}"
HALF = {"card": "npu0", "share": 50}


def vm_states():
    return [domain.state for domain in domains.list_all(default_uri()) if domain.name == VM]


def write_spec(host, images, agent):
    (host.folder / "job").mkdir()
    vm = workloads.vm(images, VM, memory="128MiB", agent=agent, slices=[{"name": "a", **HALF}])
    # It ends when asked, so that removing it need not wait.
    sleeper = workloads.container(images, "c", "", HALF, command=["sh", "-c", "trap exit TERM; sleep 600 & wait"])
    return host.spec({"cards": [card_spec()], "vms": [vm], "containers": [sleeper]})


def assert_gone(host):
    assert vm_states() == []
    assert processes_naming(f"guest={VM},") == []
    assert host.layout.podman_name("c") not in podman.listing()


@pytest.mark.parametrize(
    ("verb", "expected"),
    [  # Two boundaries for each of thirteen steps, and for the commit. A delete has three more pairs: it records the
        # VM's storage before its commit, and afterwards a second plan commits and removes that storage.
        ("apply", [False] * 27 + [True]),
        pytest.param("delete", [True] * 3 + [False] * 31, marks=pytest.mark.long),
    ],
)
def test_kill_9_around_every_step(host, images, verb, expected):
    def assert_whole():
        assert vm_states() == ["running"]
        assert [row["state"] for row in host.json("container-list")] == ["running"]

    spec = write_spec(host, images, agent=False)
    assert crash_matrix.outcomes(host, verb, spec, ["a", "c"], assert_whole, lambda: assert_gone(host)) == expected


@pytest.mark.parametrize("step", ["packing what it carries", "waiting for its guest"])
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_ended_in_the_middle_of_a_long_step(host, images, step, ending):
    spec = write_spec(host, images, agent=True)
    with subprocess.Popen([*host.command, "--verbose", "apply", spec], stderr=subprocess.PIPE, text=True) as command:
        assert any(step in line for line in command.stderr)
        assert {row["state"] for row in host.json("slice-list")} == {"unavailable"}  # Seen, and left alone.
        command.send_signal(ending)
        command.communicate()
    if ending == signal.SIGKILL:
        assert host.json("slice-list") == []
    assert_gone(host)
    eventually(lambda: traces_of(host.layout) == [])


def test_a_domain_that_vnpu_did_not_create_is_never_touched(host):
    xml = f"<domain type='qemu'><name>{VM}</name><memory>65536</memory><os><type>hvm</type></os></domain>"
    theirs = domains.connection(default_uri()).defineXML(xml)
    try:
        before, spec = theirs.XMLDesc(), host.spec({"vms": [{"name": VM}]})
        assert "did not create" in host.run("apply", spec, status=2).stderr
        assert not host.json("delete", spec)["changed"]
        assert theirs.XMLDesc() == before
    finally:
        theirs.undefine()


def test_doctor_passes_here_and_names_a_missing_libvirt(host):
    assert "fail" not in {finding["status"] for finding in host.json("doctor")}
    assert "systemctl start" in host.run("-c", "qemu+unix:///system?socket=/no/such", "doctor", status=5).stdout
