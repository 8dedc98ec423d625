"""The SELinux module, linked into Debian's reference policy in a folder of its own. No kernel has loaded it."""

import re
import shutil
import subprocess

import pytest

from vnpu.linux import tools
from vnpu.linux.machine import find_layout
from vnpu.tools import images
from vnpu.tools.security_rules import SELINUX_MODULE

pytestmark = pytest.mark.kvm
SUITE = "bookworm"  # Newer tools read an older policy, and not the other way round.
OF_RED_HAT = "(type container_t) (type svirt_tcg_t) (type unconfined_service_t)"  # Debian's policy lacks these.
MODULES = "usr/share/selinux/default"


def unpack(work, _):
    images.unpack(work / "root", ["--variant=extract", "--include=selinux-policy-default"], SUITE, images.mirror())
    (work / "root" / MODULES).rename(work / "modules")
    shutil.rmtree(work / "root")


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    root = tmp_path_factory.mktemp("selinux")
    for folder in ("var/lib/selinux", "etc/selinux"):
        (root / folder).mkdir(parents=True)
    shutil.copy("/etc/selinux/semanage.conf", root / "etc/selinux")
    modules = (images.cached(find_layout().cache, "selinux", [SUITE], unpack) / "modules").glob("*.pp.bz2")
    (root / "red_hat.cil").write_text(OF_RED_HAT)
    options = ["--path", root, "--store", "default", "--noreload"]
    tools.run("semodule", *options, *(f"--install={item}" for item in (*modules, root / "red_hat.cil", SELINUX_MODULE)))
    return root / "etc/selinux/default"


def search(policy, *query):
    return subprocess.check_output(["sesearch", *query, next(policy.glob("policy/policy.*"))], text=True)


@pytest.mark.parametrize(
    ("domain", "may_write"),
    [("svirt_t", "vnpu_port_t"), ("svirt_tcg_t", "vnpu_port_t"), ("container_t", "vnpu_slice_t"), ("httpd_t", None)],
)
def test_each_tenant_reaches_only_its_kind_of_socket(policy, domain, may_write):
    types = ("vnpu_runtime_t", "vnpu_port_t", "vnpu_slice_t")
    allowed = [
        item for item in types if search(policy, "-A", "-s", domain, "-t", item, "-c", "sock_file", "-p", "write")
    ]
    assert allowed == [may_write] * bool(may_write)


@pytest.mark.parametrize(
    ("parent", "path", "label"),
    [
        ("var_run_t", "/run/vnpu", "vnpu_runtime_t"),
        ("vnpu_runtime_t", "/run/vnpu/0123abcd/ports", "vnpu_port_t"),
        ("vnpu_runtime_t", "/run/vnpu/0123abcd/slices", "vnpu_slice_t"),
    ],
)
def test_a_folder_gets_the_same_label_when_it_is_made_and_from_restorecon(policy, parent, path, label):
    made = search(policy, "-T", "-s", "unconfined_t", "-t", parent, "-c", "dir")
    assert re.search(rf"{label} \"?{path.rpartition('/')[2]}\"?;", made)
    assert tools.run("matchpathcon", "-f", policy / "contexts/files/file_contexts", path).stdout.split(":")[2] == label


def test_the_consoles_log_can_be_written(policy):
    assert search(policy, "-A", "-s", "virtlogd_t", "-t", "virt_image_t", "-c", "file", "-p", "create")
