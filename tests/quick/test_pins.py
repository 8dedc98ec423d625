"""A package that the tests install without a pin could fail them with its next release."""

import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.machine import CHECKOUT

PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]


def lines_of(name):
    return [line for line in (CHECKOUT / "tests/pins" / name).read_text().splitlines() if not line.startswith("#")]


@pytest.mark.parametrize(
    ("pins", "wanted", "left_free"),
    [
        ("dev.txt", PROJECT["dependencies"] + PROJECT["optional-dependencies"]["dev"], ["libvirt-python"]),
        ("fleet.txt", lines_of("fleet.in"), []),
    ],
    ids=["dev", "fleet"],
)
def test_each_requirement_is_pinned_to_a_version_that_it_allows(pins, wanted, left_free):
    versions = {canonicalize_name(name): version for name, version in (line.split("==") for line in lines_of(pins))}
    unpinned = [
        requirement.name
        for requirement in map(Requirement, wanted)
        if (version := versions.get(canonicalize_name(requirement.name))) is None
        or version not in requirement.specifier
    ]
    assert unpinned == left_free, "Run scripts/update-pins."
