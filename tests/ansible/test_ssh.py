"""The manual's play, with Ansible's own defaults and output, on two hosts over SSH."""

import re

import pytest

from tests.support.ansible_runs import PROGRAMS, Ansible
from tests.support.hosts import private_lan
from tests.support.machine import CARD_CPU, CHECKOUT

pytestmark = pytest.mark.long


@pytest.mark.timeout(300)
def test_the_second_run_changes_nothing(tmp_path):
    examples = re.findall(r"```yaml\n(.*?)```", (CHECKOUT / "docs/ansible.md").read_text(), re.DOTALL)
    (play,) = [text for text in examples if "vnpu.vnpu.slice:" in text]
    (tmp_path / "play.yml").write_text(play.replace("cpus: 2-3", f"cpus: {CARD_CPU}"))
    (tmp_path / "inventory").write_text("[vnpu_hosts]\nalpha\nbeta\n")
    command = ["env", f"ANSIBLE_COLLECTIONS_PATH={Ansible(tmp_path).collections}", PROGRAMS / "ansible-playbook"]
    with private_lan() as lan:
        desk, *hosts = [lan.host(name) for name in ("desk", "alpha", "beta")]
        for host in hosts:
            host.start_sshd()
            desk.meet(host)

        def changes(*flags):
            printed = desk.call(*command, "--inventory", tmp_path / "inventory", *flags, tmp_path / "play.yml").stdout
            return re.findall(r"changed=(\d+)", printed)

        assert changes("--diff") == ["2", "2"]
        assert changes() == changes("--check") == ["0", "0"]
        assert [host.names("slice-list") for host in hosts] == [["a"], ["a"]]
