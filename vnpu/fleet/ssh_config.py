"""How the user's SSH configuration says to reach a host.

OpenSSH itself is asked, since paramiko's own readers pass over Include, wildcards in known_hosts and revoked keys.
"""

import os
import pwd
import re
import shlex
from collections import defaultdict
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from vnpu.host import tools
from vnpu.model.errors import BadInput

SCHEME = "qemu+ssh"
_CONNECT_TIMEOUT = 20
_ALIVE_INTERVAL = 10


class Address(NamedTuple):
    host: str
    user: str | None
    port: int | None
    key_file: str | None
    program: str
    libvirt_uri: str  # As it is on that host.

    @classmethod
    def of(cls, uri: str) -> "Address":
        try:
            parts = urlsplit(uri)
            port, options = parts.port, dict(parse_qsl(parts.query))
            # Not `hostname`, which loses the capitals that a Host pattern may have.
            host = re.sub(r":[0-9]*$", "", parts.netloc.rpartition("@")[2]).strip("[]")
            user = unquote(parts.username or "")
            # Both may end up in a ProxyCommand.
            if parts.scheme != SCHEME or not re.fullmatch(r"\w[\w.:%-]* (\w[\w.@-]*)?", f"{host} {user}"):
                raise ValueError
        except ValueError:
            raise BadInput(f"{uri!r} names no host. Write it like {SCHEME}://[USER@]HOST[:PORT]/system.") from None
        socket = f"?{urlencode({'socket': options['socket']}, safe='/')}" if "socket" in options else ""
        there = f"qemu://{parts.path or '/system'}{socket}"
        return cls(host, user or None, port, options.get("keyfile"), options.get("vnpu", "vnpu"), there)


class Route(NamedTuple):
    hostname: str
    port: int
    user: str
    key_files: list[str]
    agent: str | None  # Its socket.
    proxy: str | None  # A command that is the connection.
    known_as: str
    host_keys: dict[str, str]  # The type of each, by its base64.
    connect_timeout: float
    alive_interval: float
    patience: float  # After this long in silence, the other end counts as gone.


def route_to(address: Address) -> Route:
    given = {"-l": address.user, "-p": address.port, "-i": address.key_file}
    flags = [word for flag, value in given.items() if value for word in (flag, str(value))]
    lines: dict[str, list[str]] = defaultdict(list)
    for line in tools.run("ssh", "-G", *flags, "--", address.host).stdout.splitlines():
        key, _, value = line.partition(" ")
        lines[key] += [value] * (value != "none" or key == "identityagent")
    first = {key: values[0] for key, values in lines.items() if values}
    me, hostname, port = pwd.getpwuid(os.getuid()), first["hostname"], int(first["port"])
    tokens = {"h": hostname, "p": str(port), "r": first["user"], "n": address.host, "d": me.pw_dir, "u": me.pw_name}

    def expanded(text: str) -> str:
        text = re.sub(r"^~(?=/)", "%d", text)
        return re.sub(r"%(.)", lambda token: (tokens | {"%": "%"}).get(token[1], token[0]), text)

    known_as = first.get("hostkeyalias") or (hostname if port == 22 else f"[{hostname}]:{port}")
    files = [path for key in ("userknownhostsfile", "globalknownhostsfile") for path in first.get(key, "").split()]
    agent = os.path.expandvars(expanded(first.get("identityagent", "SSH_AUTH_SOCK")))
    interval = int(first.get("serveraliveinterval", 0)) or _ALIVE_INTERVAL
    return Route(
        hostname,
        port,
        first["user"],
        key_files=list(filter(os.path.isfile, map(expanded, lines["identityfile"]))),
        agent={"none": None, "SSH_AUTH_SOCK": os.environ.get("SSH_AUTH_SOCK")}.get(agent, agent),
        proxy=expanded(first.get("proxycommand", "")) or _jump(first.get("proxyjump"), hostname, port),
        known_as=known_as,
        host_keys=_host_keys(known_as, list(map(expanded, files))),
        connect_timeout=int(first.get("connecttimeout", 0)) or _CONNECT_TIMEOUT,
        alive_interval=interval,
        patience=interval * (max(int(first.get("serveralivecountmax", 3)), 1) + 1),
    )


def _jump(hops: str | None, hostname: str, port: int) -> str | None:
    if hops is None:
        return None
    earlier, _, last = hops.rpartition(",")
    through = ["-J", earlier] if earlier else []
    return shlex.join(["ssh", "-o", "BatchMode=yes", *through, "-W", f"[{hostname}]:{port}", f"ssh://{last}"])


def _host_keys(name: str, files: list[str]) -> dict[str, str]:
    found = [tools.run("ssh-keygen", "-F", name, "-f", path, check=False) for path in filter(os.path.isfile, files)]
    entries = [line.split() for one in found for line in one.stdout.splitlines() if not line.startswith("#")]
    revoked = {words[3] for words in entries if len(words) > 3 and words[0] == "@revoked"}
    plain = [words for words in entries if len(words) > 2 and not words[0].startswith("@")]
    return {key: kind for _, kind, key, *_ in plain if key not in revoked}
