"""The Python API, and the tree of files."""

import concurrent.futures
import os
import re
import shutil

import pytest

from tests.support.machine import CARD_CPU, CHECKOUT
from tests.support.models import NEGATE, assert_works
from tests.support.rig import CARD, URI
from vnpu.api import BadInput, Change, DoesNotFit, Host, NotFound, NotReady

GENERAL, _, ASCEND = (CHECKOUT / "docs/api.md").read_text().partition("## Ascend cards")


def blocks(language, text):
    return "".join(re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL))


@pytest.fixture(scope="module")
def api(shared_host):
    made = Host(state_dir=shared_host.layout.state)
    made.create_card("npu0", cpus=[CARD_CPU], memory=1 << 30, max_instances=8)
    made.create_slice("a", template="half")
    made.create_slice("inner", parent="a", share=50)
    return made


def test_the_documented_examples_run(host, monkeypatch):
    (host.folder / "settings.yaml").write_text(blocks("yaml", GENERAL))
    monkeypatch.setenv("VNPU_STATE_DIR", str(host.layout.state))
    monkeypatch.setenv("VNPU_SETTINGS", str(host.folder / "settings.yaml"))
    names = {}
    exec(blocks("python", GENERAL).replace('cpus="1"', f'cpus="{CARD_CPU}"'), names)
    assert names["card"].slices == ("a", "b") and names["host"].slices() == []


def test_the_documented_ascend_example_runs(rig, monkeypatch):
    tool = rig.ascend()
    for name, value in {"VNPU_STATE_DIR": rig.layout.state, "VNPU_SYSFS_ROOT": rig.kernel.root}.items():
        monkeypatch.setenv(name, str(value))
    exec(blocks("python", ASCEND), {})
    api = Host()
    assert {template.name: template.fits for template in api.templates(CARD)}["vir04_3c_ndvpp"] == 1
    with pytest.raises(DoesNotFit, match="slice 'video'"):
        api.set_mode("vm")
    api.delete_slices("video")
    assert api.set_mode("vm").changed and (api.mode(), tool.mode) == ("vm", "VM")


def test_every_operation_is_documented():
    assert [name for name in vars(Host) if not name.startswith("_") and f"`{name}(" not in GENERAL] == []


def test_use_shows_in_the_slice_and_its_card(api, shared_host):
    session = shared_host.session("inner", NEGATE)
    assert_works(session)
    card, inner = api.card("npu0"), api.slice("inner")
    assert (card.slices_in_use, card.share_in_use, card.free_share, card.max_instances) == (1, 25, 50, 8)
    assert (inner.state, inner.usage.sessions, inner.topology.cpus) == ("in-use", 1, (CARD_CPU,))
    assert api.resize_slice("inner", share=12.5).changes == (Change("update", "slice", "inner"),)
    assert (api.slice("inner").share, api.slice("inner").memory) == (12.5, inner.memory)
    api.resize_slice("inner", share=50)
    session.close()


@pytest.mark.parametrize(
    ("call", "error", "said"),
    [
        (lambda api: api.create_slice("b", share=0.05), BadInput, "create_slice: .* steps of 0.1"),
        (lambda api: api.create_slice("b", share=10, memory=512), BadInput, "Add a unit"),
        (lambda api: api.create_slice("b", template="half", share=10), BadInput, "a size already"),
        (lambda api: api.create_slice("b", card="npu0", template="halve"), BadInput, "template-list npu0"),
        (lambda api: api.create_slice("a", share=10), BadInput, "exists already"),
        (lambda api: api.create_slice("b", card="npu0", template="whole"), DoesNotFit, "50%"),
        (lambda api: api.resize_slice("a"), BadInput, "nothing to change"),
        (lambda api: api.delete_slices("inner", "b"), NotFound, "no slice 'b'"),
        (lambda api: api.card("npu9"), NotFound, "no card 'npu9'"),
        (lambda api: api.apply({"slice": []}), BadInput, "Did you mean 'slices'"),
        (lambda api: api.apply({"slices": {1, 2}}), BadInput, "only dictionaries"),
        (lambda api: api.apply({}, prune=True), BadInput, "`name`"),
        (lambda api: api.set_mode("docker"), BadInput, "container, vm"),
        (lambda api: api.mode(), NotReady, "Only Ascend hosts"),
        (lambda _: Host("qemu+ssh://elsewhere.invalid/system"), BadInput, "another host"),
        (lambda _: Host(settings="/no/such.yaml"), BadInput, "does not exist"),
    ],
)
def test_a_refusal_gives_its_cause_and_changes_nothing(api, call, error, said):
    with pytest.raises(error, match=said):
        call(api)
    assert [granted.name for granted in api.slices()] == ["a", "inner"]


def test_threads_share_a_host_and_leave_nothing_open(api):
    files = len(os.listdir("/proc/self/fd"))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        tries = {f"t{n}": pool.submit(api.create_slice, f"t{n}", template="quarter") for n in range(4)}
    won = [name for name, item in tries.items() if not isinstance(item.exception(), DoesNotFit)]
    assert len(won) == 2 and api.delete_slices(*won).changed
    assert len(os.listdir("/proc/self/fd")) <= files


def test_a_slice_is_attached_and_detached(rig):
    rig.kernel.add(CARD)
    domain, api = rig.domain(), Host(URI, state_dir=rig.layout.state, sysfs_root=rig.kernel.root)
    api.create_slice("a", card=CARD, via="passthrough")
    assert "<hostdev" in api.attach_slice("vm", "a").diff and api.slice("a").owner == "vm/vm"
    assert "<hostdev" in domain.XMLDesc()
    api.detach_slice("vm", "a")
    assert "<hostdev" not in domain.XMLDesc() and api.slice("a").owner is None


def test_the_file_tree_links_slices_to_their_parents_and_follows_changes(api, shared_host):
    tree = shared_host.layout.state / "tree"
    assert (
        (tree / "slices/inner/parent/parent").resolve() == (tree / "slices/inner/card").resolve() == tree / "cards/npu0"
    )
    assert [(tree / "cards/npu0" / name).read_text() for name in ("cpus", "slices/a/share")] == [
        f"{CARD_CPU}\n",
        "50\n",
    ]
    before = sorted(tree.rglob("*"))
    assert not any(path.stat().st_mode & 0o222 for path in before if path.is_file())
    api.create_slice("b", share=10)
    api.resize_slice("b", share=12.5)
    assert (tree / "cards/npu0/slices/b/share").read_text() == "12.5\n"
    api.delete_slices("b")
    assert sorted(tree.rglob("*")) == before
    shutil.rmtree(tree)
    api.cards()
    assert sorted(tree.rglob("*")) == before


def test_the_file_tree_has_real_cards_as_they_appear(rig):
    rig.run("slice-list")
    rig.kernel.add(CARD)
    rig.run("slice-list")
    (card,) = (rig.layout.state / "tree/cards").iterdir()
    assert (card / "address").read_text() == f"{CARD}\n"
    domain = rig.give()
    held = {name: (card / "slices/a" / name).read_text().strip() for name in ("owner", "device_api", "path")}
    assert held == {"owner": f"vm/{domain.name()}", "device_api": "pci", "path": CARD}
