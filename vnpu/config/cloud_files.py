"""Reading what people keep for a cloud: user data, public keys, and flavors as OpenStack prints them."""

import base64
import binascii
import hashlib
import re

from vnpu.config import spec_values as read
from vnpu.config.input_file import InputFile
from vnpu.config.spec_values import Keys
from vnpu.config.value import Value
from vnpu.types.catalog import Flavor, parse_title
from vnpu.types.errors import BadInput
from vnpu.types.units import MIB
from vnpu.types.vm_files import MAX_USER_DATA

_LONGEST_PROPERTIES = 1 << 16
_GZIP = b"\x1f\x8b"
_NOT_MADE = ("swap", "OS-FLV-EXT-DATA:ephemeral")
_OLD_PROPERTY = re.compile(r"([^=]{1,255})='(.{0,255}?)'(?:, |$)")  # Older clients print them as one line.


def user_data(file: InputFile) -> str:
    """In base64. cloud-init silently ignores text that has a byte-order mark, and scripts fail on CRLF."""
    data = file.content(MAX_USER_DATA) if file.data.startswith(_GZIP) else file.text(MAX_USER_DATA).encode()
    return base64.b64encode(data).decode()


def public_key(text: str) -> tuple[str, str]:
    """Its one line, and its fingerprint as ssh-keygen prints it."""
    if "PRIVATE KEY" in text:
        raise BadInput("That is a private key. Give its public half, the .pub file.")
    words = text.split()
    try:
        blob = base64.b64decode(words[1], validate=True)
        is_key = blob[4 : 4 + int.from_bytes(blob[:4])] == words[0].encode() and "\n" not in text.strip()
    except (IndexError, binascii.Error, ValueError):
        is_key = False
    if not is_key:
        raise BadInput("That is not one OpenSSH public key. It is one line, which begins like `ssh-ed25519 AAAA`.")
    return " ".join(words), "SHA256:" + base64.b64encode(hashlib.sha256(blob).digest()).decode().rstrip("=")


def flavor(file: InputFile) -> tuple[Flavor, list[str]]:
    """From `openstack flavor show -f json` or `-f yaml`, with the keys of the disks that vnpu does not make."""
    from vnpu.config import yaml_file

    root = yaml_file.load(file)
    keys: Keys = {key.text(): lambda _: None for key, _ in root.pairs()}  # Each release of OpenStack has more.
    keys |= {key: lambda size: size.text() not in ("", "0") for key in _NOT_MADE}
    keys |= {
        "name": lambda name: name.parsed(parse_title),
        "vcpus": read.number(1, 4096),
        "ram": read.number(1, 1 << 30),
        "disk": read.number(0, 1 << 20),
        "description": Value.text,
        "properties": _properties,
        "extra_specs": _properties,
    }
    found = root.fields(keys, "name", "vcpus", "ram")
    sizes = found["vcpus"], found["ram"] * MIB, found.get("disk", 0) << 30
    properties = found.get("extra_specs", {}) | found.get("properties", {})
    return Flavor(found["name"], *sizes, properties, found.get("description")), list(filter(found.get, _NOT_MADE))


def _properties(value: Value) -> dict[str, str]:
    if value.is_mapping:
        return {key.text(): setting.text() for key, setting in value.pairs()}
    if len(value.text()) > _LONGEST_PROPERTIES or _OLD_PROPERTY.sub("", value.text()):
        raise value.error("The properties are neither a mapping nor like key='value', other='value'.")
    return dict(_OLD_PROPERTY.findall(value.text()))
