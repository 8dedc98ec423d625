"""A VM that goes between two hosts, and what must hold of it."""

import yaml

from tests.support import workloads
from tests.support.machine import eventually


def apply(host, vm):
    (host.folder / "spec.yaml").write_text(yaml.safe_dump({"name": "moving", "vms": [vm]}))
    host.run("apply", host.folder / "spec.yaml")


def busy_guest(host, images, slices=("a",), **keys):
    if not (host.folder / "job").exists():
        workloads.write_job(host.folder / "job")
    containers = [workloads.container(images, f"on-{name}", "tally.py", {"from": name, "share": 50}) for name in slices]
    wanted = [{"name": name, "share": 40} for name in slices]
    apply(host, workloads.vm(images, "vm", slices=wanted, containers=containers, **keys))
    assert_at_work(host, slices)


def assert_counts_on(host, name="a"):
    def lines():
        printed = host.run("container-logs", f"on-{name}")
        return (printed.stdout + printed.stderr).splitlines()

    count = len(lines())
    now = eventually(lambda: (now := lines())[count:] and now, 180)
    assert now == [f"ok {number}" for number in range(len(now))]


def assert_at_work(host, slices=("a",)):
    """On its vNPUs, with nothing left of a migration."""
    domain = host.call("virsh", "dumpxml", "vm").stdout
    assert "detour" not in domain and "parked" not in domain
    for name in slices:
        assert_counts_on(host, name)
        assert host.json("slice-info", name)["guest_slices"][0]["usage"]["sessions"] == 1


def home_of(hosts):
    """The one host that has the VM, and its slices, and its files."""
    held = [(host.names("list", "--all"), bool(host.vm_files()), host.json("storage-list")) for host in hosts]
    assert sorted(held) == [([], False, []), (["vm"], True, [])]
    home, other = sorted(hosts, key=lambda host: not host.vm_files())
    assert other.names("slice-list") == []
    return home


def runs_on(hosts):
    return [host for host in hosts if host.call("virsh", "list", "--name", "--state-running").stdout.split()]
