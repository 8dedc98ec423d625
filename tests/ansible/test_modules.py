"""Each module, run by ansible-playbook against the real `vnpu` command."""

import itertools
import json
import os
import subprocess

import pytest
import yaml

from tests.support import ansible_fake_kernel
from tests.support.ansible_runs import CHECK, Ansible, actions, options_for, refusal, settled, task, thrice
from tests.support.machine import CARD_CPU
from tests.support.rig import CARD, URI
from vnpu import __version__

pytestmark = pytest.mark.fleet
MIB = 1 << 20
NPU = {"name": "npu0", "cpus": CARD_CPU, "memory": "1GiB"}
SECRET = "correct horse battery"


@pytest.fixture(scope="module")
def ansible(tmp_path_factory):
    return Ansible(tmp_path_factory.mktemp("ansible"))


def test_check_mode_leaves_a_new_host_untouched(ansible, host):
    made, removed = ansible.tasks(
        options_for(host), task("card", CHECK, **NPU, enabled=False), task("card", CHECK, name="npu0", state="absent")
    )
    assert (actions(made), removed["changed"], removed["failed"]) == ({"create card npu0"}, False, False)
    assert not host.layout.state.exists() and not host.layout.run.exists()


def test_a_card(ansible, host):
    outcomes = ansible.tasks(
        options_for(host),
        *thrice("card", **NPU),
        *thrice("card", **NPU | {"memory": "512MiB", "policy": "weighted"}),
        *thrice("card", name="npu0", enabled=False),
    )
    (made,), (changed,) = settled(*outcomes[:3])["diff"], settled(*outcomes[3:6])["diff"]
    assert (made["before"], made["after"]["cpus"], made["after"]["memory"]) == ("", [CARD_CPU], 1024 * MIB)
    assert changed["before"] == made["after"]
    assert changed["after"] == made["after"] | {"memory": 512 * MIB, "policy": "weighted"}
    assert '-    "policy": "fixed"\n+    "memory": 536870912,\n+    "policy": "weighted"' in outcomes[4]["shown"]
    card = settled(*outcomes[6:])["card"]
    assert (card["state"], card["policy"], card["memory"]) == ("disabled", "weighted", 512 * MIB)

    outcomes = ansible.tasks(
        options_for(host), *thrice("card", name="npu0", enabled=True), *thrice("card", name="npu0", state="absent")
    )
    settled(*outcomes[:3])
    assert [(row["before"], row["after"]) for row in settled(*outcomes[3:])["diff"]] == [(changed["after"], "")]
    assert host.names("card-list") == []


def test_a_slice(ansible, host):
    host.card(memory="1GiB")
    outcomes = ansible.tasks(
        options_for(host),
        *thrice("slice", name="a", card="npu0", share=25),
        *thrice("slice", name="a", share=12.5, memory="64MiB", priority="high"),
        task("slice", name="inner", share=50, **{"from": "a"}),
        *thrice("slice", name="inner", state="absent"),
    )
    assert actions(settled(*outcomes[:3])) == {"create slice a"}
    assert "slice" not in outcomes[0] and outcomes[2]["slice"]["cdi_name"] == host.json("slice-info", "a")["cdi_name"]
    (resized,) = settled(*outcomes[3:6])["diff"]
    sizes = [[resized[side][key] for key in ("share", "memory", "priority")] for side in ("before", "after")]
    assert sizes == [[25, 256 * MIB, "normal"], [12.5, 64 * MIB, "high"]]
    assert settled(*outcomes[7:])["diff"][0]["before"]["parent"] == "a"
    assert [(row["name"], row["share"]) for row in host.json("slice-list")] == [("a", 12.5)]


def test_a_slice_moves_to_the_card_that_is_named(ansible, host):
    host.card(a=(25, "128MiB"))
    host.run("card-create", "npu1", "--cpus", min(os.sched_getaffinity(0) - {CARD_CPU}), "--memory", "1GiB")
    settled(*ansible.tasks(options_for(host), *thrice("slice", name="a", card="npu1", share=25, memory="128MiB")))
    assert host.json("slice-info", "a")["card"] == "npu1"


