"""The command line, a spec and the API accept and refuse the same things."""

import re
from functools import partial

import pytest

from tests.support.machine import CARD_CPU
from tests.support.rig import CARD, URI
from vnpu.api import Host
from vnpu.libvirt import emulators
from vnpu.manager.core import Manager
from vnpu.types.codec import to_plain
from vnpu.types.errors import BadInput, NotReady
from vnpu.types.host import Emulator
from vnpu.types.spec import SliceSpec, Spec, VmSpec


@pytest.fixture
def api(rig):
    rig.kernel.add(CARD)
    rig.run("card-create", "npu0", "--cpus", CARD_CPU, "--memory", "1G")
    rig.cut("p", "--share", 50, card="npu0")
    yield Host(URI, state_dir=rig.layout.state, sysfs_root=rig.layout.sysfs, dry_run=True)
    rig.run("slice-delete", "p")
    rig.run("card-delete", "npu0")


def verdict(attempt):
    """What would be made, or the cause of a refusal without its place."""
    try:
        outcome = attempt()
    except BadInput as error:
        return re.sub(r"^(\S+, line \d+|[a-z_]+): ", "", str(error))
    return [(change["name"], change["after"]) for change in to_plain(outcome)["changes"]]


def options(keys):
    return [word for key, value in keys.items() for word in (f"--{key.replace('_', '-')}", value)]


def test_slices(rig, api):
    accepted = [
        {"from": "p"},
        {"card": CARD},
        {"share": 10, "policy": "weighted"},
        {"template": "eighth", "ceiling": 20},
    ]
    refused = [
        {"card": "npu0"},
        {"share": 0},
        {"share": 20, "ceiling": 10},
        {"card": "npu0", "from": "p"},
        {"share": 101},
    ]
    for keys in (*accepted, *refused):
        arguments = {key.replace("from", "parent"): value for key, value in keys.items()}
        found = verdict(partial(rig.json, "slice-create", "a", *options(keys), "--dry-run"))
        assert found == verdict(partial(rig.json, "apply", rig.spec(slices=[{"name": "a", **keys}]), "--dry-run"))
        assert found == verdict(partial(api.create_slice, "a", **arguments))
        assert isinstance(found, list) == (keys in accepted)


def test_resizes(rig, api):
    for keys, is_accepted in (({"ceiling": 60, "policy": "weighted"}, True), ({"ceiling": 10}, False), ({}, False)):
        found = verdict(partial(rig.json, "slice-resize", "p", *options(keys), "--dry-run"))
        assert found == verdict(partial(api.resize_slice, "p", **keys)) and isinstance(found, list) == is_accepted


@pytest.mark.parametrize(("most", "is_accepted"), [(9999, True), (10_000, False), (0, False)])
def test_cards(rig, most, is_accepted):
    api, size = (
        Host(URI, state_dir=rig.layout.state, sysfs_root=rig.layout.sysfs, dry_run=True),
        {"cpus": 0, "memory": "1G"},
    )
    found = verdict(partial(rig.json, "card-create", "c", *options(size), "--max-instances", most, "--dry-run"))
    spec = rig.spec(cards=[{"name": "c", "emulated": size, "max_instances": most}])
    assert found == verdict(partial(rig.json, "apply", spec, "--dry-run"))
    assert found == verdict(partial(api.create_card, "c", **size, max_instances=most))
    assert isinstance(found, list) == is_accepted


def test_qemu_is_asked_before_the_ledger_is_locked(rig, monkeypatch):
    manager, locked = Manager(rig.layout, URI), []

    def probe(path):
        locked.append(manager.ledger._db.in_transaction)
        return Emulator(path)

    monkeypatch.setattr(emulators, "probe", probe)
    with pytest.raises(NotReady, match="lacks vfio-user"):
        manager.apply(Spec(vms=(VmSpec("v", emulator="/bin/true", transport="vfio-user"),)))
    assert locked and not any(locked)


@pytest.mark.parametrize(
    ("keys", "is_asked"),
    [
        ({}, False),
        ({"slices": (SliceSpec("a", share=500),)}, True),
        ({"resources": {"VGPU": 1}}, True),
        ({"aliases": {"npu": 1}}, True),
        ({"arch": "aarch64"}, True),
    ],
)
def test_qemu_is_asked_only_where_its_answer_can_matter(rig, keys, is_asked):
    manager, vm = Manager(rig.layout, URI), VmSpec("v", **{"emulator": "/bin/true", "arch": "x86_64"} | keys)
    assert bool(manager.with_emulators(manager.observe(False), [vm]).hypervisor.emulators) == is_asked


def test_qemu_is_asked_for_a_vm_that_exists_since_it_may_hold_slices_already(rig):
    manager, vm = Manager(rig.layout, URI), VmSpec("test", emulator="/bin/true", arch="x86_64")
    assert "/bin/true" in manager.with_emulators(manager.observe(True), [vm]).hypervisor.emulators
