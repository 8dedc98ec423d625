"""Ledgers as releases wrote them."""

import contextlib
import json
import re
import sqlite3
import subprocess
import sys

import pytest

from tests.support.machine import CHECKOUT
from tests.support.rig import CARD
from vnpu.ledger.store import FILE_NAME, Ledger
from vnpu.libvirt.domxml import edit, facts
from vnpu.libvirt.steps import DefineDomain
from vnpu.types.codec import to_plain

DATA = CHECKOUT / "tests/data"


def released(folder, version):
    """The dump is what a release wrote. It is never made again: a new format adds a new one."""
    with sqlite3.connect(folder / FILE_NAME) as db:
        db.executescript((DATA / f"ledger-format-{version}.sql").read_text())
    ledger = Ledger(folder)
    found = ledger.resources()
    assert all(len(ledger.started_steps(key)) == len(resource.steps) for key, resource in found.items())
    return ledger, found


def test_a_store_of_format_1_opens_whole(tmp_path):
    ledger, found = released(tmp_path, 1)
    assert list(found)[:5] == ["card/npu0", "slice/a", "vm/infer", "slice/batch", "container/batch"]
    assert (len(found), found["setup/host-mode"].record.value) == (13, "vm")
    assert (found["slice/half"].record.grant.template, found["slice/vf"].record.grant.instance) == (
        "vnpu-vir04",
        "0000:02:01.0",
    )
    assert ledger.started_steps("setup/vfio-0000:03:00.0")[0][1]["driver"] == "host"
    define = found["vm/infer"].steps[2]
    domain = facts.read(edit.apply(None, define.config, define.skeleton))
    assert (domain.cpuset, domain.marked_devices) == ((0, 1, 2), ("vnpu-a",))
    assert (found["card/npu0"].record.cpus, found["card/npu0"].record.policy) == ((3,), "fixed")
    assert (found["slice/a"].record.grant.share, found["slice/a"].record.owner) == (500, "vm/infer")
    assert found["vm/infer"].record.spec.containers[0].slice.share == 500
    assert found["container/batch"].record.spec.volumes[0].read_only


def test_a_store_of_format_2_opens_whole(tmp_path):
    _, found = released(tmp_path, 2)
    flavor, image, keypair, vm = (
        found[key].record for key in ("flavor/npu.small", "image/debian", "keypair/mine", "vm/web")
    )
    assert (len(found), flavor.disk, flavor.properties["vnpu:share"]) == (6, 10 << 30, "25")
    assert (vm.spec.image, vm.spec.cloud_init.ssh_keys) == (image.path, (keypair.public_key,))
    assert (vm.spec.server.flavor, [network.name for network in vm.spec.networks]) == (flavor.name, ["default", "br0"])
    assert found["slice/web-vnpu-0"].record.attachment.kind == "vfio-user"
    define = found["vm/web"].step(DefineDomain)
    assert "vfio-user-pci" in edit.apply(None, define.config, define.skeleton)


def test_an_earlier_format_learns_which_domain_each_port_is_for(tmp_path):
    _, found = released(tmp_path, 1)
    uuid = found["vm/infer"].record.uuid
    assert (found["slice/a"].record.domain, found["slice/a"].steps[2].port.domain) == (uuid, uuid)
    assert found["slice/batch"].record.domain is None and found["slice/batch"].steps[2].port is None


def restored(rig, name):
    """c27b9e9 wrote these, over the same stand-ins."""
    text = (DATA / f"ledger-format-2-{name}.sql").read_text()
    rig.layout.state.mkdir(exist_ok=True)
    (rig.layout.state / FILE_NAME).unlink(missing_ok=True)
    with contextlib.closing(sqlite3.connect(rig.layout.state / FILE_NAME)) as db:
        db.executescript(text.replace("ROOT_FOLDER", str(rig.folder)).replace("LAYOUT_ID", rig.layout.id))


@pytest.mark.parametrize("name", ["ascend", "mig", "vgpu"])
def test_a_vendors_slice_comes_back_is_as_its_spec_says_and_goes(rig, name):
    {"ascend": rig.ascend, "mig": lambda: rig.nvidia(mig=True), "vgpu": rig.vgpu}[name]()
    restored(rig, name)
    assert rig.json("restore")["changed"] and rig.json("slice-info", "a")["state"] == "available"
    assert not rig.json("apply", rig.spec(slices=[{"name": "a", "card": CARD, "share": 25}]))["changed"]
    rig.run("slice-delete", "a")
    assert rig.json("card-info", CARD)["free_share"] == 100


def test_a_plan_that_was_cut_short_before_the_upgrade_rolls_back(rig):
    rig.kernel.add(CARD, "host", vfs=4)
    rig.cut("a", "--via", "sriov")
    restored(rig, "mid-plan")
    (found,) = rig.json("slice-list")
    assert (found["owner"], found["state"], found["specification"]["instance"]) == (None, "available", "0000:01:01.0")
    rig.run("slice-delete", "a")
    assert not list(rig.kernel.folder(CARD).glob("virtfn*"))


def test_a_dry_run_reads_an_earlier_format_and_leaves_it_alone(rig):
    rig.ascend()
    restored(rig, "ascend")
    before = (rig.layout.state / FILE_NAME).read_bytes()
    assert rig.json("slice-delete", "a", "--dry-run")["changes"][0]["before"]["template"] == "vir02"
    assert (rig.layout.state / FILE_NAME).read_bytes() == before


@pytest.mark.parametrize("version", [1, 2])
def test_a_migration_drops_nothing_that_was_stored(tmp_path, version):
    def leaves(plain):
        parts = plain.values() if isinstance(plain, dict) else plain if isinstance(plain, list) else None
        return {plain} if parts is None else set().union(*map(leaves, parts))

    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.executescript((DATA / f"ledger-format-{version}.sql").read_text())
        stored = {key: json.loads(body) for key, body in db.execute("SELECT key, body FROM resources")}
    for key, resource in released(tmp_path, version)[1].items():
        kept = leaves(json.loads(json.dumps(to_plain([resource.record, *resource.steps]))))
        was = leaves([stored[key]["record"], *(step["args"] for step in stored[key]["steps"])])
        assert was - kept <= {"vfio-user"}  # Of a payload, which now says so with a flag.


def test_a_container_of_an_earlier_release_is_not_replaced(tmp_path):
    """Its label is a digest of what it was made from."""
    _, found = released(tmp_path, 1)
    stored = re.search(r'"container.run", "args": (.*?)\}\], "needs"', (DATA / "ledger-format-1.sql").read_text())[1]
    step = found["container/batch"].steps[0]
    made_from = {"name": step.name, "spec": to_plain(step.spec), "attachment": to_plain(step.attachment)}
    assert json.dumps(made_from, sort_keys=True) == json.dumps(json.loads(stored), sort_keys=True)


def test_the_manager_knows_every_step_that_a_ledger_can_hold():
    program = "import vnpu.manager; from vnpu.types.plan import STEP_TYPES; print(*STEP_TYPES)"
    known = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    sources = "".join(path.read_text() for path in (CHECKOUT / "vnpu").rglob("*.py"))
    assert set(known.split()) == set(re.findall(r'action="([a-z]+\.[a-z]+)"', sources))