def test_a_vm_and_its_snapshot(ansible, host):
    subprocess.run(["qemu-img", "create", "-q", "-f", "qcow2", "image.qcow2", "8M"], cwd=host.folder, check=True)
    first, copy, name = (f"vnpu-test-{role}-{os.getpid()}" for role in ("first", "copy", "renamed"))
    vm = {"name": first, "memory": "64MiB", "image": "image.qcow2", "agent": False, "start": False}
    host.run("apply", host.spec({"vms": [vm]}))
    steps = [thrice("vm", name=copy, clone_of=first), thrice("vm", name=name, renamed_from=copy)]
    steps += [thrice("vm", name=name, state=state) for state in ("paused", "saved", "running")]
    steps += [thrice("vm", name=name, state=state, file=f"{host.folder}/saved") for state in ("saved", "running")]
    steps += [thrice("snapshot", vm=name, name="then", state=state) for state in ("present", "absent")]
    outcomes = ansible.tasks(options_for(host), *itertools.chain(*steps))
    for start in range(0, len(outcomes), 3):
        settled(*outcomes[start : start + 3])
    assert ansible.tasks(options_for(host), task("vm", name=name, state="reset"))[0]["changed"]
    states = {row["name"]: row["state"] for row in host.json("list", "--all")}
    assert [states.get(own) for own in (first, copy, name)] == ["shut off", None, "running"]
    assert host.json("snapshot-list", name) == [] and (host.folder / "saved").exists()


def test_facts(ansible, host):
    host.card(a=(25, "128MiB"))
    usual, more = ansible.tasks(
        options_for(host), task("facts", CHECK), task("facts", gather=["doctor"], uri="qemu+unix:///system?socket=/no")
    )
    facts = usual["ansible_facts"]["vnpu"]
    assert (usual["changed"], facts["version"], facts["containers"]) == (False, __version__, [])
    assert (facts["cards"], facts["node"]["cpus"]) == (host.json("card-list"), host.json("nodeinfo")["cpus"])
    assert [(row["name"], row["share"]) for row in facts["slices"]] == [("a", 25)]
    assert {row["check"]: row["status"] for row in more["ansible_facts"]["vnpu"]["doctor"]}["libvirt"] == "fail"


def test_vfs_on_a_fake_kernel(ansible, rig):
    rig.kernel.add(CARD, vfs=8)
    options = {
        "executable": str(ansible_fake_kernel.write_command(rig.folder / "vnpu")),
        "state_dir": str(rig.layout.state),
        "sysfs_root": str(rig.kernel.root),
        "uri": URI,
    }
    count = {"command": f"cat {rig.kernel.folder(CARD)}/sriov_numvfs"}
    outcomes = ansible.tasks(
        options,
        *thrice("vfs", card=CARD, count=4),
        task("vfs", CHECK, card=CARD, count=2),
        count,
        task("vfs", card=CARD, count=2),
        count,
        task("vfs", card=CARD, count=9),
        task("card", name=CARD, state="absent"),
        *thrice("vfs", card=CARD, count="auto"),
        count,
    )
    assert settled(*outcomes[:3])["diff"][0]["after"]["value"] == "4"
    assert [outcomes[3]["diff"][0][side]["value"] for side in ("before", "after")] == ["4", "2"]
    assert "at most 8 VFs, not 9" in refusal(outcomes[7])
    assert "is not emulated" in refusal(outcomes[8])
    settled(*outcomes[9:12])
    assert [outcome["stdout"] for outcome in outcomes if "stdout" in outcome] == ["4", "2", "0"]


