"""virsh's commands and guest queries, on libvirt's test driver, with an agent that the test plays."""

import base64
import json
import os
import subprocess

import libvirt
import libvirt_qemu
import pytest

from tests.support.rig import CARD, URI
from vnpu.cli import common
from vnpu.libvirt import domains
from vnpu.manager import consoles
from vnpu.types.errors import BadInput, NotFound, NotReady, ProtocolError, VnpuError


@pytest.fixture
def vm(rig):
    """`vm-a`, shut off, which holds the card as the slice `a`."""
    rig.kernel.add(CARD)
    return rig.give()


@pytest.fixture
def agent(vm, monkeypatch):
    """What each of the guest's list commands prints. None never ends."""
    said = {f"{kind}-list": [] for kind in ("card", "slice", "container")}

    def answer(_domain, request, _timeout, _flags):
        arguments = json.loads(request)["arguments"]
        if "arg" in arguments:
            return json.dumps({"return": {"pid": list(said).index(arguments["arg"][2])}})
        output = list(said.values())[arguments["pid"]]
        data = base64.b64encode(output if isinstance(output, bytes) else json.dumps(output).encode()).decode()
        return json.dumps({"return": {"exited": output is not None, "exitcode": 0, "out-data": data}})

    monkeypatch.setattr(libvirt_qemu, "qemuAgentCommand", answer)
    vm.create()
    return said


def test_dominfo_and_autostart(rig, vm):
    expected = {"id": None, "state": "shut off", "max_memory": 64 << 20, "autostart": False, "slices": ["a"]}
    assert rig.json("dominfo", vm.UUIDString()).items() >= expected.items()
    assert "Would set" in rig.run("autostart", "vm-a", "--dry-run") and not vm.autostart()
    assert [rig.json("autostart", "vm-a")["changed"] for _ in range(2)] == [True, False]
    vm.create()
    assert {"Max memory: 64MiB", "Autostart: yes", f"ID: {vm.ID()}"} <= {
        " ".join(line.split()) for line in rig.run("dominfo", "vm-a").splitlines()
    }
    assert "not to start" in rig.run("autostart", "vm-a", "--disable") and not vm.autostart()
    with pytest.raises(NotFound, match="no VM 'vm-b'"):
        rig.run("dominfo", "vm-b")


def test_domifaddr_has_what_virsh_has(rig):
    domain = rig.domain("vm", "<interface type='network'><source network='default'/></interface>")
    domain.create()
    ((name, interface),) = domain.interfaceAddresses(libvirt.VIR_DOMAIN_INTERFACE_ADDRESSES_SRC_LEASE).items()
    address = "{addr}/{prefix}".format(**interface["addrs"][0])
    expected = {"name": name, "mac": interface["hwaddr"], "protocol": "ipv4", "address": address}
    assert rig.json("domifaddr", "vm") == [expected]


def test_reboot_needs_a_running_vm(rig):
    domain = domains.connection(URI).defineXML(
        "<domain type='test'><name>vm</name><memory>65536</memory><os><type>hvm</type></os>"
        "<on_reboot>destroy</on_reboot></domain>"  # So that a reboot shows.
    )
    with pytest.raises(VnpuError, match="vnpu start vm"):
        rig.run("reboot", "vm")
    domain.create()
    assert rig.run("reboot", "vm", "--dry-run") == "Would reboot VM 'vm'\n" and domain.isActive()
    assert rig.json("reboot", "vm")["changed"] and not domain.isActive()


def test_undefine_frees_the_slices_and_leaves_other_peoples_data(rig, vm):
    vm.create()
    with pytest.raises(VnpuError, match="Stop it first"):
        rig.run("undefine", "vm-a")
    vm.destroy()
    with pytest.raises(BadInput, match="did not create the disks"):
        rig.run("undefine", "vm-a", "--remove-all-storage")
    snapshot = vm.snapshotCreateXML("<domainsnapshot/>")
    with pytest.raises(VnpuError, match="snapshots"):
        rig.run("undefine", "vm-a")
    snapshot.delete()
    rig.run("undefine", "vm-a", "--dry-run")
    assert rig.kernel.driver(CARD) == "vfio-pci"
    rig.run("undefine", "vm-a")
    assert rig.kernel.driver(CARD) == "host"
    assert rig.json("slice-list") == [] and [row["name"] for row in rig.json("list", "--all")] == ["test"]


