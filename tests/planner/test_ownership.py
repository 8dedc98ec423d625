"""A spec removes and changes only what it made, and a volume in a guest outlasts a move of the spec."""

import pytest

from tests.support.machine import card_spec
from vnpu.guest.copies import copy_in
from vnpu.types import vm_files
from vnpu.types.spec import ContainerSpec, Image, VmSpec, Volume


def slices(*names, **more):
    return {"slices": [{"name": name, "card": "npu0", "share": 10} for name in names]} | more


@pytest.fixture
def card(host):
    host.run("apply", host.spec({"cards": [card_spec()]}, "card.yaml"))
    return host


def test_delete_leaves_what_another_spec_or_a_command_made(card):
    card.run("slice-create", "by-hand", "--share", 10)
    card.run("apply", card.spec(slices("theirs", name="prod"), "prod.yaml"))
    mine = card.spec(slices("by-hand", "theirs", "mine") | {"cards": [card_spec()]})
    card.run("apply", mine)
    assert "'theirs' stays, since it was made by the spec 'prod'" in card.run("delete", mine).stderr
    assert card.names("slice-list") == ["by-hand", "theirs"]
    card.run("apply", "--adopt", mine)
    card.run("delete", mine)
    assert card.names("slice-list") == []


def test_a_spec_keeps_what_it_made_when_it_is_moved_or_given_a_name(card):
    (card.folder / "old").mkdir()
    card.run("apply", card.spec(slices("a", "b", "c"), "old/spec.yaml"))
    card.run("apply", "--prune", card.spec(slices("a")))  # A namesake, while the first is still there.
    assert card.names("slice-list") == ["a", "b", "c"]
    (card.folder / "old").rename(card.folder / "new")
    card.run("apply", "--prune", card.spec(slices("a", "b"), "new/spec.yaml"))
    card.run("apply", "--prune", card.spec(slices("a", name="named"), "new/spec.yaml"))
    assert card.names("slice-list") == ["a"]
    card.run("delete", card.spec(slices("a", name="named"), "other.yaml"))
    assert card.names("slice-list") == []


def places_in_guest(*history):
    """Of the volume of each container, after each of these specs in turn."""
    old, names = VmSpec("v"), {}
    for sources in history:
        containers = (
            ContainerSpec(name, Image("name", "i"), volumes=(Volume(source, "/data"),))
            for name, source in sources.items()
        )
        new = VmSpec("v", containers=tuple(containers))
        old, names = new, vm_files.inherited_volumes(new, old, names)
    return {
        container.name: container.volumes[0].source for container in vm_files.guest_order(old, names).spec.containers
    }


def test_a_volume_in_a_guest_follows_its_container_or_its_source():
    first = {"db": "/old/db", "web": "/old/web"}
    places = places_in_guest(first)
    assert places_in_guest(first, {"db": "/new/db", "web": "/new/web"}, {"db": "/db", "web": "/web"}) == places
    assert places_in_guest(first, {"db": "/new/db"}, {"renamed": "/new/db"}) == {"renamed": places["db"]}
    split = places_in_guest({"a": "/both", "b": "/both"}, {"a": "/new", "b": "/both"})
    reused = places_in_guest(first, {"db": "/new/db"}, {"db": "/new/db", "fresh": "/old/db"})
    assert split["a"] != split["b"] and reused["fresh"] != reused["db"]


def test_a_guest_gets_the_hosts_changes_apart_from_files_that_it_has_changed_itself(tmp_path):
    source, target, names = tmp_path / "host", tmp_path / "guest", ("untouched", "changed", "removed")
    source.mkdir()

    def carry(text, *more):
        for name in (*names, *more):
            (source / name).write_text(text)
        copy_in([Volume(str(source), str(target))], tmp_path / "record")

    carry("first")
    (target / "changed").write_text("the guest's")
    (target / "removed").unlink()
    carry("second", "new")
    found = {path.name: path.read_text() for path in target.iterdir()}
    assert found == {"untouched": "second", "changed": "the guest's", "new": "second"}
