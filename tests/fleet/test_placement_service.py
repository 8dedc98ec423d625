"""Two hosts and a desk, with a real Placement. The servers are real VMs with nothing to boot."""

import itertools
import json
import sys

import pytest
import yaml

from tests.support.hosts import private_lan
from tests.support.machine import CHECKOUT, card_spec, eventually
from tests.support.placement_service import Service

pytestmark = [pytest.mark.fleet, pytest.mark.timeout(240)]
CREATE = "server-create", "--image", "blank", "--flavor"
# A host waits here while it makes a disk, for as long as a test wants.
HELD_UP_QEMU_IMG = """#!/bin/sh
if [ "$1" = create ] && [ -e "$HOME/hold" ]; then
    touch "$HOME/held"
    while [ -e "$HOME/hold" ]; do sleep 0.1; done
fi
exec /usr/bin/qemu-img "$@"
"""


class Fleet:
    def __init__(self, lan):
        self.desk, self.alpha, self.beta = map(lan.host, ("desk", "alpha", "beta"))
        self.hosts, self.placement = (self.alpha, self.beta), Service(self.desk)
        self.desk.configure(fleet={"placement": self.placement.url})
        for host in self.hosts:
            self.configure(host)
            self.boot(host)
            self.desk.meet(host)
            host.run("apply", "/dev/stdin", input=yaml.safe_dump({"cards": [card_spec()]}))
            host.sh("qemu-img create -q -f qcow2 blank.qcow2 16M")
        self.alpha.meet(self.beta)
        self.beta.meet(self.alpha)
        for host in (self.desk, self.alpha):
            (host.home / ".ssh/config").write_text("ServerAliveInterval 2\nServerAliveCountMax 4\nConnectTimeout 10\n")
        joining = [CHECKOUT / "scripts/join-fleet", "blank", "blank.qcow2", self.alpha.uri, self.beta.uri]
        self.desk.call(*joining)
        for name, share in (("half", 50), ("whole", 100), ("tenth", 10)):
            self.desk.run("flavor-create", name, "--ram", 64, "--property", f"vnpu:share={share}")

    def configure(self, host, **more):
        host.configure(fleet={"placement": self.placement.url, "uri": host.uri, "cpu_ratio": 8}, **more)

    def boot(self, host):
        (host.folder / "qemu-img").write_text(HELD_UP_QEMU_IMG)
        host.sh(f"install {host.folder}/qemu-img /run/qemu-img")
        host.environment["PATH"] = "/run:" + host.environment["PATH"].removeprefix("/run:")
        host.start_libvirt()
        host.start_sshd()

    def servers(self):
        return {row["name"]: row["host"] for row in self.desk.json("server-list")}

    def assert_agrees_with_ledgers(self):
        expected = {}
        for host in self.hosts:
            servers = host.json("server-list", "--here")
            slices = [row for row in host.json("slice-list") if row["owner"]]
            assert len(host.vm_files()) == len(host.names("list", "--all")) == len(servers)
            if servers:
                memory = sum(row["memory"] for row in servers) >> 20
                expected[host.uri] = {"VCPU": sum(row["vcpus"] for row in servers), "MEMORY_MB": memory}
                expected[f"{host.uri} npu0"] = {
                    "CUSTOM_VNPU_SHARE": sum(row["share"] * 10 for row in slices),
                    "CUSTOM_VNPU_MEMORY_MB": sum(row["memory"] for row in slices) >> 20,
                }
        assert self.placement.used() == expected
        free = {row["host"]: row["cards"][0]["free_share"] for row in self.desk.json("fleet-list")}
        assert free == {host.uri: host.json("card-info", "npu0")["free_share"] for host in self.hosts}


@pytest.fixture(scope="module")
def whole_fleet():
    with private_lan() as lan:
        yield Fleet(lan)


@pytest.fixture
def fleet(whole_fleet):
    yield whole_fleet
    if names := whole_fleet.servers():
        whole_fleet.desk.run("server-delete", *names)
    assert whole_fleet.placement.used() == {}
    assert not any(host.json("fleet-publish", "--dry-run")["changed"] for host in whole_fleet.hosts)


def test_concurrent_creates_fill_both_hosts_and_claim_nothing_twice(fleet):
    names = [f"s{number}" for number in range(6)]
    commands = [fleet.desk.start("vnpu", *CREATE, "half", name) for name in names]
    errors = [command.communicate()[1] for command in commands]
    assert sorted(command.returncode for command in commands) == [0, 0, 0, 0, 4, 4], errors
    # Placement turned those two away: no host was asked, to add a refusal of its own.
    assert sorted(error.count("\n") for error in errors) == [0, 0, 0, 0, 1, 1], errors
    assert sorted(fleet.servers().values()) == [fleet.alpha.uri] * 2 + [fleet.beta.uri] * 2
    fleet.assert_agrees_with_ledgers()
    assert not any(host.json("fleet-publish")["changed"] for host in fleet.hosts)