def test_console_log_is_bounded_and_has_no_control_codes(rig, tmp_path):
    log = tmp_path / "console.log"
    rig.domain("vm", f"<serial type='pty'><log file='{log}'/></serial>")
    assert rig.run("console-log", "vm") == ""
    log.write_bytes(b"early\n" + b"x" * (5 << 20) + b"\r\n\x1b]0;title\x07\x1b[32m OK\x1b[0m \xff\r\n\x1bclogin:\x07")
    assert rig.run("console-log", "vm", "--tail", 2) == " OK \ufffd\nlogin:\n"
    assert rig.run("console-log", "vm", "--tail", 0) == ""
    assert "early" not in rig.run("console-log", "vm")
    with pytest.raises(NotFound, match="keeps no console log"):
        rig.run("console-log", "test")


def test_console_hands_over_to_virsh(rig, host):
    rig.domain()
    with pytest.raises(VnpuError, match="vnpu start vm"):
        consoles.command(URI, "vm", force=False)
    with pytest.raises(BadInput, match="needs a terminal"):
        rig.run("console", "test")
    master, terminal = os.openpty()
    done = subprocess.run([*host.command, "-c", URI, "console", "test", "--force"], stdin=terminal, capture_output=True)
    os.close(master), os.close(terminal)
    assert b"Connected to domain 'test'" in done.stdout  # The test driver has no console, so virsh then leaves.


def test_guest_info_passes_on_only_what_it_knows(rig, agent):
    assert rig.json("guest-info", "vm-a")["health"] == "ok"
    agent["card-list"] = [{"name": "\x1b[2Jv", "memory": 1 << 30, "problem": "x" * 5000, "extra": "y"}]
    agent["container-list"] = [{"name": "web", "state": "exited", "exit_code": 9, "vm": "another"}]
    report, text = rig.json("guest-info", "vm-a"), rig.run("guest-info", "vm-a")
    assert (report["health"], len(report["problems"]), len(report["cards"][0]["problem"])) == ("degraded", 2, 300)
    assert "extra" not in report["cards"][0] and report["cards"][0]["name"] == "[2Jv"
    assert "'web' exited with status 9" in text and "1GiB" in text
    assert rig.json("container-list", "--vm", "vm-a")[0]["vm"] == "vm-a"


@pytest.mark.parametrize(
    ("lie", "said"),
    [
        (b"\xff not JSON", "malformed JSON"),
        (b"[" * 100_000, "malformed JSON"),
        (b" " * (2 << 20), "over 1MiB"),
        ({"name": "a"}, "'rows'"),
        ([7], "'name'"),
        ([{"name": "a"}] * 1001, "over 1000"),
        ([{"name": "a", "memory": 1.5}], "'memory'"),
        ([{"name": "a", "memory": 1 << 70}], "'memory'"),
        ([{"name": "a", "share": float("nan")}], "'share'"),
        ([{"name": "a", "state": ["x"]}], "'state'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_lying_guest_gets_a_clear_error(rig, agent, lie, said):
    agent["slice-list"] = lie
    with pytest.raises(ProtocolError, match=said):
        rig.run("guest-info", "vm-a")


def test_a_slow_or_dead_agent_is_given_up_on(rig, agent, monkeypatch):
    agent["container-list"] = None
    with pytest.raises(NotReady, match=r"not finished answering in 0\.2 s"):
        rig.run("guest-info", "vm-a", "--timeout", 0.2)
    monkeypatch.setattr(libvirt_qemu, "qemuAgentCommand", lambda *_: domains.connection(URI).lookupByName("gone"))
    with pytest.raises(NotReady, match="guest agent of 'vm-a' failed") as raised:
        rig.run("guest-info", "vm-a")
    assert isinstance(raised.value.__cause__, libvirt.libvirtError)


def test_the_tree_shows_the_vm_that_holds_a_real_card(rig, vm):
    (card,) = rig.json("tree")
    assert card["children"][0]["children"] == [{"kind": "vm", "name": "vm-a", "state": "shut off", "children": []}]


def test_tables_line_up_and_long_lists_are_json_too(capsys):
    common.print_rows([{"name": "推理", "share": 12.5}, {"name": "a\x1bb"}], False, "name", "share")
    assert capsys.readouterr().out == "Name   Share\n------------\n推理   12.5%\nab     -\n"
    rows = [{"name": f"s{number}", "usage": {"sessions": number}} for number in range(500)]
    common.print_rows(rows, True)
    assert json.loads(capsys.readouterr().out) == rows
