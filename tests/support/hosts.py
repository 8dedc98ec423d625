"""Hosts made of namespaces, each with its own libvirt and sshd, on a LAN that has no way out."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import yaml

from tests.support.machine import CARD_CPU, CHECKOUT, eventually

PATH = f"{sys.prefix}/bin:/usr/sbin:/usr/bin:/sbin:/bin"
ADDRESSES = {name: f"192.0.2.{number}" for number, name in enumerate(("desk", "alpha", "beta", "gamma"), 1)}
_IMAGES = "/var/lib/libvirt/images"
_NAMESPACES = ("--mount", "--uts", "--net")
# Process 1 of a host. Nothing that it mounts or writes is seen by the machine that runs the tests.
_BOOT = """
set -e
here=$1
hostname "$2"
umount --lazy /sys
mount -t sysfs sysfs /sys
[ ! -d /sys/module/apparmor ] || mount -t securityfs securityfs /sys/kernel/security
mount -t tmpfs -o mode=755 tmpfs /run
mkdir -p "$here/etc" "$here/etc.work" /run/sshd
mount -t overlay -o "lowerdir=/etc,upperdir=$here/etc,workdir=$here/etc.work" overlay /etc
for folder in /etc/libvirt/qemu /var/lib/libvirt /var/log/libvirt /var/tmp; do
    mkdir -p "$here/own$folder"
    mount --bind "$here/own$folder" "$folder"
done
chmod 1777 /var/tmp
for folder in /var/lib/swtpm-localca /var/log/swtpm; do
    [ ! -d $folder ] || mount -t tmpfs tmpfs $folder
done
sed -i "s|^root:.*|root:*:0:0::$here/home:/bin/sh|" /etc/passwd
cat "$here/hosts" > /etc/hosts
if [ -e /dev/kvm ] && [ -z "$(find /dev/kvm -perm -g=rw)" ]; then  # As in scripts/lib.sh.
    mknod -m 600 /run/no-kvm c 1 3
    mount --bind /run/no-kvm /dev/kvm