def test_a_name_is_taken_once_in_the_whole_fleet(fleet):
    commands = [fleet.desk.start("vnpu", *CREATE, "whole", "twin") for _ in range(2)]
    errors = "".join(command.communicate()[1] for command in commands)
    assert sorted(command.returncode for command in commands) == [0, 2] and "exists already" in errors
    assert fleet.servers() == {"twin": fleet.alpha.uri}
    assert "Another host has a server 'twin'" in fleet.beta.run(*CREATE[:-1], *flavor_on(fleet.beta), "twin").stderr
    fleet.beta.run("server-delete", "twin", "--here")
    fleet.assert_agrees_with_ledgers()


def test_a_server_that_migrates_takes_its_claims_along(fleet):
    fleet.desk.run(*CREATE, "half", "mover")
    for host in fleet.hosts:  # It has no system that could let go of a vNPU, or shut down.
        host.run("destroy", "mover", status=None)
    for _ in range(2):
        (away,) = {host.uri for host in fleet.hosts} - {fleet.servers()["mover"]}
        fleet.desk.run("server-migrate", "mover", "--copy-storage")
        assert fleet.servers() == {"mover": away}
        fleet.assert_agrees_with_ledgers()


@pytest.mark.timeout(900)
def test_placement_agrees_wherever_a_migration_is_killed(fleet):
    fleet.desk.run(*CREATE, "half", "mover")
    for host in fleet.hosts:
        host.run("destroy", "mover", status=None)
    moves = []
    for point in itertools.count(step=2):
        source, there = sorted(fleet.hosts, key=lambda host: not host.vm_files())
        if source.crash(point, "migrate", "mover", there.uri, "--copy-storage") == 0:
            break
        source.settle()
        moves.append(fleet.servers() == {"mover": there.uri})
        fleet.assert_agrees_with_ledgers()
    assert moves == sorted(moves) and set(moves) == {False, True}


def flavor_on(host):
    host.run("flavor-create", "own", "--ram", 64, "--property", "vnpu:share=30", status=None)
    return "--flavor", "own", "--here"


def test_a_count_spans_hosts_and_is_all_or_none(fleet):
    assert (
        "No host has room for the server 'n-5'" in fleet.desk.run(*CREATE, "half", "n", "--count", 5, status=4).stderr
    )
    planned = fleet.desk.run(*CREATE, "half", "n", "--count", 3, "--dry-run").stdout
    assert f"Would create VM 'n-3' on {fleet.beta.uri}" in planned
    assert fleet.placement.used() == {}
    fleet.alpha.sh("ip link add only-alpha up type bridge")
    failed = fleet.desk.run(*CREATE, "half", "n", "--count", 3, "--bridge", "only-alpha", status=1)
    assert "error: beta: " in failed.stderr and "only-alpha" in failed.stderr
    assert fleet.servers() == {}
    fleet.assert_agrees_with_ledgers()


def test_a_host_gives_orders_to_itself_and_others(fleet):
    fleet.alpha.run("flavor-create", "most", "--ram", 64, "--property", "vnpu:share=60")
    done = fleet.alpha.run("-v", *CREATE, "most", "m", "--count", 2)
    assert "beta: VM 'm-2': starting" in done.stderr and "\nVM 'm-1': starting" in done.stderr
    fleet.beta.run("destroy", "m-2")
    fleet.desk.run("server-resize", "m-2", "--flavor", "tenth")
    shown = fleet.desk.json("server-show", "m-2")
    assert (shown["host"], shown["flavor"], shown["status"]) == (fleet.beta.uri, "tenth", "SHUTOFF")
    fleet.assert_agrees_with_ledgers()


def test_a_host_with_less_room_than_it_published_is_passed_over(fleet):
    fleet.alpha.run("slice-create", "behind-its-back", "--share", 60)
    fleet.desk.run(*CREATE, "half", "moved")
    assert fleet.servers() == {"moved": fleet.beta.uri}
    assert fleet.placement.providers()[f"{fleet.alpha.uri} npu0"]["inventories"]["CUSTOM_VNPU_SHARE"]["reserved"] == 600
    fleet.assert_agrees_with_ledgers()
    fleet.alpha.run("slice-delete", "behind-its-back")
    assert fleet.alpha.json("fleet-publish", "--dry-run")["changed"] and fleet.alpha.json("fleet-publish")["changed"]


