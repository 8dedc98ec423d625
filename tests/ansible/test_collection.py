"""The collection as a package: its lint, its build, and its manual."""

import json
import shutil

import pytest

from tests.support.ansible_runs import SOURCE, Ansible
from vnpu import __version__

pytestmark = pytest.mark.fleet
MODULES = [f"vnpu.vnpu.{name}" for name in ("card", "drain", "facts", "slice", "snapshot", "spec", "vfs", "vm")]


@pytest.fixture(scope="module")
def ansible(tmp_path_factory):
    return Ansible(tmp_path_factory.mktemp("ansible"))


@pytest.mark.timeout(300)
def test_lint_is_clean(ansible, tmp_path):
    copy = shutil.copytree(SOURCE, tmp_path / "collection")  # The linter writes a cache beside what it reads.
    done = ansible.run("ansible-lint", "--offline", "--profile=production", "--strict", "--nocolor", cwd=copy)
    assert "0 failure(s), 0 warning(s)" in done.stderr + done.stdout


def test_it_installs_alone_with_vnpus_version(ansible):
    listed = json.loads(ansible.run("ansible-galaxy", "collection", "list", "--format=json").stdout)
    assert listed[str(ansible.collections / "ansible_collections")] == {"vnpu.vnpu": {"version": __version__}}


def test_each_module_documents_the_options_that_it_takes(ansible):
    manuals = json.loads(ansible.run("ansible-doc", "--json", *MODULES).stdout)
    tasks = [{name: {"no_such_option": 1} | dict.fromkeys(required(manuals[name]), "x")} for name in MODULES]
    tasks[MODULES.index("vnpu.vnpu.spec")]["vnpu.vnpu.spec"]["path"] = "x"
    for name, outcome in zip(MODULES, ansible.tasks({}, *tasks), strict=True):
        taken = outcome["msg"].partition("Supported parameters include: ")[2].partition(" (")[0].rstrip(".")
        assert taken.split(", ") == sorted(manuals[name]["doc"]["options"])


def required(manual):
    return [name for name, option in manual["doc"]["options"].items() if option.get("required")]
