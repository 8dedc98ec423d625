"""A package that the tests install without a pin could fail them with its next release."""

import importlib.metadata
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.machine import CHECKOUT

PYPROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
EXTRAS = PYPROJECT["project"]["optional-dependencies"]


def lines_of(name):
    return [line for line in (CHECKOUT / "tests/pins" / name).read_text().splitlines() if not line.startswith("#")]


def pinned(name):
    return {canonicalize_name(package): version for package, version in (line.split("==") for line in lines_of(name))}


DEFAULT = [
    *PYPROJECT["build-system"]["requires"],
    *PYPROJECT["project"]["dependencies"],
    *EXTRAS["dev"],
    *lines_of("build.in"),
]


@pytest.mark.parametrize(
    ("pins", "wanted"),
    [("dev.txt", DEFAULT + EXTRAS["fuzz"]), ("fleet.txt", lines_of("fleet.in"))],
    ids=["dev", "fleet"],
)
def test_each_requirement_is_pinned_to_a_version_that_it_allows(pins, wanted):
    versions = pinned(pins)
    unpinned = [
        requirement.name
        for requirement in map(Requirement, wanted)
        if (version := versions.get(canonicalize_name(requirement.name))) is None
        or version not in requirement.specifier
    ]
    assert unpinned == [], "Run scripts/update-pins."


def test_all_that_those_bring_along_is_installed_at_its_pin():
    installed, waiting = {}, list(map(Requirement, DEFAULT))
    while waiting:
        name = canonicalize_name(waiting.pop().name)
        if name not in installed:
            installed[name] = importlib.metadata.version(name)
            needs = map(Requirement, importlib.metadata.requires(name) or ())
            waiting += [need for need in needs if need.marker is None or need.marker.evaluate({"extra": ""})]
    assert installed == {name: pinned("dev.txt").get(name) for name in installed}
