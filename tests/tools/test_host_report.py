"""`vnpu report`, and planning from its file. tests/data/reports has one for each family."""

import json
import os

import pytest
from click.testing import CliRunner

from tests.support import fake_vendors
from tests.support.machine import CHECKOUT
from tests.support.rig import CARD, CASES, nvidia_mdev
from vnpu.cli.main import cli
from vnpu.types.errors import BadInput, DoesNotFit

REPORTS = CHECKOUT / "tests/data/reports"
HOSTS = {name: set_up for name, (set_up, *_) in CASES.items() if name != "emulated"}
HOSTS |= {f"ascend-{name.lower()}": lambda rig, name=name: rig.ascend(family=name, cards=3) for name in ("A3", "950")}


def run(report, *arguments):
    given = list(map(str, ("--report", report, *arguments)))
    return CliRunner().invoke(cli, given, standalone_mode=False, catch_exceptions=False).stdout


def seen(ask):
    return [json.loads(ask(*command, "--json")) for command in (["card-list"], ["template-list", CARD])]


@pytest.mark.parametrize("name", HOSTS)
def test_a_report_shows_what_its_host_does(rig, name):
    HOSTS[name](rig)
    file, before = rig.folder / "report.json", rig.changes()
    rig.run("report", file)
    live = seen(rig.run)
    assert rig.changes() == before
    rig.programs.clear()
    assert seen(lambda *command: run(file, *command)) == live
    assert json.loads(run(file, "nodeinfo", "--json"))["nodes"] == rig.json("nodeinfo")["nodes"]
    if os.environ.get("VNPU_TEST_WRITE_REPORTS") and (REPORTS / f"{name}.json").exists():
        (REPORTS / f"{name}.json").write_text(json.dumps(json.loads(file.read_text()), separators=(",", ":")) + "\n")


@pytest.mark.parametrize(("name", "fits"), json.loads((REPORTS / "expected.json").read_text()).items())
def test_each_stored_report_offers_what_its_card_can_give(name, fits):
    rows = json.loads(run(REPORTS / f"{name}.json", "template-list", CARD, "--json"))
    assert {row["name"]: row["fits"] for row in rows if row["name"]} == fits


def test_a_spec_is_planned_for_the_reported_host_and_nothing_is_done(rig):
    def apply(*shares):
        slices = [{"name": f"s{number}", "card": CARD, "share": share} for number, share in enumerate(shares)]
        return run(REPORTS / "ascend-container.json", "apply", rig.spec(slices=slices))

    assert "Would create slice 's1'" in apply(50, 50)
    with pytest.raises(DoesNotFit):
        apply(50, 50, 10)
    vm = {"name": "vm", "memory": "1GiB", "slices": [{"name": "a", "card": CARD, "share": 25}]}
    assert "type='mdev'" in run(REPORTS / "nvidia-mdev.json", "domxml", rig.spec(vms=[vm])).replace('"', "'")
    with pytest.raises(BadInput, match="A report answers only"):
        run(REPORTS / "amd.json", "card-enable", CARD)


@pytest.mark.parametrize("vendor", ["ascend", "amd", "mdev"])
def test_it_has_no_serial_and_nothing_of_tenants(rig, vendor):
    {"ascend": rig.ascend, "amd": rig.amd, "mdev": lambda: nvidia_mdev(rig)}[vendor]()
    instance = rig.cut("a", "--share", 25)["specification"]["instance"]
    if isinstance(tool := rig.programs.get("npu-smi"), fake_vendors.NpuSmi):
        tool.busy.add(int(instance))
    text = rig.run("report")
    secrets = [
        "secret-job",
        "c0ffee123456",
        "5e71a1",
        "6189473",
        "7777777777",
        str(rig.folder),
        *[instance] * (vendor == "mdev"),
    ]
    assert [secret for secret in secrets if secret in text] == []
    (rig.folder / "report.json").write_text(text)
    if vendor != "amd":  # What the card has made counts as taken.
        assert json.loads(run(rig.folder / "report.json", "card-list", "--json"))[0]["free_share"] == 75


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("[", "not a whole report"),
        ({"format": 2}, "Upgrade vnpu"),
        ({"format": 1, "files": ["x"]}, "not a whole report"),
        ({"format": 1, "files": {"../../out": "x"}}, "leads out"),
        ({"format": 1, "links": {"a": "/etc"}}, "leads out"),
        ({"format": 1, "links": {"a": "b", "a/c": "b"}}, "damaged"),
    ],
)
def test_a_damaged_report_is_refused(tmp_path, content, said):
    (tmp_path / "report.json").write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(BadInput, match=said):
        run(tmp_path / "report.json", "card-list")