def test_a_class_that_only_one_host_defines_leads_there(fleet):
    fleet.configure(fleet.beta, resources={"CUSTOM_NPU": {"share": 40}})
    fleet.desk.run("flavor-create", "counted", "--ram", 64, "--property", "resources:CUSTOM_NPU=2")
    fleet.desk.run(*CREATE, "counted", "c", status=4)
    fleet.beta.run("fleet-publish")
    fleet.desk.run(*CREATE, "counted", "c")
    used = fleet.placement.used()[f"{fleet.beta.uri} npu0"]
    assert (used["CUSTOM_NPU"], used["CUSTOM_VNPU_SHARE"]) == (2, 800)
    fleet.desk.run(*CREATE, "counted", "d", status=4)
    assert (
        "No host of the fleet has an image"
        in fleet.desk.run("server-create", "e", "--image", "no", "--flavor", "half", status=3).stderr
    )
    fleet.desk.run("server-delete", "c")
    fleet.configure(fleet.beta)
    fleet.beta.run("fleet-publish")


def start_held_up(fleet):
    """Two servers, one for each host. Alpha's is finished, and beta's is half made."""
    (fleet.beta.home / "hold").touch()
    command = fleet.desk.start("sh", "-c", 'echo $$; exec vnpu "$@"', "sh", *CREATE, "whole", "w", "--count", 2)
    pid = command.stdout.readline().strip()
    eventually((fleet.beta.home / "held").exists, 120)
    (fleet.beta.home / "held").unlink()
    eventually(lambda: [row["status"] for row in fleet.alpha.json("server-list", "--here")] == ["ACTIVE"], 120)
    assert fleet.placement.used()[f"{fleet.beta.uri} npu0"] == {"CUSTOM_VNPU_SHARE": 1000}
    return command, pid


def test_ctrl_c_takes_back_every_hosts_part(fleet):
    command, pid = start_held_up(fleet)
    fleet.desk.sh(f"kill -INT {pid}")
    assert "Interrupted" in command.communicate()[1]
    (fleet.beta.home / "hold").unlink()
    assert fleet.servers() == {}
    fleet.assert_agrees_with_ledgers()


def test_a_host_that_drops_out_mid_create_has_its_claim_given_back(fleet):
    command, _ = start_held_up(fleet)
    fleet.beta.power_off()
    (fleet.beta.home / "hold").unlink()
    assert "beta dropped out" in command.communicate()[1] and command.returncode == 5
    assert fleet.placement.used() == {}

    fleet.desk.run(*CREATE, "whole", "first")
    assert "Cannot reach beta" in fleet.desk.run(*CREATE, "whole", "second", status=5).stderr
    listed = fleet.desk.run("server-list")
    assert "first" in listed.stdout and f"The servers of {fleet.beta.uri} are left out" in listed.stderr

    fleet.beta.power_on()
    fleet.boot(fleet.beta)
    assert fleet.servers() == {"first": fleet.alpha.uri}
    fleet.assert_agrees_with_ledgers()


def test_what_happens_behind_placements_back_is_mended_by_watch(fleet):
    fleet.desk.run(*CREATE, "half", "lost")
    fleet.placement.stop()
    try:
        assert "Cannot reach Placement" in fleet.desk.run(*CREATE, "half", "x", status=5).stderr
        assert "Placement does not know" in fleet.alpha.run(*CREATE[:-1], *flavor_on(fleet.alpha), "unseen").stderr
        fleet.alpha.sh("virsh destroy lost && virsh undefine lost")
    finally:
        fleet.placement.start()
    watch = fleet.alpha.start("sh", "-c", "echo $$; exec vnpu watch")
    pid = watch.stdout.readline().strip()
    # The lost server's claim goes before the unseen one's comes, so for a moment nothing is used.
    eventually(lambda: fleet.placement.used().get(f"{fleet.alpha.uri} npu0", {}).get("CUSTOM_VNPU_SHARE") == 300, 60)
    fleet.alpha.sh(f"kill {pid}")
    watch.communicate()
    assert fleet.desk.json("server-show", "lost")["status"] == "ERROR"
    fleet.desk.run("server-delete", "lost")
    fleet.assert_agrees_with_ledgers()


def test_a_claim_whose_order_never_came_is_given_back_after_its_grace(fleet):
    program = f"""
from vnpu.fleet.placement import *
claim = Claim({{provider_id({fleet.alpha.uri!r}): {{"VCPU": 1}}}})
Placement(Fleet({fleet.placement.url!r})).write({{consumer_id("x"): claim}})
"""
    fleet.desk.call(sys.executable, "-c", program)
    fleet.alpha.run("fleet-publish")
    assert fleet.placement.used() == {fleet.alpha.uri: {"VCPU": 1}}
    fleet.alpha.run("fleet-publish", "--grace", 0)
    assert fleet.placement.used() == {}


def test_a_forgotten_host_comes_back_whole_when_it_publishes(fleet):
    fleet.desk.run(*CREATE, "half", "kept")
    fleet.desk.run("fleet-forget", fleet.alpha.uri)
    assert list(fleet.placement.providers()) == [fleet.beta.uri, f"{fleet.beta.uri} npu0"]
    fleet.alpha.run("fleet-publish")
    fleet.assert_agrees_with_ledgers()
    assert json.loads(fleet.desk.run("fleet-list", "--json").stdout)[0]["servers"] == 1
