"""Spec files, and the values in them."""

import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.support.machine import CHECKOUT
from vnpu.config.spec_file import load_spec
from vnpu.types import units
from vnpu.types.codec import from_plain, to_plain
from vnpu.types.errors import BadInput
from vnpu.types.spec import Image, SliceSpec, Spec, Volume

EXAMPLE = "name: example\n" + (CHECKOUT / "domains/sliced.yaml").read_text()


@pytest.fixture
def load(tmp_path):
    def write_and_load(content):
        (tmp_path / "spec").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_spec(tmp_path / "spec")

    return write_and_load


def test_a_spec_reads_as_written(load):
    spec = load(EXAMPLE)
    assert (spec.cards[0].cpus, spec.vms[0].memory) == ((3,), 2 << 30)
    assert spec.vms[0].containers[0].slice == SliceSpec("web", parent="a", share=500, memory=512 << 20)
    assert (spec.containers[0].env, spec.containers[0].image) == ({"BATCH_SIZE": "8"}, Image("name", "app"))
    assert from_plain(Spec, json.loads(json.dumps(to_plain(spec)))) == spec


@pytest.mark.parametrize(
    "saved",
    [
        EXAMPLE.encode("utf-8-sig"),
        EXAMPLE.encode("utf-16"),
        EXAMPLE.replace("\n", "\r\n"),
        EXAMPLE.replace("card: npu0", "<<: {card: npu0, share: 1}"),
        EXAMPLE.replace("GiB", " gib").replace("share: 50", "share: 50.0%"),
        json.dumps(yaml.safe_load(EXAMPLE), indent="\t"),
        f"---\n{EXAMPLE}---\n# The end.\n",
        EXAMPLE.replace("name: example", "name: !!str example"),
    ],
    ids=["bom", "utf-16", "crlf", "merge", "spelling", "json", "markers", "standard-tag"],
)
def test_however_it_was_saved(load, saved):
    assert load(saved) == load(EXAMPLE)


@pytest.mark.parametrize("written", ["0000:1b:00.0", "1B:00.0", "0:1b:0.0", "'0000:1B:00.0'"])
def test_an_address_is_read_as_meant(load, written):
    assert load(f"slices: [{{name: a, card: {written}}}]").slices[0].card == "0000:1b:00.0"
    assert load("slices:\n- name: a\n  card: 0000:01:00.0").slices[0].card == "0000:01:00.0"  # A base-60 number.


def test_json_escapes_are_read_as_json_reads_them(load):
    text = "\U0001f600 \\ud83d\\ude00 /"
    assert load(json.dumps({"vms": [{"name": "a", "description": text}]})).vms[0].description == text


