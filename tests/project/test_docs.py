"""The manual points only at what exists."""

import re

import pytest

from tests.support.machine import CHECKOUT

PAGES = [
    *sorted(CHECKOUT.glob("*.md")),
    *sorted((CHECKOUT / "docs").glob("*.md")),
    *sorted(CHECKOUT.glob("qemu-devices/*.md")),
]


def anchors(page):
    return {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
        for title in re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_each_requirement_that_is_met_names_a_test_that_exists():
    tests = {
        name
        for file in CHECKOUT.glob("tests/**/test_*.py")
        for name in re.findall(r"^def (test_\w+)", file.read_text(), re.MULTILINE)
    }
    text = (CHECKOUT / "docs/conformance.md").read_text()
    assert set(re.findall(r"`(test_\w+)`", text)) <= tests
    met = [line for line in text.splitlines() if "| met |" in line]
    assert met and [line for line in met if "`test_" not in line and "| the same |" not in line] == []


def test_the_architecture_introduces_each_package_once():
    packages = [file.parent.name for file in CHECKOUT.glob("vnpu/*/__init__.py")]
    introduced = re.findall(r"\*\*`(\w+)`\*\*", (CHECKOUT / "docs/architecture.md").read_text())
    assert sorted(introduced) == sorted(packages)
