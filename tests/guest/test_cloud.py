"""A Debian cloud image with real cloud-init becomes a vNPU guest."""

import contextlib
import json

import pytest
import yaml

from tests.support import cloud_image, workloads
from tests.support.hosts import private_lan
from tests.support.machine import CHECKOUT, card_spec, processes_naming

pytestmark = [pytest.mark.long, pytest.mark.timeout(1200)]
SERVER, GIB = "web_1", 1 << 30
ON_THE_NETWORK, ON_THE_BRIDGE = "198.51.100.10", "203.0.113.10"
# With no <forward>, it is isolated.
NETWORK = f"""<network><name>private</name><bridge name="private0" stp="off"/>
<ip address="198.51.100.1" prefix="24"><dhcp><range start="{ON_THE_NETWORK}" end="{ON_THE_NETWORK}"/></dhcp></ip>
</network>"""
BRIDGE = f"""
ip link add br0 up type bridge && ip address add 203.0.113.1/24 dev br0 &&
dnsmasq --conf-file=/dev/null --pid-file= --port=0 --bind-interfaces --interface=br0 --except-interface=lo \
    --dhcp-range={ON_THE_BRIDGE},{ON_THE_BRIDGE} --dhcp-option=option:router --dhcp-leasefile=$HOME/leases
"""
NUMPY = "/usr/lib/python3/dist-packages/numpy"
USER_DATA = f"""#cloud-config
ssh_genkeytypes: [ed25519]  # An RSA key takes an emulated CPU 20 s.
bootcmd:
  - ip -4 -brief address > /run/addresses-at-bootcmd
runcmd:
  - vnpu card-list --json >> /var/tmp/cards-at-runcmd
  - mv {NUMPY} /var/tmp  # A stock image has none.
"""


class Server:
    """Made by scripts/provision-server, which printed `created`."""

    def __init__(self, alpha):
        self.alpha = alpha
        (alpha.home / "user.yaml").write_text(USER_DATA)
        options = ("--network", "private", "--bridge", "br0", "--user-data", "user.yaml")
        script = CHECKOUT / "scripts/provision-server"
        self.created = alpha.call(script, SERVER, cloud_image.ensure(), ".ssh/id_ed25519.pub", *options)
        # A login costs an emulated CPU seconds, so one is shared.
        settings = ["User debian", "BatchMode yes", "StrictHostKeyChecking accept-new", "ServerAliveInterval 60"]
        settings += ["ControlMaster auto", "ControlPath ~/.ssh/%h", "ControlPersist yes"]
        (alpha.home / ".ssh/config").write_text("\n".join(settings) + "\n")

    def ssh(self, command, at=ON_THE_NETWORK):
        return self.alpha.call("ssh", at, command).stdout

    def disk_chain(self):
        (folder,) = self.alpha.vm_files()
        query = "qemu-img", "info", "--force-share", "--backing-chain", "--output=json"
        return json.loads(self.alpha.call(*query, f"/var/lib/libvirt/images/{folder}/disk.qcow2").stdout)

    def root_size(self):
        return int(self.ssh("findmnt --bytes --noheadings --output SIZE /"))

    def install_job(self):
        workloads.write_job(self.alpha.home / "job")
        self.ssh(f"sudo mv /var/tmp/numpy {NUMPY}")
        self.alpha.sh(f"tar -c job | ssh {ON_THE_NETWORK} sudo tar -xC /")

    def check_model(self):
        (name,) = self.alpha.json("server-show", SERVER)["slices"]
        before = self.alpha.json("slice-info", name)["usage"]["busy_seconds"]
        workloads.classified(self.ssh("python3 /job/classify.py"))
        assert self.alpha.json("slice-info", name)["usage"]["busy_seconds"] > before


@contextlib.contextmanager
def provisioned():
    with private_lan() as lan:
        alpha = lan.host("alpha")
        alpha.start_libvirt()
        alpha.call("virsh", "net-create", "/dev/stdin", input=NETWORK)
        alpha.sh(BRIDGE)
        alpha.sh("ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519")
        (alpha.home / "card.yaml").write_text(yaml.safe_dump({"cards": [card_spec()]}))
        alpha.run("apply", "card.yaml")
        yield Server(alpha)
        alpha.run("server-delete", SERVER, status=None)
        alpha.run("delete", "card.yaml")