def test_paths_are_relative_to_the_spec_and_text_stays_text(load, tmp_path):
    (tmp_path / "root").mkdir()
    (container,) = load(
        "containers: [{name: c, image: root, command: echo 'a b' no, env: {A: no, B: 010}, ports: [22:22],"
        " volumes: ['./in:/in:ro', 'cache:/cache']}]"
    ).containers
    assert container.image == Image("folder", str(tmp_path / "root"))
    assert container.volumes == (Volume(str(tmp_path / "in"), "/in", True), Volume("cache", "/cache"))
    assert (container.command, container.env) == (("echo", "a b", "no"), {"A": "no", "B": "010"})
    assert container.ports == ("22:22",)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "is empty"),
        (b"\xff\x01\xfe", "not text"),
        ("vms: [", "not valid YAML"),
        ("vms:\n\t- name: a", "line 2.*Replace the tab"),
        ("vms:\n- name:\xa0a\n  vcpus: 1", "Replace the no-break space"),
        ("- a", "Expected a mapping"),
        ("vms: {name: a}", "Expected a list"),
        ("vms:\n- name: a\n  vcpu: 2", "line 3: The key 'vcpu' is unknown. Did you mean 'vcpus'"),
        ("vms:\n- name: a\n  name: b", "line 3: The key 'name' is repeated"),
        ("vms:\n- vcpus: 2", "'name' is missing"),
        ("vms:\n- {name: a, memory: lots}", "line 2: 'lots' is not a size"),
        ("vms:\n- {name: a, vcpus: 0}", "whole number"),
        ("vms:\n- {name: a, containers: [{name: c, image: app}]}", "need an `image`"),
        ("slices: [{name: a, card: x}]", "has no size"),
        ("slices: [{name: a, card: x, from: y, share: 1}]", "Keep one"),
        ("containers: [{name: c, image: app, volumes: [data]}]", "SOURCE:/TARGET"),
        ("containers: [{name: c, image: app, env: [SECRET]}]", "does not set a variable"),
        ("containers: [{name: c, image: .}]", "Add `command`"),
        ("vms: &a [*a]", "inside what it names"),
        ('vms: [{name: a, description: "\\a"}]', "control character"),
        ("vms: [{name: a, existing: true, image: disk}]", "Remove image"),
        ("vms:\n- name: !env NAME", "line 2: .* the tag !env"),
        ("vms: !include [vms.yaml]", "the tag !include"),
        ("name: !!binary YQ==", "the tag !!binary"),
        ("vms: []\n---\ncards: []", "line 3: A second YAML document"),
        ("name: &a x\nvms: &a []", "duplicate anchor.*on line 1, second occurrence"),
        ("name: *a", r"alias \*a names no anchor"),
        pytest.param(f"name: [&s {'x' * 400_000}, *s, *s]", "expands to over 1MiB", id="alias-bytes"),
        pytest.param(f"containers: [{{command: {'x' * 900_000}}}]", "as a list", id="long-command"),
        pytest.param(f"cards: [{{emulated: {{cpus: '1{' ' * 900_000}1'}}}}]", "^.{0,800}0-7", id="long-blank"),
        pytest.param(f"cards: [{{emulated: {{cpus: '{'0-8191,' * 140_000}x'}}}}]", "not a CPU list", id="many-ranges"),
        pytest.param(
            f"vms: [{{properties: {{'pci_passthrough:alias': 'a{' ' * 900_000}a'}}}}]", "NAME:COUNT", id="long-alias"
        ),
        pytest.param("[" * 33, "nested too deeply", id="deep"),
        pytest.param("[" * 500_000, "nest", id="very-deep"),
        pytest.param("#" * (2 << 20), "over 1MiB", id="large"),
        pytest.param(
            "containers: [&c {name: c, image: app, command: [" + "a," * 500 + "]}" + ",*c" * 500 + "]",
            "expands to over",
            id="aliases",
        ),
    ],
)
def test_a_bad_spec_is_explained(load, text, said):
    with pytest.raises(BadInput, match=said):
        load(text)


@pytest.mark.parametrize(
    ("text", "size"),
    [("512M", 512 << 20), ("4GiB", 4 << 30), ("2GB", 2 * 10**9), ("1.5g", 3 << 29), ("2048 KiB", 2 << 20)],
)
def test_sizes_are_as_in_libvirt(text, size):
    assert units.parse_size(text) == size


@given(st.sets(st.integers(0, 40), min_size=1), st.integers(1, 1000))
def test_what_is_printed_reads_back(cpus, share):
    assert set(units.parse_cpus(units.format_cpus(cpus))) == cpus
    assert units.parse_share(units.format_share(share)) == share


@pytest.mark.parametrize(
    ("parse", "texts"),
    [
        (units.parse_size, ["", "-1G", "1X", "1e9", "nan", "4"]),
        (units.parse_share, ["0", "100.1", "12.55", "-5", "half"]),
        (units.parse_cpus, ["", "3-1", "0-99999999", "1,^1", "a"]),
        (units.parse_name, ["", "-a", "a/b", "a@b", "a\n", "..", "a" * 49]),
    ],
)
def test_bad_values_are_refused(parse, texts):
    for text in texts:
        with pytest.raises(BadInput):
            parse(text)
