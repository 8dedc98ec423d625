"""The roles' other sources and later runs, in a throwaway root. Scripts stand in for systemd and the boot loaders."""

import subprocess
import sys

import pytest

from tests.support.ansible_root import OFFLINE, reboot_notice, throwaway_root
from tests.support.ansible_runs import VNPU, Ansible, changed, task
from tests.support.machine import CHECKOUT
from vnpu import __version__

pytestmark = [pytest.mark.long, pytest.mark.timeout(600)]
INSTALL = "Install vnpu and its libraries"
INSTALLED_VERSION = "cat /opt/vnpu-host/lib/python*/site-packages/vnpu/__init__.py"


@pytest.fixture(scope="module")
def ansible(tmp_path_factory):
    return Ansible(tmp_path_factory.mktemp("ansible"))


@pytest.fixture
def root(ansible, tmp_path):
    with throwaway_root(ansible, tmp_path) as made:
        yield made


def release(source, version):
    """Only the code's own version changes. To pip, it stays the same release."""
    (source / "vnpu/__init__.py").write_text(f"__version__ = {version!r}\n")


def test_the_real_wheel_installs_with_no_network(ansible, root):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--wheel-dir", root.shared, CHECKOUT], check=True)
    (wheel,) = root.shared.glob("vnpu-*.whl")
    root.environment = {}
    pip = ["--no-index", f"--find-links={root.shared}"]
    root.apply("vnpu_host", {"vnpu_host_source": str(wheel), "vnpu_host_pip_arguments": pip})
    (gathered,) = ansible.play({"tasks": [task("facts", executable="/usr/local/bin/vnpu")]}, inside=root.inside)
    assert gathered["ansible_facts"]["vnpu"]["version"] == __version__
    root.shell("/opt/vnpu-host/bin/python -c 'import libvirt, onnxruntime'")


def test_new_code_restarts_the_watcher_and_bad_settings_are_refused(root):
    source = root.source()
    variables = OFFLINE | {"vnpu_host_source": root.wheel_of(source), "vnpu_host_settings": {"strategy": "spread"}}
    root.play_systemd()
    root.apply("vnpu_host", variables | {"vnpu_host_huge_pages": {"1G": 1}})
    started = root.shell("grep -v daemon-reload /var/log/units").splitlines()
    assert started == ["start vnpu-restore.service", "start vnpu-watch.service", "start libvirtd.socket"]

    release(source, "next")
    root.wheel_of(source)
    assert INSTALL in changed(root.apply("vnpu_host", variables))
    assert "next" in root.shell(INSTALLED_VERSION)
    assert root.shell("tail -n 2 /var/log/units") == "start libvirtd.socket\nrestart vnpu-watch.service"
    assert "huge" not in root.shell("cat /etc/fstab /boot/options")
    assert changed(root.apply("vnpu_host", variables)) == changed(root.apply("vnpu_host", variables, "--check")) == []

    refused = root.apply("vnpu_host", variables | {"vnpu_host_settings": {"stratgy": "pack"}}, status=2)[-1]
    assert "Did you mean 'strategy'?" in refused["stderr"]
    assert root.shell("cat /etc/vnpu/settings.yaml") == "strategy: spread"


def test_a_folder_or_git_is_installed_when_its_content_changes(root):
    def installs(place):
        return changed(root.apply("vnpu_host", OFFLINE | {"vnpu_host_source": place}, tasks="install"))

    source = root.source()
    assert INSTALL in installs(str(source))
    assert installs(str(source)) == []
    release(source, "committed")
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit --message=First"):
        subprocess.run(["git", *command.split()], cwd=source, check=True, capture_output=True)
    assert INSTALL in installs(f"git+{source.as_uri()}")
    assert "committed" in root.shell(INSTALLED_VERSION)
    assert installs(source.as_uri()) == []


def test_a_guest_takes_a_ready_package_and_starts_its_agent(root):
    subprocess.run([VNPU, "guest-package", root.shared / "package"], check=True, capture_output=True)
    variables = {"vnpu_guest_package": str(root.shared / "package"), "vnpu_guest_packages": []}
    root.play_systemd()
    root.apply("vnpu_guest", variables)
    assert root.shell("cat /var/log/units") == "daemon-reload\nstart vnpu-agent.service"
    assert root.shell("cat /opt/vnpu/digest") == (root.shared / "package/digest").read_text().strip()
    assert changed(root.apply("vnpu_guest", variables)) == []


def boot(root, options, *flags, reboot=False, status=0):
    variables = {"vnpu_boot_name": "test", "vnpu_boot_options": options, "vnpu_boot_reboot": reboot}
    return root.apply("vnpu_boot", variables, *flags, status=status)


def test_boot_options_that_change(root):
    root.boot_with("quiet hugepages=16")
    assert reboot_notice(boot(root, ["hugepages=16"])) is None
    assert reboot_notice(boot(root, ["hugepages=1"])).endswith("to get: hugepages=1, and to lose: hugepages=16.")
    assert root.shell("cat /boot/options") == "quiet hugepages=1"
    # Ansible will not reboot over a local connection, even in check mode. That shows that the role asked.
    assert boot(root, ["hugepages=1"], "--check", reboot=True, status=2)[-1]["task"] == "Reboot"
    root.shell("rm /usr/sbin/update-grub")
    assert "set that yourself" in reboot_notice(boot(root, ["hugepages=1"], "--check", reboot=True))


def test_grubby_is_told_what_to_drop(root):
    root.shell("rm /usr/sbin/update-grub")
    root.write("/usr/sbin/grubby", '#!/bin/sh\nprintf "%s\\n" "$@" > /boot/asked\n').chmod(0o755)
    boot(root, ["iommu=pt", "hugepages=16"])
    boot(root, ["iommu=pt"])
    asked = root.shell("cat /boot/asked").splitlines()
    assert asked == ["--update-kernel=ALL", "--remove-args=iommu=pt hugepages=16", "--args=iommu=pt"]
    assert changed(boot(root, ["iommu=pt"])) == []
