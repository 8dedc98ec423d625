"""A Debian cloud image with real cloud-init becomes a vNPU guest. The tests run in order, and share two boots."""

import json

import pytest
import yaml

from tests.support import cloud_image, workloads
from tests.support.hosts import private_lan
from tests.support.machine import CHECKOUT, card_spec, processes_naming

pytestmark = pytest.mark.timeout(1200)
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


@pytest.fixture(scope="module")
def alpha():
    with private_lan() as lan:
        host = lan.host("alpha")
        host.start_libvirt()
        host.call("virsh", "net-create", "/dev/stdin", input=NETWORK)
        host.sh(BRIDGE)
        host.sh("ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519")
        (host.home / "card.yaml").write_text(yaml.safe_dump({"cards": [card_spec()]}))
        host.run("apply", "card.yaml")
        yield host
        host.run("server-delete", SERVER, status=None)
        host.run("delete", "card.yaml")


@pytest.fixture(scope="module")
def created(alpha):
    """What the script printed."""
    (alpha.home / "user.yaml").write_text(USER_DATA)
    options = ("--network", "private", "--bridge", "br0", "--user-data", "user.yaml")
    script = CHECKOUT / "scripts/provision-server"
    return alpha.call(script, SERVER, cloud_image.ensure(), ".ssh/id_ed25519.pub", *options)


@pytest.fixture(scope="module")
def ssh(alpha, created):
    # A login costs an emulated CPU seconds, so one is shared.
    settings = ["User debian", "BatchMode yes", "StrictHostKeyChecking accept-new", "ServerAliveInterval 60"]
    settings += ["ControlMaster auto", "ControlPath ~/.ssh/%h", "ControlPersist yes"]
    (alpha.home / ".ssh/config").write_text("\n".join(settings) + "\n")
    return lambda command, at=ON_THE_NETWORK: alpha.call("ssh", at, command).stdout


def disk_chain(alpha):
    (folder,) = alpha.vm_files()
    disk = f"/var/lib/libvirt/images/{folder}/disk.qcow2"
    return json.loads(alpha.call("qemu-img", "info", "--force-share", "--backing-chain", "--output=json", disk).stdout)


def root_size(ssh):
    return int(ssh("findmnt --bytes --noheadings --output SIZE /"))


def check_model(alpha, ssh):
    (name,) = alpha.json("server-show", SERVER)["slices"]
    before = alpha.json("slice-info", name)["usage"]["busy_seconds"]
    workloads.classified(ssh("python3 /job/classify.py"))
    assert alpha.json("slice-info", name)["usage"]["busy_seconds"] > before


def test_the_key_logs_in_at_the_address_shown_and_the_guest_has_its_name(alpha, created, ssh):
    assert ON_THE_NETWORK in created.stdout
    (row,) = alpha.json("server-list")
    assert (row["status"], row["addresses"][0]) == ("ACTIVE", ON_THE_NETWORK)
    assert ssh("hostname; ip route show default") == "web-1\n"


def test_it_has_also_joined_the_bridge(alpha, ssh):
    assert ssh("echo $SSH_CONNECTION", at=ON_THE_BRIDGE).split()[2] == ON_THE_BRIDGE
    assert f"{ON_THE_BRIDGE}/24" in alpha.call("virsh", "domifaddr", SERVER, "--source", "agent").stdout


def test_the_users_own_data_ran_with_the_network_and_the_vnpu_ready(ssh):
    result = json.loads(ssh("cat /run/cloud-init/result.json"))["v1"]
    assert result["datasource"].startswith("DataSourceNoCloud") and result["errors"] == []
    assert ON_THE_NETWORK in ssh("cat /run/addresses-at-bootcmd")
    (card,) = json.loads(ssh("cat /var/tmp/cards-at-runcmd"))
    assert (card["state"], card["memory"] >> 20) == ("available", 512)


def test_the_disk_is_an_overlay_grown_to_the_flavors_size(alpha, ssh):
    overlay, base = disk_chain(alpha)
    assert (overlay["format"], overlay["virtual-size"], base["virtual-size"]) == ("qcow2", 8 * GIB, cloud_image.SIZE)
    assert overlay["actual-size"] < base["actual-size"]
    assert 7.5 * GIB < root_size(ssh) < 8 * GIB


def test_it_warns_of_missing_numpy_and_with_that_any_user_runs_a_model(alpha, created, ssh):
    assert "has no numpy" in created.stderr and "python3-numpy" in created.stderr
    workloads.write_job(alpha.home / "job")
    ssh(f"sudo mv /var/tmp/numpy {NUMPY}")
    alpha.sh(f"tar -c job | ssh {ON_THE_NETWORK} sudo tar -xC /")
    check_model(alpha, ssh)


def test_guest_info_needs_no_qemu_guest_agent(alpha, ssh):
    assert ssh("find /usr/bin /usr/sbin -name qemu-ga") == ""
    report = alpha.json("guest-info", SERVER, "--timeout", 180)
    assert (report["health"], [card["wakeup"] for card in report["cards"]]) == ("ok", ["interrupt"])


def test_a_resize_keeps_the_disk_and_grows_it_with_the_memory_and_the_slice(alpha, ssh):
    slice_size = ("--property", "vnpu:share=75", "--property", "vnpu:memory=1GiB")
    alpha.run("flavor-create", "larger", "--vcpus", 1, "--ram", 1536, "--disk", 12, *slice_size)
    alpha.sh(f"ssh -O exit {ON_THE_NETWORK}")
    assert "warning" not in alpha.run("server-resize", SERVER, "--flavor", "larger", "--wait").stderr
    assert 11.5 * GIB < root_size(ssh) < 12 * GIB
    assert int(ssh("grep MemTotal /proc/meminfo").split()[1]) << 10 > 1.25 * GIB
    assert [card["memory"] for card in json.loads(ssh("sudo vnpu card-list --json"))] == [GIB]
    assert len(json.loads(ssh("cat /var/tmp/cards-at-runcmd"))) == 1  # The user data did not run again.
    check_model(alpha, ssh)


def test_a_delete_leaves_nothing_but_the_image_as_it_was(alpha, created):
    uuid, base = alpha.json("server-show", SERVER)["uuid"], disk_chain(alpha)[1]["filename"]
    assert processes_naming(uuid)
    alpha.run("server-delete", SERVER)
    assert (alpha.json("server-list"), alpha.json("slice-list"), alpha.vm_files()) == ([], [], [])
    assert alpha.sh("virsh list --all --name; ip -o link show type tun").stdout.strip() == ""
    assert processes_naming(uuid) == []
    assert alpha.call("qemu-img", "compare", cloud_image.ensure(), base).stdout == "Images are identical.\n"