fi
ip link set lo up
echo up
exec 3<&0
cat <&3 & wait $!  # It reaps orphans meanwhile, and the host ends with the tests, however they end.
"""


class Host:
    def __init__(self, lan, name):
        self.name, self.address, self.uri = name, ADDRESSES[name], f"qemu+ssh://{name}/system"
        self.folder, self._lan = lan.folder / name, lan
        self.home = self.folder / "home"
        (self.home / ".ssh").mkdir(parents=True)
        (self.folder / "hosts").write_text("".join(f"{at} {item}\n" for item, at in ADDRESSES.items()))
        self.environment = {"PATH": PATH, "HOME": str(self.home), "LC_ALL": "C.UTF-8"}
        self.environment |= {"VNPU_STATE_DIR": f"{self.folder}/state", "VNPU_SETTINGS": f"{self.folder}/settings.yaml"}
        self.configure()
        self.power_on()
        # libvirt does not migrate between hosts that have one identity.
        self.sh(f"echo 'host_uuid = \"{uuid.uuid5(uuid.NAMESPACE_DNS, name)}\"' >> /etc/libvirt/libvirtd.conf")

    def power_on(self):
        command = ["unshare", *_NAMESPACES, "--pid", "--kill-child", "--mount-proc", "sh", "-c", _BOOT, "boot"]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self._holder = subprocess.Popen([*command, self.folder, self.name], text=True, **pipes)
        assert self._holder.stdout.readline() == "up\n", self._holder.stderr.read()
        self._init = int(Path(f"/proc/{self._holder.pid}/task/{self._holder.pid}/children").read_text())
        self._lan.ip(f"link add {self.name} master lan type veth peer name eth0 netns {self._init}")
        self.sh(f"ip address add {self.address}/24 dev eth0 && ip link set eth0 up")
        self.plug(True)

    def power_off(self):
        if self._holder.poll() is None:
            self._lan.ip(f"link delete {self.name}")
            os.kill(self._init, 9)
            self._holder.communicate()

    def plug(self, is_in):
        self._lan.ip(f"link set {self.name} {'up' if is_in else 'down'}")

    def start_libvirt(self, libvirtd="libvirtd"):
        self.sh(f"mkdir -p /var/lib/libvirt/images && virtlogd --daemon && {libvirtd} --daemon")
        eventually(lambda: self.sh("virsh version", status=None).returncode == 0, 60)

    def start_sshd(self):
        self.sh("[ -e .ssh/host_key ] || ssh-keygen -q -t ed25519 -N '' -f .ssh/host_key")
        variables = " ".join(f"{name}={value}" for name, value in self.environment.items())
        lines = [f"HostKey {self.home}/.ssh/host_key", f"SetEnv {variables}", "StrictModes no", "MaxStartups 100"]
        lines += ["PasswordAuthentication no", "KbdInteractiveAuthentication no"]
        (self.folder / "sshd_config").write_text("\n".join(lines) + "\n")
        self.sh(f"/usr/sbin/sshd -f {self.folder}/sshd_config -E {self.folder}/sshd.log")
        eventually(lambda: self.sh("ss -Hltn sport 22").stdout)

    def meet(self, other):
        """Exchange keys, so that this host can log in to the other."""
        self.sh("[ -e .ssh/id_ed25519 ] || ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519")
        with (other.home / ".ssh/authorized_keys").open("a") as file:
            file.write((self.home / ".ssh/id_ed25519.pub").read_text())
        with (self.home / ".ssh/known_hosts").open("a") as file:
            file.write(f"{other.name} {(other.home / '.ssh/host_key.pub').read_text()}")

    def configure(self, **settings):
        (self.folder / "settings.yaml").write_text(yaml.safe_dump(settings))

    @property
    def entrance(self):
        return ["nsenter", f"--target={self._init}", *_NAMESPACES, "--pid", f"--wdns={self.home}"]

    def start(self, *command, **options):
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        return subprocess.Popen([*self.entrance, *map(str, command)], env=self.environment, text=True, **options)

    def call(self, *command, status=0, input=""):
        process = self.start(*command, stdin=subprocess.PIPE)
        output, errors = process.communicate(input)
        assert "Traceback" not in errors, errors
        assert status is None or process.returncode == status, errors + output
        return subprocess.CompletedProcess(command, process.returncode, output, errors)

    def sh(self, script, **options):
        return self.call("sh", "-c", script, **options)

    def run(self, *arguments, **options):
        return self.call("vnpu", *arguments, **options)

    def crash(self, point, *arguments, instead=None):
        """Run vnpu up to one of the boundaries in crash.py, and return its exit status."""
        program = ["env", f"--chdir={CHECKOUT}", *[f"INSTEAD={instead}"] * bool(instead), sys.executable]
        return self.call(*program, "-m", "tests.support.crash", point, *arguments, status=None).returncode

    def settle(self):
        """Wait until its moves are settled, with no help."""
        eventually(lambda: not list(self.folder.glob("state/journey-*")), 180)

    def json(self, *arguments):
        return json.loads(self.run(*arguments, "--json").stdout)

    def names(self, *arguments):
        return [row["name"] for row in self.json(*arguments)]

    def vm_files(self):
        """The folders of its VMs, without those of its images."""
        return sorted(path.name for path in (self.folder / "own/var/lib/libvirt/images").glob("vnpu-????????-*"))


class Lan:
    def __init__(self, folder, holder):
        self.folder, self._holder, self.hosts = folder, holder, []
        self.ip("link add lan up type bridge")

    def ip(self, words):
        subprocess.run(["nsenter", f"--target={self._holder.pid}", "--net", "ip", *words.split()], check=True)

    def host(self, name):
        self.hosts.append(Host(self, name))
        return self.hosts[-1]


@contextlib.contextmanager
def private_lan():
    command = ["unshare", "--net", "sh", "-c", "echo up; read _"]
    with contextlib.ExitStack() as cleanup:
        folder = Path(tempfile.mkdtemp(prefix="vnpu-lan-"))
        cleanup.callback(shutil.rmtree, folder)
        folder.chmod(0o755)
        holder = cleanup.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert holder.stdout.readline() == b"up\n", "This tier needs root, and a kernel with namespaces."
        lan = Lan(folder, holder)
        try:
            yield lan
        finally:
            for host in lan.hosts:
                host.power_off()


@contextlib.contextmanager
def two_hosts(libvirtd="libvirtd", shares_storage=False):
    """Each has a card, and can log in to the other. libvirt takes a folder as shared only from 10.10."""
    with private_lan() as lan:
        hosts = lan.host("alpha"), lan.host("beta")
        for host in hosts:
            (host.home / ".ssh/config").write_text("ServerAliveInterval 2\nServerAliveCountMax 4\nConnectTimeout 5\n")
            if shares_storage:
                host.sh(f"mkdir -p {lan.folder}/shared {_IMAGES} && mount --bind {lan.folder}/shared {_IMAGES}")
                host.sh(f"echo 'shared_filesystems = [\"{_IMAGES}\"]' >> /etc/libvirt/qemu.conf")
            host.start_libvirt(libvirtd)
            host.start_sshd()
            host.run("card-create", f"{host.name}0", "--cpus", CARD_CPU, "--memory", "1GiB")
        for host, other in itertools.permutations(hosts):
            host.meet(other)
        yield hosts
