"""Set-up beside other people's packages, planned by the real apt on the real mirror's lists."""

import pytest

from tests.support.package_database import DOCKER, PROXMOX, PackageDatabase, planned

pytestmark = pytest.mark.demo


@pytest.mark.parametrize(
    ("installed", "provided"),
    [({}, set()), (DOCKER, {"runc"}), (PROXMOX, {"qemu-utils"})],
    ids=["bare", "docker", "proxmox"],
)
def test_nothing_is_removed_and_the_rest_is_installed(tmp_path, installed, provided):
    done = PackageDatabase(tmp_path, installed).set_up()
    assert (done.returncode, planned(done, "Remv")) == (0, set()), done.stderr
    wanted = {"runc", "qemu-utils", "podman", "bubblewrap", "libvirt-dev", "libvirt-clients", "python3-venv"}
    assert wanted & planned(done, "Inst") == wanted - provided
