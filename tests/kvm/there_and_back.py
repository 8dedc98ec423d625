"""Run as root in the KVM host: a confined guest migrates between two hosts made of namespaces, and is saved."""

from tests.support import moves
from tests.support.hosts import two_hosts
from vnpu.linux.machine import find_layout
from vnpu.tools.images import ensure

with two_hosts() as hosts:
    alpha = hosts[0]
    for host in hosts:
        (host.home / ".ssh/config").unlink()  # Here SSH can be silent for longer than that allows.
    moves.busy_guest(alpha, ensure(find_layout().cache, print), memory="768MiB")
    domain = alpha.call("virsh", "dumpxml", "vm").stdout
    assert "<domain type='kvm'" in domain and "model='apparmor'" in domain
    for source, destination in (hosts, hosts[::-1]):
        said = source.run("migrate", "vm", destination.uri, "--live", "--copy-storage").stderr
        assert "warning" not in said, said
        assert moves.runs_on(hosts) == [moves.home_of(hosts)] == [destination]
        moves.assert_at_work(destination)
        assert "vnpu-migration" not in destination.sh("cat /etc/apparmor.d/libvirt/*.vnpu").stdout
        print("It works on", destination.name, flush=True)
    alpha.run("managedsave", "vm")
    alpha.run("start", "vm")
    moves.assert_at_work(alpha)
    alpha.run("destroy", "vm")
    print("It works after a save", flush=True)
