"""What the host, the guest and its containers are told of each other."""

import json

import pytest

from tests.support.machine import eventually
from tests.support.monitoring import parsed
from tests.support.workloads import TRANSPORT, classified

pytestmark = pytest.mark.guest


def test_the_host_sees_the_whole_tree(host, guest):
    rows = {row["name"]: (row["vm"], row["state"]) for row in host.json("container-list")}
    assert rows["steady"] == (guest.name, "running")
    (branch,) = (child for child in host.json("tree")[0]["children"] if child["name"] == "b")
    path = []
    while branch["children"]:
        (branch,) = branch["children"]
        path.append((branch["kind"], branch["name"]))
    assert path == [("vm", guest.name), ("slice", "steady"), ("container", "steady")]


def test_a_guest_and_its_container_learn_of_their_own_slices_and_of_no_other(guest):
    ask = "import json, sys, vnpu.runtime as r; print(json.dumps(r.slice_info(*sys.argv[1:])))"
    said = guest.sh('python3 -c "$0" a && podman exec vnpu-steady python3 -c "$0"', ask)
    whole, cut = map(json.loads, said.splitlines())
    assert (whole["name"], whole["state"], whole["specification"]["memory"] >> 20) == ("a", "available", 512)
    assert (cut["name"], cut["state"], cut["usage"]["sessions"]) == ("steady", "in-use", 1)
    assert [row["specification"]["share_of_card"] for row in (whole, cut)] == [40, 10]
    assert cut["topology"].items() >= {"card": "npu0", "vnpu": "b", "transport": TRANSPORT}.items()
    assert "neighbour" not in said and '"own"' not in said


@pytest.mark.any_transport
def test_promised_and_delivered_are_seen_from_the_host_and_inside_the_guest(host, guest):
    said = guest.run("vnpu", "metrics").stdout
    within, outside = parsed(said), parsed(host.run("metrics").stdout)
    assert (
        within["vnpu_slice_promised_share_ratio", "steady"],
        outside["vnpu_slice_promised_share_ratio", "b@steady"],
    ) == (0.5, 0.1)
    for name in ("vnpu_slice_calls_total", "vnpu_slice_busy_seconds_total"):
        assert 0 < within[name, "steady"] <= outside[name, "b@steady"] <= outside[name, "b"]
    assert outside["vnpu_slice_info", "npu0", f"vm/{guest.name}", "b", "b@steady"] == 1 and "neighbour" not in said


@pytest.mark.long
def test_a_guest_runs_a_task_and_measures_a_slice_which_the_host_profiles(host, guest):
    guest.sh("vnpu task-submit --name job --card a --share 50 -- python3 /job/classify.py && vnpu task-wait job")
    classified(guest.run("vnpu", "task-logs", "job").stdout)
    script = (
        "vnpu slice-create x --card a --share 50 >&2 && vnpu slice-info x --measure --json && vnpu slice-delete x >&2"
    )
    assert json.loads(guest.sh(script))["measured"]["flops"] > 0
    summary = host.json("profile", "b@steady", "--seconds", 10, "-o", host.folder / "trace.json")
    assert summary["calls"] > 0 and [operator["type"] for operator in summary["operators"]] == ["Neg"]


@pytest.mark.any_transport
def test_the_host_asks_about_the_vm_and_its_guest(host, guest):
    report = host.json("guest-info", guest.name)
    assert (report["health"], report["problems"]) == ("ok", [])
    assert [card["name"] for card in report["cards"]] == ["a", "b", "c"]
    assert {granted["name"]: (granted["card"], granted["share"]) for granted in report["slices"]}["steady"] == ("b", 50)
    assert {container["name"]: container["state"] for container in report["containers"]} == {
        "own": "exited",
        "steady": "running",
    }
    info = host.json("dominfo", guest.name)
    assert (info["state"], info["memory"] >> 20, info["slices"]) == ("running", 1536, ["a", "b", "c"])
    guest.sh(r"printf 'first\n\033[31mlast\n' > /dev/ttyS0")
    log = eventually(lambda: "last" in (text := host.run("console-log", guest.name).stdout) and text)
    assert "first\n" in log and "\x1b" not in log
    (line,) = host.run("console-log", guest.name, "--tail", 1).stdout.splitlines()
    assert line.endswith("last")
