"""The commands that need neither root, libvirt nor podman."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.support import crash_matrix
from tests.support.machine import CARD_CPU, card_spec, traces_of
from tests.support.models import NEGATE, assert_works
from vnpu.runtime import BadInput


def cut(name, share, **more):
    return {"name": name, "card": "npu0", "share": share, "memory": "64MiB", **more}


@pytest.fixture(scope="module")
def card(shared_host):
    shared_host.card("1GiB", a=(25, "256MiB"), b=(12.5, "128MiB"))
    return shared_host


def test_cards_and_slices_are_reported(card):
    (npu,) = card.json("card-list")
    assert npu.items() >= {"name": "npu0", "address": None, "iommu_group": None, "free_share": 62.5}.items()
    assert npu["free_memory"] == 640 << 20
    rows = [(row["name"], row["card"], row["share"], row["state"]) for row in card.json("slice-list")]
    assert rows == [("a", "npu0", 25, "available"), ("b", "npu0", 12.5, "available")]
    assert re.search(r"b +npu0 +- +12.5% +128MiB +normal +available", card.run("slice-list").stdout)
    assert "├── slice a  (25%, 256MiB, available)" in card.run("tree").stdout
    session = card.session("a", NEGATE)
    info = card.json("slice-info", "a")
    assert (info["state"], info["topology"]["cpus"], info["specification"]["share_of_card"]) == (
        "in-use",
        [CARD_CPU],
        25,
    )
    assert info["cdi_name"] in card.run("slice-info", "a").stdout
    session.close()


@pytest.mark.parametrize(
    ("command", "status", "said"),
    [
        ("slice-create c --card npu0 --share 70 --memory 1M", 4, "has 62.5% and 640MiB free"),
        ("slice-create c --card npu0 --share 10 --memory 641M", 4, "has 62.5% and 640MiB free"),
        ("slice-create c --card npu9 --share 10", 3, "The cards are: npu0"),
        ("slice-create a --card npu0 --share 10", 2, "exists already"),
        ("slice-create ../c --share 10", 2, "not a valid name"),
        ("slice-create c --share 0.05", 2, "steps of 0.1"),
        ("slice-create c --share 10 --memory 512", 2, "Add a unit"),
        ("slice-delete a nope", 3, "no slice 'nope'"),
        ("exec nope -- true", 3, "no slice 'nope'"),
        ("exec a -- /no/such/program", 127, "No such file"),
        ("card-delete npu0", 1, "in use by slice 'a', slice 'b'"),
        (f"card-create npu1 --cpus {CARD_CPU} --memory 1G", 4, "belongs to the card 'npu0'"),
        ("card-create npu1 --cpus 8000 --memory 1G", 4, "not online"),
        ("card-set npu0 --memory 300M", 4, "hold 384MiB"),
        ("card-set npu0 --max-instances 1", 4, "allows 1"),
        ("card-set npu0 --policy fair", 2, "Choose native (0), fixed (1)"),
        ("card-set npu0 --policy /no/such.py:rule", 2, "Cannot load"),
        ("card-set npu0 --engine cuda", 2, "needs a `device`"),
        ("card-set npu0 --engine cuda --device 7fff:01:00.0", 3, "no card at 7fff:01:00.0"),
        ("card-set npu0 --engine openvino --preemption-level 2", 2, "Choose 1 or 3"),
        ("card-set npu0 --device 01:00.0", 2, "no use for a device"),
        ("card-set npu0 --engine-option fast", 2, "NAME=VALUE"),
        ("slice-create c --card npu0 --share 0", 2, "needs a memory size"),
        ("slice-create c --share 0 --memory 1M", 2, "would never run"),
        ("slice-resize a", 2, "nothing to change"),
        ("slice-resize nope --share 5", 3, "no slice 'nope'"),
        ("slice-resize a --share 90", 4, "has 87.5%"),
        ("slice-resize a --memory 2G", 4, "needs 25% and 2GiB"),
        ("slice-resize a --ceiling 10", 2, "below the slice's share"),
        ("slice-resize a --policy fair", 2, "no policy 'fair'"),
        ("bench sped", 2, "no measure 'sped'"),
        ("exec a,nope -- true", 3, "no slice 'nope'"),
        ("-c qemu+tls://elsewhere.invalid/system slice-delete a", 2, "another host"),
        ("-c qemu+unix:///system?socket=/no/such/socket list", 5, "Cannot reach libvirt"),
        ("container-logs nope", 3, "no container 'nope'"),
        ("apply /no/such.yaml", 2, "No such file"),
    ],
)
def test_a_refusal_gives_its_cause_and_changes_nothing(card, command, status, said):
    before = (card.layout.state / "ledger.sqlite").read_bytes()
    assert said in card.run(*command.split(), status=status).stderr
    assert (card.layout.state / "ledger.sqlite").read_bytes() == before


def test_exec_passes_on_streams_and_status(card, tmp_path):
    (tmp_path / "negate.onnx").write_bytes(NEGATE)
    program = (
        "import sys; from vnpu.runtime import InferenceSession as S;"
        "print(S('negate.onnx').run(None, {'x': [float(input())]})[0][0]); print('aside', file=sys.stderr); exit(7)"
    )
    before = card.usage("b")["busy_seconds"]
    done = card.run("exec", "b", "--", sys.executable, "-c", program, status=7, input="4\n", cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("-4.0\n", "aside\n")
    assert card.usage("b")["busy_seconds"] > before


def test_every_command_has_help():
    from vnpu.cli.main import cli

    helps = [cli.get_command(None, name).help for name in cli.list_commands(None)]
    assert all(text and not text.startswith("Not here") for text in helps)


def test_dry_run_touches_nothing(host):
    spec = host.spec({"cards": [card_spec()], "slices": [cut("a", 10)]})
    assert host.run("apply", spec, "--dry-run").stdout == "Would create card 'npu0'\nWould create slice 'a'\n"
    assert not host.layout.state.exists()
    assert traces_of(host.layout) == []


def test_apply_converges_and_prunes_only_when_asked(host):
    spec = host.spec({"cards": [card_spec()], "slices": [cut("a", 70), cut("b", 20)]})
    assert [host.json("apply", spec)["changed"] for _ in range(2)] == [True, False]
    host.run("slice-create", "by-hand", "--share", "10")
    session = host.session("a", NEGATE)

    host.run("apply", host.spec({"cards": [card_spec()], "slices": [cut("b", 70), cut("a", 20)]}))
    assert [row["share"] for row in host.json("slice-list")] == [20, 70, 10]
    assert session._replicas[0].connection.alive()

    assert not host.json("apply", host.spec({"cards": [card_spec()], "slices": [cut("a", 20)]}))["changed"]
    host.run("apply", "--prune", host.spec({"cards": [card_spec()], "slices": [cut("a", 90)]}))
    assert host.names("slice-list") == ["a", "by-hand"]

    assert "in use by slice 'by-hand'" in host.run("delete", spec, status=1).stderr
    assert_works(session)
    host.run("slice-delete", "by-hand")
    assert [host.json("delete", spec)["changed"] for _ in range(2)] == [True, False]
    assert traces_of(host.layout) == []


def test_several_slices_are_granted_all_or_none(host):
    host.card()
    host.run("apply", host.spec({"slices": [cut("a", 60), cut("b", 50)]}), status=4)
    assert host.names("slice-list") == []


def test_a_divided_slice_runs_no_work_and_is_not_divided_under_its_user(host):
    host.card(a=(50, "256MiB"))
    session = host.session("a", NEGATE)
    divide = ("slice-create", "inner", "--from", "a", "--share", "50")
    assert "running models" in host.run(*divide, status=1).stderr
    session.close()
    host.run(*divide)
    assert (
        host.json("slice-info", "inner")["specification"].items() >= {"share_of_card": 25, "memory": 128 << 20}.items()
    )
    assert_works(host.session("inner", NEGATE))
    with pytest.raises(BadInput, match="divided"):
        assert_works(session)
    host.run("slice-delete", "inner")
    assert_works(session)


def test_sixteen_commands_race_for_ten_slices(host):
    host.card()
    racers = [
        subprocess.Popen(
            [*host.command, "slice-create", f"s{n}", "--card", "npu0", "--share", "10", "--memory", "64M"],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        for n in range(16)
    ]
    said = [racer.communicate()[1] for racer in racers]
    assert sorted(racer.returncode for racer in racers) == [0] * 10 + [4] * 6, said
    assert sum("has 0% and 1.37GiB free" in words for words in said) == 6
    winners = {f"s{n}" for n, racer in enumerate(racers) if racer.returncode == 0}
    assert {row["name"] for row in host.json("slice-list") if row["state"] == "available"} == winners
    assert {folder.name for folder in host.layout.slices.iterdir()} == winners


def test_racing_applies_of_one_spec_make_it_once(host):
    spec = host.spec({"cards": [card_spec()], "slices": [cut("a", 10)]})
    racers = [subprocess.Popen([*host.command, "apply", spec, "--json"], stdout=subprocess.PIPE) for _ in range(4)]
    assert sorted(json.loads(racer.communicate()[0])["changed"] for racer in racers) == [False] * 3 + [True]


def test_kill_9_around_every_step_of_apply(host):
    spec = host.spec({"cards": [card_spec()], "slices": [cut("a", 10), cut("b", 20)]})
    found = crash_matrix.outcomes(host, "apply", spec, ["a", "b"], lambda: assert_works(host.session("b", NEGATE)))
    assert found == [False] * 15 + [True]  # Seven steps, then the commit.


def test_two_state_folders_share_nothing(host, card):
    host.card(a=(100, "64MiB"))
    assert host.json("slice-info", "a")["cdi_name"] != card.json("slice-info", "a")["cdi_name"]
    host.delete_everything()
    assert_works(card.session("a", NEGATE))


def test_only_its_owner_can_reach_a_card(card):
    for folder in (card.layout.slices, card.layout.card_folder("npu0"), card.layout.state):
        assert (folder.stat().st_mode & 0o077, folder.stat().st_uid) == (0, os.geteuid())
