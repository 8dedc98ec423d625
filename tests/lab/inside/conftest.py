"""These tests run inside the lab, as root, against its real kernel and libvirt."""

import socket

import pytest
from lab import snapshot


def pytest_sessionstart():
    if socket.gethostname() != "lab":
        pytest.exit("These tests unbind devices. Run them with `scripts/test lab`.", 2)


@pytest.fixture
def as_it_was():
    """Fails the test unless it leaves sysfs as it found it."""
    before = snapshot()
    yield before
    assert snapshot() == before
