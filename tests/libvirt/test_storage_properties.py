"""Whatever vnpu and virsh do in turn, what was written to a disk can be read until its removal is asked for."""

import contextlib

import pytest
from click.testing import CliRunner
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.support import disks
from tests.support.disks import disk_of, exists, has_mark, mark, new_image, spec_of, virsh
from vnpu.cli.main import cli
from vnpu.types.errors import VnpuError

pytestmark = pytest.mark.vm
FORGETTING = st.sampled_from([(), ("--snapshots-metadata",)])
CHANGES = st.sampled_from(
    [{}, {"memory": "192MiB"}, {"networks": [{"bridge": "vnpu-none"}]}, {"disk": "32MiB"}, {"firmware": "efi"}]
)


class OneDisk(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.cleanup = contextlib.ExitStack()
        self.host = self.cleanup.enter_context(disks.host_with_image())
        self.name, self.count = self.host.vm, 0
        self.disk, self.marks = None, 0  # The file that the VM last had, and how many blocks were written.
        self.clones = {}  # The same, for copies that rest on it.

    def teardown(self):
        self.cleanup.close()

    def vnpu(self, *arguments):
        """Whether it succeeded. It may refuse anything, and must lose nothing either way."""
        words = ["--state-dir", self.host.layout.state, *arguments]
        with contextlib.suppress(VnpuError):
            CliRunner().invoke(cli, list(map(str, words)), standalone_mode=False, catch_exceptions=False)
            return True
        return False

    def spec(self, **vm):
        return spec_of(self.host, **{"name": self.name} | vm)

    def new_name(self):
        self.count += 1
        return f"{self.host.vm}{self.count}"

    @initialize()
    def create(self):
        assert self.vnpu("apply", self.spec())
        self.write()

    @rule(change=CHANGES, fails=st.booleans())
    def apply(self, change, fails):
        doomed = {"start": True, "networks": [{"bridge": "vnpu-none"}] * 2} if fails else {}
        assert not (self.vnpu("apply", "--prune", self.spec(**change | doomed)) and fails)

    @rule(how=st.sampled_from(["delete", "undefine", "prune", "virsh"]), flags=FORGETTING)
    def remove_the_vm(self, how, flags):
        if how == "virsh":
            virsh("undefine", self.name, "--keep-nvram", *flags, check=False)
        elif how == "prune":
            self.vnpu("apply", "--prune", *flags, self.host.spec({"vms": []}))
        else:
            self.vnpu(how, *flags, self.spec() if how == "delete" else self.name)

    @rule(verb=st.sampled_from([("delete", "--remove-all-storage"), ("apply", "--prune")]), existing=st.booleans())
    def another_spec_of_the_same_name(self, verb, existing):
        vm = {"name": self.name} | ({"existing": True} if existing else {"memory": "64MiB", "start": False})
        if self.marks:
            self.vnpu(*verb, self.host.spec({"name": "other", "vms": [vm]}, "other.yaml"))

    @rule()
    def remove_its_storage(self):
        if self.vnpu("delete", "--remove-all-storage", "--snapshots-metadata", self.spec()):
            self.disk, self.marks = None, 0

    @rule()
    def replace_the_image(self):
        new_image(self.host.folder / "new.qcow2", 0x11).rename(self.host.folder / "base.qcow2")
        mark(self.host.folder / "base.qcow2", 0x77, 100)

    @precondition(lambda self: exists(self.name))
    @rule()
    def write(self):
        self.disk, self.marks = disk_of(self.name), self.marks + 1
        mark(self.disk, self.marks, self.marks)

    @precondition(lambda self: exists(self.name))
    @rule(with_clone=st.booleans())
    def snapshot(self, with_clone):
        frozen = disk_of(self.name)
        if virsh("snapshot-create-as", self.name, self.new_name(), "--disk-only", check=False).returncode == 0:
            self.write()
            if with_clone:
                clone = self.host.folder / f"{self.new_name()}.qcow2"
                disks.run("qemu-img", "create", "-f", "qcow2", "-F", "qcow2", "-b", frozen, clone)
                disks.define(clone.stem, clone)
                self.clones[clone] = self.marks - 1

    @precondition(lambda self: exists(self.name))
    @rule()
    def rename(self):
        if virsh("domrename", self.name, name := self.new_name(), check=False).returncode == 0:
            self.name = name
            assert self.vnpu("apply", self.spec(disk="32MiB"))

    @invariant()
    def all_that_was_written_can_be_read(self):
        own = {disk_of(self.name) if exists(self.name) else self.disk: self.marks} if self.marks else {}
        for disk, marks in (own | self.clones).items():
            assert has_mark(disk, 0x11) and all(has_mark(disk, n, n) for n in range(1, marks + 1)), disk


TestOneDisk = OneDisk.TestCase
TestOneDisk.settings = settings(max_examples=20, stateful_step_count=15)
