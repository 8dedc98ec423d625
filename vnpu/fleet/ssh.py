"""Logging in to a host whose key is known."""

import contextlib
import logging
import os
import socket
import subprocess
from collections.abc import Iterator

import paramiko

from vnpu.fleet.errors import Unreachable
from vnpu.fleet.ssh_config import Route

_KEY_TYPES = {"ssh-ed25519": "ssh-ed25519"} | dict.fromkeys(("rsa-sha2-512", "rsa-sha2-256", "ssh-rsa"), "ssh-rsa")
_KEY_TYPES |= {name: name for name in (f"ecdsa-sha2-nistp{bits}" for bits in (256, 384, 521))}
logging.getLogger("paramiko").setLevel(logging.CRITICAL)  # It logs a traceback for what it then raises.


class _OnlyKnownKeys(paramiko.MissingHostKeyPolicy):
    def __init__(self, host: str, route: Route) -> None:
        self._host, self._route = host, route

    def missing_host_key(self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey) -> None:
        if key.get_base64() not in self._route.host_keys:
            raise Unreachable(
                f"The host key of {self._host} is not the known one, so this may be another machine. If it was "
                f"changed on purpose, run `ssh-keygen -R '{self._route.known_as}'`, and log in once with ssh."
            )


@contextlib.contextmanager
def logged_in(host: str, route: Route) -> Iterator[paramiko.Transport]:
    if not route.host_keys:
        raise Unreachable(
            f"No host key of {host} is known, or it is revoked. Log in once with ssh, or add the key of "
            f"'{route.known_as}' to known_hosts."
        )
    if route.agent:
        os.environ["SSH_AUTH_SOCK"] = route.agent  # paramiko takes it from nowhere else.
    with contextlib.ExitStack() as cleanup:
        line = cleanup.enter_context(_through(route.proxy)) if route.proxy else None
        client = cleanup.enter_context(paramiko.SSHClient())
        client.set_missing_host_key_policy(_OnlyKnownKeys(host, route))
        # Else the host might offer a key of a type that was never saved.
        unknown = [name for name, kind in _KEY_TYPES.items() if kind not in route.host_keys.values()]
        try:
            client.connect(
                route.hostname,
                route.port,
                route.user,
                key_filename=route.key_files,
                allow_agent=bool(route.agent),
                look_for_keys=False,
                sock=line,
                timeout=route.connect_timeout,
                banner_timeout=route.connect_timeout,
                disabled_algorithms={"keys": unknown},
            )
        except (paramiko.SSHException, OSError, EOFError, ValueError) as error:
            transport = client.get_transport()
            if transport is not None and transport.is_active() and transport.initial_kex_done:
                fix = "Run `ssh-copy-id` for it, or `ssh-add` if your key has a passphrase."
                raise Unreachable(f"{host} accepts none of your keys for the user {route.user}. {fix}") from error
            reason = str(getattr(error, "strerror", None) or error).rstrip(".") or "it hung up"
            raise Unreachable(f"Cannot reach {host} by SSH: {reason}. See that `ssh {host}` works.") from error
        transport = client.get_transport()
        assert transport is not None
        yield transport


@contextlib.contextmanager
def _through(command: str) -> Iterator[socket.socket]:
    """paramiko's ProxyCommand uses no shell, and spins once its program has ended."""
    ours, theirs = socket.socketpair()
    with theirs:
        # In a session of its own, so that it outlasts Ctrl-C and carries the rollback's messages.
        proxy = subprocess.Popen(
            ["sh", "-c", f"exec {command}"], stdin=theirs.fileno(), stdout=theirs.fileno(), start_new_session=True
        )
    try:
        with ours:
            yield ours
    finally:
        proxy.terminate()
        proxy.wait()
