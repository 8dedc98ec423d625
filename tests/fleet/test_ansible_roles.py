"""The roles, run for real in a throwaway root. A file stands in for /proc/cmdline, and a script for update-grub."""

import shutil
import subprocess

import pytest

from tests.support import ansible_wheel
from tests.support.ansible_root import PACKAGE, ThrowawayRoot, libraries
from tests.support.ansible_runs import VNPU, Ansible, changed
from tests.support.machine import CHECKOUT
from vnpu import __version__

pytestmark = pytest.mark.timeout(300)
INSTALL = "Install vnpu and its libraries"


@pytest.fixture(scope="module")
def ansible(tmp_path_factory):
    return Ansible(tmp_path_factory.mktemp("ansible"))


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "shared/source"
    shutil.copytree(CHECKOUT / "vnpu", folder / "vnpu", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ansible_wheel.__file__, folder)
    (folder / "pyproject.toml").write_text(ansible_wheel.PROJECT)
    return folder


@pytest.fixture
def root(ansible, source, tmp_path):
    yield ThrowawayRoot(tmp_path / "throwaway", ansible.folder, source.parent)
    shutil.rmtree(tmp_path / "throwaway")


@pytest.fixture
def apply(ansible, root):
    def run(role, variables, *flags, tasks="main", status=0):
        include = {"ansible.builtin.include_role": {"name": f"vnpu.vnpu.{role}", "tasks_from": tasks}}
        play = {"vars": variables, "environment": libraries(), "tasks": [include]}
        return ansible.play(play, *flags, inside=root.inside, status=status)

    return run


def reboot_notice(outcomes):
    return next((one["msg"] for one in outcomes if one["task"] == "Say that a reboot is needed"), None)


def release(source, version):
    """Only the code's own version changes. To pip, it stays the same release."""
    (source / "vnpu/__init__.py").write_text(f"__version__ = {version!r}\n")


def test_a_host(root, apply, source):
    wheel = source.parent / ansible_wheel.build_wheel(source.parent, source=source)
    variables = {
        "vnpu_host_source": str(wheel),
        "vnpu_host_source_on_controller": True,
        "vnpu_host_pip_arguments": ["--no-index", "--no-compile"],
        "vnpu_host_extra_packages": [PACKAGE],
        "vnpu_host_huge_pages": {"2M": 16, "1G": 2},
        "vnpu_host_settings": {"strategy": "spread"},
    }
    before = root.files()
    assert "Name the packages that would be installed" in changed(apply("vnpu_host", variables, "--check"))
    assert root.files() == before

    notice = reboot_notice(apply("vnpu_host", variables))
    options = root.shell("cat /boot/options")
    assert options.startswith("quiet ") and "iommu" in options
    assert options.endswith(" hugepagesz=1G hugepages=2 hugepagesz=2M hugepages=16")
    assert notice == f"A reboot is needed, for the kernel to get: {options.removeprefix('quiet ')}."
    assert "install ok installed" in root.shell(f"dpkg --status {PACKAGE}")
    assert root.shell("cat /etc/vnpu/settings.yaml") == "strategy: spread"
    units = root.shell("cat /etc/systemd/system/multi-user.target.wants/vnpu-*.service")
    assert units.count("ExecStart=/opt/vnpu-host/bin/python") == 2

    root.boot_with(options)
    again = apply("vnpu_host", variables | {"vnpu_host_reboot": True})
    assert (changed(again), reboot_notice(again)) == ([], None)

    release(source, "next")
    ansible_wheel.build_wheel(source.parent, source=source)
    assert INSTALL in changed(apply("vnpu_host", variables, tasks="install"))
    assert root.shell(f"PYTHONPATH={libraries()['PYTHONPATH']} /usr/local/bin/vnpu --version").endswith("next")


def test_a_host_installs_from_a_folder_or_git_when_the_content_changes(root, apply, source):
    def installs(place):
        variables = {"vnpu_host_source": place, "vnpu_host_pip_arguments": ["--no-index", "--no-compile"]}
        return changed(apply("vnpu_host", variables, tasks="install"))

    assert INSTALL in installs(str(source))
    assert installs(str(source)) == []
    release(source, "committed")
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit --message=First"):
        subprocess.run(["git", *command.split()], cwd=source, check=True, capture_output=True)
    assert INSTALL in installs(f"git+{source.as_uri()}")
    assert "committed" in root.shell("cat /opt/vnpu-host/lib/python*/site-packages/vnpu/__init__.py")
    assert installs(source.as_uri()) == []


def test_a_host_refuses_a_bare_name_and_a_bad_page_size(apply):
    refused = apply("vnpu_host", {"vnpu_host_source": "vnpu", "vnpu_host_huge_pages": {"big": 1}}, status=2)[-1]
    assert [one["msg"].split()[0] for one in refused["results"]] == ["vnpu_host_source", "vnpu_host_huge_pages"]


def test_boot_options_that_change(root, apply):
    def boot(options, *flags, reboot=False, status=0):
        variables = {"vnpu_boot_name": "test", "vnpu_boot_options": options, "vnpu_boot_reboot": reboot}
        return apply("vnpu_boot", variables, *flags, status=status)

    root.boot_with("quiet hugepages=16")
    assert reboot_notice(boot(["hugepages=16"])) is None
    assert reboot_notice(boot(["hugepages=1"])).endswith("to get: hugepages=1, and to lose: hugepages=16.")
    assert root.shell("cat /boot/options") == "quiet hugepages=1"
    # Ansible will not reboot over a local connection, even in check mode. That shows that the role asked.
    assert boot(["hugepages=1"], "--check", reboot=True, status=2)[-1]["task"] == "Reboot"
    root.shell("rm /usr/sbin/update-grub")
    assert "set that yourself" in reboot_notice(boot(["hugepages=1"], "--check", reboot=True))


def test_a_guest(root, apply):
    variables = {"vnpu_guest_executable": str(VNPU), "vnpu_guest_packages": ["python3", PACKAGE]}
    before = root.files()
    assert "Say that the package would be installed" in changed(apply("vnpu_guest", variables, "--check"))
    assert root.files() == before

    assert "intel_iommu=on" in reboot_notice(apply("vnpu_guest", variables))
    assert root.shell("cat /boot/options") == "quiet intel_iommu=on"
    assert root.shell("/usr/local/bin/vnpu --version").endswith(__version__)
    assert "agent-start" in root.shell("cat /etc/systemd/system/multi-user.target.wants/vnpu-agent.service")
    assert "install ok installed" in root.shell(f"dpkg --status {PACKAGE}")
    assert changed(apply("vnpu_guest", variables)) == []
