"""Saving and live migration, under KVM and AppArmor."""

import pytest

from tests.kvm.machine import CHECKOUT

pytestmark = pytest.mark.kvm


def test_a_confined_guest_migrates_and_is_saved(host):
    run = f"systemd-run --wait --pipe --slice=machine.slice --working-directory={CHECKOUT}"
    assert host.root(f"{run} {CHECKOUT}/.venv/bin/python -m tests.kvm.there_and_back").count("It works") == 3
