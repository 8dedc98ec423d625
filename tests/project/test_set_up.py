"""Set-up on hosts that are not at hand. apt is real and its lists are made up; dnf is a stand-in."""

import subprocess

import pytest

from tests.support.machine import CHECKOUT
from tests.support.package_database import DOCKER, PROXMOX, PackageDatabase, planned, run_set_up

OLD_PYTHON = "find_python() { return 1; }"
LISTED = subprocess.check_output(["bash", "-c", ". scripts/lib.sh; apt_packages"], cwd=CHECKOUT, text=True).split()
BASE = {name: {} for name in LISTED}


def with_python(name):
    return BASE | {name + part: {} for part in ("", "-venv", "-dev")}


def test_ubuntu_22_04_gets_its_newer_python_and_not_what_it_lacks(tmp_path):
    offered = with_python("python3.11")
    done = PackageDatabase(tmp_path, {}, offered).set_up(OLD_PYTHON)
    assert (done.returncode, planned(done, "Inst"), "Left out" in done.stderr) == (0, set(offered), False)


def test_podmans_network_helpers_come_where_they_are_offered(tmp_path):
    offered = with_python("python3.13") | {"passt": {}, "netavark": {}}
    assert planned(PackageDatabase(tmp_path, {}, offered).set_up(OLD_PYTHON), "Inst") == set(offered)


def test_a_package_that_would_displace_another_is_left_out_and_named(tmp_path):
    """So it is with Debian 13's libvirt on Proxmox."""
    driver = "libvirt-daemon-driver-qemu"
    offered = with_python("python3.13") | {driver: {"Depends": "qemu-kvm"}, "qemu-kvm": {}}
    done = PackageDatabase(tmp_path, PROXMOX | DOCKER, offered).set_up(OLD_PYTHON)
    assert (done.returncode, planned(done, "Remv")) == (0, set())
    assert f"Left out: {driver}" in done.stderr
    provided = {"runc", "qemu-utils", "qemu-system-x86", "qemu-system-arm"}
    assert planned(done, "Inst") == set(offered) - provided - {driver, "qemu-kvm"}


def test_a_host_that_has_everything_needs_no_root(tmp_path):
    done = PackageDatabase(tmp_path, with_python("python3"), {}).set_up("as_root() { exit 9; }")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("stand_in", "cause"),
    [
        (OLD_PYTHON, "Python 3.11"),
        ("unshare() { return 1; }", "user namespaces"),
        ("df() { echo 300 /; }", "which has 300 MiB free"),
        ("uname() { echo 5.4.0-216-generic; }", "Linux 5.11"),
    ],
)
def test_what_cannot_work_is_found_before_anything_is_installed(tmp_path, stand_in, cause):
    done = PackageDatabase(tmp_path, {}, BASE).set_up(stand_in)
    assert (done.returncode, planned(done, "Inst")) == (5, set())
    assert cause in done.stderr


def test_rocky_9_gets_a_newer_python_and_its_builders_repository():
    dnf = """
        package_manager() { echo dnf; }
        rpm() { [[ $* = *' podman' ]]; }
        dnf() {
            case $* in
                *repolist*) printf '%s\\n' 'repo id  repo name  status' 'baseos  BaseOS  enabled' \\
                    'crb  CRB  disabled' 'crb-source  CRB - Source  disabled' ;;
                *repoquery*' python3.12' | *repoquery*' python3.11') echo found ;;
                install*) echo "$*" ;;
            esac
        }
    """
    words = run_set_up(dnf + OLD_PYTHON).stdout.split()
    assert words[:3] == ["install", "-y", "--enablerepo=crb"]
    assert {"libvirt-devel", "python3.12", "python3.12-devel"} <= set(words)
    assert not {"podman", "mmdebstrap", "python3.11", "--allowerasing"} & set(words)
