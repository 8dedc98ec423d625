"""The seed, the stand-in for qemu-guest-agent, and the boots of a cloud image that go wrong."""

import base64
import json
import subprocess

import pytest
import yaml

from tests.support.machine import eventually
from vnpu.guest.channel import Channel
from vnpu.libvirt import booting, seed
from vnpu.libvirt.guest_agent import Finished, Guest
from vnpu.types import vm_files
from vnpu.types.errors import NotReady, VnpuError
from vnpu.types.spec import CloudInit, Spec


def test_the_seed_has_the_users_data_untouched_and_dhcp_on_every_interface(tmp_path):
    data, key, macs = b"\x1f\x8b\x00", "ssh-ed25519 AAAA 李🙂", ["52:54:00:00:00:01", "52:54:00:00:00:02"]
    about = seed.Seed("a_b", "u", macs, CloudInit(base64.b64encode(data), (key,)))
    image, read = about.write(False, tmp_path), tmp_path / "read"
    subprocess.run(["xorriso", "-osirrox", "on", "-indev", image, "-extract", "/", read], check=True)
    files = {path.name: path.read_bytes() for path in read.iterdir()}
    assert files.keys() == {"meta-data", "user-data", "network-config"} and files["user-data"] == data
    assert yaml.safe_load(files["meta-data"]) == {"instance-id": "u", "local-hostname": "a-b", "public-keys": [key]}
    interfaces = yaml.safe_load(files["network-config"])["ethernets"].values()
    found = [
        (interface["match"]["macaddress"], interface["dhcp4"], "optional" in interface) for interface in interfaces
    ]
    assert found == [(macs[0], True, False), (macs[1], True, True)]


def ask(channel, command, **arguments):
    return json.loads(channel.answer(json.dumps({"execute": command, "arguments": arguments}).encode()))


def test_the_channel_runs_a_command_and_bounds_its_output():
    channel, script = Channel(), "cat >&2; head -c 2000000 /dev/zero; exit 3"
    started = ask(channel, "guest-exec", path="/bin/sh", arg=["-c", script], **{"input-data": "aGk="})["return"]
    state = eventually(lambda: (now := ask(channel, "guest-exec-status", **started)["return"])["exited"] and now)
    assert (state["exitcode"], state["err-data"], state["out-truncated"]) == (3, "aGk=", True)
    assert len(base64.b64decode(state["out-data"])) == 1 << 20
    assert "error" in ask(channel, "guest-exec-status", **started)


def test_the_channel_survives_what_it_cannot_do():
    channel = Channel()
    assert "Install qemu-guest-agent" in ask(channel, "guest-fsfreeze-freeze")["error"]["desc"]
    assert "error" in ask(channel, "guest-exec", path="/no/such/program")
    assert all("error" in json.loads(channel.answer(line)) for line in (b"{", b"[]", b'{"execute": []}'))
    resync = b'{"half\xff{"execute": "guest-sync-delimited", "arguments": {"id": 7}}'
    assert channel.answer(resync) == b'\xff{"return": 7}\n'


class PlayedGuest(Guest):
    """Each of `set_ups` is what happens when the host next sets it up."""

    name, running = "web", True

    def __init__(self, silent=False, cloud_init=0, set_ups=(None,)):
        self.silent, self.cloud_init, self.set_ups, self.boots = silent, cloud_init, list(set_ups), 1

    def answers(self):
        return not self.silent

    def run(self, command, **_):
        status = self.cloud_init if command[0] == "cloud-init" else 0
        return Finished(status, bytes([self.boots]) if command[0] == "cat" else b"", b"", False)

    def set_up(self, _):
        event = self.set_ups.pop(0)
        self.boots += event in ("reboots during", "reboots after")
        if event in ("reboots during", "fails"):
            raise VnpuError(event)


@pytest.fixture
def boot(tmp_path, monkeypatch):
    def play(guest, console=""):
        (tmp_path / vm_files.CONSOLE_LOG).write_text(console)
        monkeypatch.setattr(booting, "Guest", lambda *_: guest)
        booting.SetUpGuest("", "", tmp_path, vm_files.GuestOrder(Spec(), ()), cloud_init=True).do()
        return guest

    return play


def test_a_failed_installation_is_reported_from_the_console(boot, tmp_path):
    script = seed.VENDOR_DATA.replace(vm_files.INSTALL_PACKAGE, "\necho Python is too old. >&2; exit 5\n")
    before_systemd = script.partition("systemctl")[0].replace("/dev/console", "console")
    assert subprocess.run(["sh", "-c", before_systemd], cwd=tmp_path).returncode == 1
    with pytest.raises(NotReady, match=r"could not install vnpu in the VM 'web': Python is too old\.$"):
        boot(PlayedGuest(silent=True), "web login: " + (tmp_path / "console").read_text().replace("\n", "\r\n"))


def test_the_wait_ends_soon_after_a_cloud_init_that_installed_no_agent(boot, monkeypatch):
    monkeypatch.setattr(booting, "_AGENT_START_TIMEOUT", 0)
    with pytest.raises(NotReady, match="leave `vendor_data` on"):
        boot(PlayedGuest(silent=True), "[ 118.9] cloud-init[416]: Cloud-init v. 22.4.2 finished at Sat, 26 Dec\r\n")


@pytest.mark.parametrize(("status", "said"), [(1, "cloud-init-output.log"), (127, "has no cloud-init")])
def test_a_failed_or_absent_cloud_init_is_a_warning(boot, caplog, status, said):
    assert boot(PlayedGuest(cloud_init=status)).set_ups == []
    assert said in caplog.text


def test_a_set_up_is_repeated_after_a_reboot_and_not_after_a_failure(boot):
    assert boot(PlayedGuest(set_ups=["reboots during", "reboots after", None])).set_ups == []
    with pytest.raises(VnpuError, match="fails"):
        boot(PlayedGuest(set_ups=["fails", None]))
