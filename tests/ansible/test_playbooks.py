"""The four playbooks. VMs are only defined here; test_modes.py boots them."""

import os

import pytest

from tests.support.ansible_runs import Ansible, actions, changed, mode_variables, options_for, settled, thrice
from tests.support.workloads import classified, container, output_of, vm, write_job

pytestmark = pytest.mark.fleet
NAME = f"vnpu-test-{os.getpid()}"
QUARTER = {"share": 25, "memory": "128MiB"}


@pytest.fixture(scope="module")
def ansible(tmp_path_factory):
    return Ansible(tmp_path_factory.mktemp("ansible"))


def converge(ansible, host, playbook, variables):
    """What the playbook did, once check mode is found to have foretold it, and a second run to do nothing."""
    write_job(host.folder / "job")
    predicted = ansible.playbook(f"vnpu.vnpu.{playbook}", variables, "--check")
    assert host.names("card-list") == []
    made = ansible.playbook(f"vnpu.vnpu.{playbook}", variables)
    assert actions(*predicted) == actions(*made)
    assert changed(ansible.playbook(f"vnpu.vnpu.{playbook}", variables)) == []
    return made


def test_container(ansible, host, images):
    containers = [container(images, name, "classify.py", QUARTER) for name in ("one", "two")]
    variables = mode_variables(host, vnpu_containers=containers)
    assert {"create card npu0", "create container one"} < actions(*converge(ansible, host, "container", variables))
    for name in ("one", "two"):
        assert classified(output_of(host, name))["sockets"] == [f"/run/vnpu/devices/{name}/slice.sock"]
    fewer = ansible.playbook("vnpu.vnpu.container", variables | {"vnpu_containers": containers[:1]})
    assert actions(*fewer) == {"delete container two", "delete slice two"}
    removals = [ansible.playbook("vnpu.vnpu.container", variables | {"vnpu_state": "absent"}) for _ in range(2)]
    assert [actions(*removal) for removal in removals] == [{"delete container one", "delete slice one"}, set()]
    assert (host.names("container-list"), host.names("slice-list"), host.names("card-list")) == ([], [], ["npu0"])


@pytest.mark.parametrize(
    ("playbook", "shares"),
    [
        ("vm", {NAME: 25}),
        ("vm_container", {f"{NAME}-one": 25, f"{NAME}-two": 25}),
        ("passthrough_container", {NAME: 100}),
    ],
)
def test_a_vm_mode(ansible, host, images, playbook, shares):
    containers = [container(images, name, "classify.py", QUARTER) for name in ("one", "two")]
    machine = vm(images, NAME, start=False)
    variables = mode_variables(host, vnpu_vm=machine, vnpu_slice=QUARTER, vnpu_containers=containers)
    changes = converge(ansible, host, playbook, variables)[-1]["changes"]
    (made,) = [change["after"] for change in changes if change["kind"] == "vm"]
    assert made["containers"] == ([] if playbook == "vm" else ["one", "two"])
    assert {row["name"]: row["share"] for row in host.json("slice-list")} == shares
    assert host.run("dumpxml", NAME).stdout.count("<shmem") == len(shares)


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"vnpu_vm": {"name": NAME}}, "This playbook needs vnpu_slice."),
        ({"vnpu_emulated": {"cpus": 1, "memory": "1GiB", "polcy": "weighted"}}, "vnpu_emulated.polcy"),
    ],
)
def test_bad_variables_change_nothing(ansible, host, variables, reason):
    outcomes = ansible.playbook("vnpu.vnpu.vm", mode_variables(host) | variables, status=2)
    assert reason in outcomes[-1]["msg"] and not host.layout.state.exists()


def test_the_diff_shows_an_edit_to_a_domain(ansible, host):
    def spec(vcpus):
        return {"name": "edited", "vms": [{"name": NAME, "vcpus": vcpus, "start": False}]}

    host.run("apply", host.spec(spec(1)))
    made = settled(*ansible.tasks(options_for(host), *thrice("spec", definition=spec(2))))
    assert [made["diff"][0][side]["vcpus"] for side in ("before", "after")] == [1, 2]
    assert [line[0] for line in made["shown"].splitlines() if "</vcpu>" in line] == ["-", "+"]
