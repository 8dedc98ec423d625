"""Carrying a VM's files and its migration to another host, all through SSH."""

import contextlib
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from vnpu.fleet import remote
from vnpu.libvirt import domains, migration
from vnpu.libvirt.steps import EditDomain
from vnpu.linux import kernel, tools
from vnpu.types.errors import NotReady
from vnpu.types.journeys import Welcome

_TUNNEL_TIMEOUT = 60


def copy(destination: str, paths: list[Path]) -> None:
    """By tar, which keeps holes and owners. A file that both hosts share is left alone, since it is as new."""
    if not paths:
        return
    pack = [
        tools.require("tar"),
        "--create",
        "--sparse",
        "--format=posix",
        "--directory=/",
        "--",
        *(str(path)[1:] for path in paths),
    ]
    unpack = "tar --extract --keep-newer-files --warning=none --directory=/ && sync"
    with subprocess.Popen(pack, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as tar:
        assert tar.stdout and tar.stderr
        sent = subprocess.run([*remote.ssh_command(destination)[0], unpack], stdin=tar.stdout, capture_output=True)
        tar.stdout.close()
        said = (sent.stderr + tar.stderr.read()).decode(errors="replace")
    if sent.returncode or tar.returncode:
        raise NotReady(f"Its files could not be copied to {destination}: {tools.last_lines(said, 2)}")


@contextlib.contextmanager
def tunnel(step: EditDomain, destination: str, folder: Path, welcome: Welcome) -> Iterator[None]:
    """It ends when its input does, and so with this command, however that ends."""
    folder.mkdir(0o700)
    folder.chmod(0o711)
    ends = {migration.LIBVIRT: welcome.libvirt_socket} | {
        name: str(folder / name) for name in (migration.MEMORY, migration.DISKS)
    }
    forwards = [f"-L{folder / name}:{there}" for name, there in ends.items()]
    options = ["-oStreamLocalBindMask=0177", "-oExitOnForwardFailure=yes", "-oControlPath=none", *forwards]
    command = [*remote.ssh_command(destination, options)[0], "cat"]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True) as ssh:
        try:
            if not kernel.wait_until(lambda: all((folder / name).exists() for name in ends), _TUNNEL_TIMEOUT):
                raise NotReady(
                    f"SSH does not forward sockets to {destination}. Allow that with AllowStreamLocalForwarding."
                )
            for name in (migration.MEMORY, migration.DISKS):
                os.chown(folder / name, *domains.observe(step.uri).qemu_user)
            migration.let_qemu_use(step, folder)
            yield
        finally:
            ssh.terminate()