@pytest.fixture(scope="module")
def server():
    with provisioned() as item:
        yield item


@pytest.fixture
def own_server():
    with provisioned() as item:
        yield item


def test_the_key_logs_in_at_the_address_shown_and_the_guest_has_its_name(server):
    assert ON_THE_NETWORK in server.created.stdout
    (row,) = server.alpha.json("server-list")
    assert (row["status"], row["addresses"][0]) == ("ACTIVE", ON_THE_NETWORK)
    assert server.ssh("hostname; ip route show default") == "web-1\n"


def test_it_has_also_joined_the_bridge(server):
    assert server.ssh("echo $SSH_CONNECTION", at=ON_THE_BRIDGE).split()[2] == ON_THE_BRIDGE
    assert f"{ON_THE_BRIDGE}/24" in server.alpha.call("virsh", "domifaddr", SERVER, "--source", "agent").stdout


def test_the_users_own_data_ran_with_the_network_and_the_vnpu_ready(server):
    result = json.loads(server.ssh("cat /run/cloud-init/result.json"))["v1"]
    assert result["datasource"].startswith("DataSourceNoCloud") and result["errors"] == []
    assert ON_THE_NETWORK in server.ssh("cat /run/addresses-at-bootcmd")
    (card,) = json.loads(server.ssh("cat /var/tmp/cards-at-runcmd"))
    assert (card["state"], card["memory"] >> 20) == ("available", 512)


def test_the_disk_is_an_overlay_grown_to_the_flavors_size(server):
    overlay, base = server.disk_chain()
    assert (overlay["format"], overlay["virtual-size"], base["virtual-size"]) == ("qcow2", 8 * GIB, cloud_image.SIZE)
    assert overlay["actual-size"] < base["actual-size"]
    assert 7.5 * GIB < server.root_size() < 8 * GIB


def test_it_warns_of_missing_numpy_and_with_that_any_user_runs_a_model(server):
    assert "has no numpy" in server.created.stderr and "python3-numpy" in server.created.stderr
    server.install_job()
    server.check_model()


def test_guest_info_needs_no_qemu_guest_agent(server):
    assert server.ssh("find /usr/bin /usr/sbin -name qemu-ga") == ""
    report = server.alpha.json("guest-info", SERVER, "--timeout", 180)
    assert (report["health"], [card["wakeup"] for card in report["cards"]]) == ("ok", ["interrupt"])


@pytest.mark.timeout(2400)
def test_a_resize_keeps_the_disk_and_grows_all_and_a_delete_leaves_only_the_image(own_server):
    server, alpha = own_server, own_server.alpha
    server.install_job()
    slice_size = ("--property", "vnpu:share=75", "--property", "vnpu:memory=1GiB")
    alpha.run("flavor-create", "larger", "--vcpus", 1, "--ram", 1536, "--disk", 12, *slice_size)
    alpha.sh(f"ssh -O exit {ON_THE_NETWORK}")
    assert "warning" not in alpha.run("server-resize", SERVER, "--flavor", "larger", "--wait").stderr
    assert 11.5 * GIB < server.root_size() < 12 * GIB
    assert int(server.ssh("grep MemTotal /proc/meminfo").split()[1]) << 10 > 1.25 * GIB
    assert [card["memory"] for card in json.loads(server.ssh("sudo vnpu card-list --json"))] == [GIB]
    assert len(json.loads(server.ssh("cat /var/tmp/cards-at-runcmd"))) == 1  # The user data did not run again.
    server.check_model()

    uuid, base = alpha.json("server-show", SERVER)["uuid"], server.disk_chain()[1]["filename"]
    assert processes_naming(uuid)
    alpha.run("server-delete", SERVER)
    assert (alpha.json("server-list"), alpha.json("slice-list"), alpha.vm_files()) == ([], [], [])
    assert alpha.sh("virsh list --all --name; ip -o link show type tun").stdout.strip() == ""
    assert processes_naming(uuid) == []
    assert alpha.call("qemu-img", "compare", cloud_image.ensure(), base).stdout == "Images are identical.\n"