def test_prune_takes_only_what_the_same_spec_made(ansible, host):
    def spec(*names):
        return {"slices": [{"name": name, "share": 10} for name in names]}

    host.card()
    file = str(host.spec(spec("filed")))
    outcomes = ansible.tasks(
        options_for(host),
        task("slice", name="alone", share=10),
        task("spec", definition=spec("other") | {"name": "second"}, prune=True),
        task("spec", definition=spec("a", "b") | {"name": "first"}, prune=True),
        task("spec", definition=spec("a") | {"name": "first"}),
        *thrice("spec", path=file, prune=True),
        *thrice("spec", definition=spec("a") | {"name": "first"}, prune=True, chdir=str(host.folder)),
        *thrice("spec", path=file, state="absent"),
    )
    assert not outcomes[3]["changed"]
    assert actions(settled(*outcomes[4:7])) == {"create slice filed"}
    assert actions(settled(*outcomes[7:10])) == {"delete slice b"}
    assert actions(settled(*outcomes[10:])) == {"delete slice filed"}
    assert sorted(host.names("slice-list")) == ["a", "alone", "other"]


def test_an_inline_spec_finds_its_paths_and_keeps_its_secrets(ansible, host, images):
    def spec(secret):
        root = str(images.container_root)
        job = {"command": ["sh", "/job/run"], "volumes": ["./job:/job:ro"], "env": {"TOKEN": secret, "N": 1}}
        return {"name": "inline", "containers": [{"name": "c1", "image": root} | job]}

    folder = host.folder / "project"
    (folder / "job").mkdir(parents=True)
    (folder / "job/run").write_text('echo "$TOKEN"')
    before = folder.stat().st_mtime_ns
    outcomes = ansible.tasks(
        options_for(host),
        task("spec", definition=spec(SECRET)),
        task("spec", definition={"name": "bad", "containers": [{"name": "c", "image": "x", "env": [SECRET]}]}),
        task("spec", definition=spec("an earlier one"), chdir=str(folder)),
        *thrice("spec", definition=spec(SECRET), chdir=str(folder)),
    )
    assert "./job, which is missing" in refusal(outcomes[0]) and "`chdir`" in outcomes[0]["msg"]
    assert "does not set a variable" in refusal(outcomes[1])
    assert "container c1: update" in settled(*outcomes[3:])["shown"]
    host.run("container-wait", "c1")
    assert host.run("container-logs", "c1").stdout == f"{SECRET}\n"
    assert "invocation" in outcomes[4] and SECRET not in json.dumps(outcomes)
    assert folder.stat().st_mtime_ns == before  # No file has come or gone.


def test_bad_input_fails_with_the_reason(ansible, host):
    host.card(a=(75, "128MiB"))
    cases = [
        (task("slice", CHECK, name="b", card="npu0", share=50), 4, "25%"),
        (task("slice", name="b", card="nope", share=5), 3, "There is no card 'nope'"),
        (task("slice", name="b", card="npu0"), 2, "The slice has no size"),
        (task("vfs", card=yaml.safe_load("0000:03:00.0"), count=1), 3, "put it in quotes"),
        (task("card", name="--help"), 3, "There is no card '--help'"),
        (task("card", name="npu0", state="absent"), 1, "in use by slice 'a'"),
        (task("card", name="npu0", policy="native"), None, "required by 'policy'"),
        (task("spec", definition={"name": "x", "slcies": []}), 2, "Did you mean 'slices'?"),
        (task("spec", definition={"slices": []}), None, "has no `name`"),
        (task("spec", definition={"name": "x"}, chdir="/no/such"), None, "Cannot use /no/such"),
        (task("spec", path="/no/such.yaml"), 2, "Cannot read /no/such.yaml"),
        (task("facts", settings="/no/such.yaml"), 2, "Invalid value for '--settings'"),
        (task("facts", executable="no-such-vnpu"), None, "There is no 'no-such-vnpu'"),
        (task("facts", executable="/no/such"), None, "Cannot run /no/such"),
        (task("facts", executable="/bin/echo"), None, "printed no JSON"),
    ]
    outcomes = ansible.tasks(options_for(host), *(case[0] for case in cases))
    for (_, status, reason), outcome in zip(cases, outcomes, strict=True):
        assert reason in refusal(outcome) and outcome.get("rc") == status
        assert not outcome["msg"].startswith(("/dev", "error", "Usage"))
    assert host.names("slice-list") == ["a"]
