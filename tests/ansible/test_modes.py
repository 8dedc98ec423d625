"""The three VM playbooks, with real guests that run a model."""

import os

import pytest

from tests.support.ansible_runs import Ansible, actions, changed, mode_variables
from tests.support.workloads import classified, container, output_of, vm, write_job

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]
NAME = f"vnpu-test-{os.getpid()}"
HALF = {"share": 50, "memory": "256MiB"}


@pytest.fixture(scope="module")
def ansible(tmp_path_factory):
    return Ansible(tmp_path_factory.mktemp("ansible"))


@pytest.mark.parametrize("mode", ["vm", "vm_container", "passthrough_container"])
def test_a_model_runs(ansible, host, images, mode):
    playbook = f"vnpu.vnpu.{mode}"
    write_job(host.folder / "job")
    variables = mode_variables(
        host,
        vnpu_vm=vm(images, NAME, files=["./job:/job"]),
        vnpu_slice=HALF,
        vnpu_containers=[container(images, "web", "classify.py", HALF)],
    )
    assert f"create vm {NAME}" in actions(*ansible.playbook(playbook, variables))
    if mode == "vm":
        classified(host.run("guest-exec", NAME, "--", "python3", "/job/classify.py").stdout)
    else:
        classified(output_of(host, "web"))
    assert changed(ansible.playbook(playbook, variables)) == []
    assert f"delete vm {NAME}" in actions(*ansible.playbook(playbook, variables | {"vnpu_state": "absent"}))
    assert host.names("slice-list") == []
