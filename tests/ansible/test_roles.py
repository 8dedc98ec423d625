"""The roles, run for real in a throwaway root. A file stands in for /proc/cmdline, and a script for update-grub."""

import pytest

from tests.support.ansible_root import OFFLINE, PACKAGE, reboot_notice, throwaway_root
from tests.support.ansible_runs import VNPU, Ansible, changed
from tests.support.package_database import stanzas
from vnpu import __version__

pytestmark = [pytest.mark.fleet, pytest.mark.timeout(300)]


@pytest.fixture(scope="module")
def ansible(tmp_path_factory):
    return Ansible(tmp_path_factory.mktemp("ansible"))


@pytest.fixture
def root(ansible, tmp_path):
    with throwaway_root(ansible, tmp_path) as made:
        yield made


def test_a_host(root):
    variables = OFFLINE | {
        "vnpu_host_source": root.wheel_of(root.source()),
        "vnpu_host_source_on_controller": True,
        "vnpu_host_extra_packages": [PACKAGE],
        "vnpu_host_huge_pages": {"2M": 16, "1G": 2},
        "vnpu_host_settings": {"strategy": "spread"},
    }
    before = root.files()
    assert "Name the packages that would be installed" in changed(root.apply("vnpu_host", variables, "--check"))
    assert root.files() == before

    notice = reboot_notice(root.apply("vnpu_host", variables))
    options = root.shell("cat /boot/options")
    assert options.startswith("quiet ") and "iommu" in options
    assert options.endswith(" hugepagesz=1G hugepages=2 hugepagesz=2M hugepages=16")
    assert notice == f"A reboot is needed, for the kernel to get: {options.removeprefix('quiet ')}."
    assert root.shell("findmnt --fstab --types hugetlbfs --noheadings --output FS-OPTIONS") == "pagesize=1G"
    assert "install ok installed" in root.shell(f"dpkg --status {PACKAGE}")
    assert root.shell("cat /etc/vnpu/settings.yaml") == "strategy: spread"
    units = root.shell("cat /etc/systemd/system/multi-user.target.wants/vnpu-*.service")
    assert units.count('ExecStart="/usr/bin/env" "/opt/vnpu-host/bin/python') == 2

    root.boot_with(options)
    again = root.apply("vnpu_host", variables | {"vnpu_host_reboot": True})
    assert (changed(again), reboot_notice(again)) == ([], None)


def test_a_host_refuses_a_bare_name_and_a_bad_page_size(root):
    refused = root.apply("vnpu_host", {"vnpu_host_source": "vnpu", "vnpu_host_huge_pages": {"big": 1}}, status=2)[-1]
    named = [result["msg"].split()[0] for result in refused["results"] if result["failed"]]
    assert named == ["vnpu_host_source", "vnpu_host_huge_pages"]


def test_a_host_with_an_old_python_is_refused_before_anything_is_installed(root):
    variables = {"vnpu_host_source": "/source", "vnpu_host_python": "/bin/false", "vnpu_host_extra_packages": [PACKAGE]}
    before = root.files()
    refused = root.apply("vnpu_host", variables, status=2)[-1]
    assert [result["msg"].split(". ")[0] for result in refused["results"] if result["failed"]] == [
        "/bin/false is older than 3.11"
    ]
    assert root.files() == before


@pytest.mark.parametrize(("relations", "status"), [(("Provides", "Conflicts"), 0), (("Conflicts",), 2)])
def test_no_package_is_removed(root, relations, status):
    """The first is how Docker's containerd.io stands to runc."""
    theirs = stanzas({"theirs": dict.fromkeys(relations, f"other, {PACKAGE}")}, Maintainer="none", Description="none")
    root.write("/srv/theirs/DEBIAN/control", theirs)
    root.shell("cd /srv; chmod -R go+rX theirs; dpkg-deb --build theirs; dpkg --install theirs.deb")
    outcomes = root.apply("vnpu_packages", {"vnpu_packages_names": ["bash", PACKAGE]}, status=status)
    assert ("remove is disabled" in str(outcomes)) == bool(status)
    assert "install ok installed" in root.shell("dpkg --status theirs")


def test_a_guest(root):
    variables = {"vnpu_guest_executable": str(VNPU), "vnpu_guest_packages": ["python3", PACKAGE]}
    before = root.files()
    assert "Say that the package would be installed" in changed(root.apply("vnpu_guest", variables, "--check"))
    assert root.files() == before

    assert "intel_iommu=on" in reboot_notice(root.apply("vnpu_guest", variables))
    assert root.shell("cat /boot/options") == "quiet intel_iommu=on"
    assert root.shell("/usr/local/bin/vnpu --version").endswith(__version__)
    assert "agent-start" in root.shell("cat /etc/systemd/system/multi-user.target.wants/vnpu-agent.service")
    assert "install ok installed" in root.shell(f"dpkg --status {PACKAGE}")
    assert changed(root.apply("vnpu_guest", variables)) == []
