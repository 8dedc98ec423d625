"""Reading a spec file. Paths in it are relative to the file."""

import os
import re
import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from vnpu.host import yaml_tree
from vnpu.host.yaml_tree import Value
from vnpu.model import units
from vnpu.model.spec import CardSpec, ContainerSpec, Image, SliceSpec, Spec, VmSpec, Volume

T = TypeVar("T")
Reader = Callable[[Value], T]
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_IMAGE_NAME = re.compile(r"[a-z0-9][A-Za-z0-9_./:@-]*")
_PORT = re.compile(r"[0-9a-f.:\[\]-]*[0-9](/(tcp|udp|sctp))?")


def load_spec(path: Path) -> Spec:
    keys: dict[str, Reader[object]] = {
        "name": _name,
        "cards": _list(_card),
        "slices": _list(_named_slice),
        "vms": _list(_vm),
        "containers": _list(_container),
    }
    fields = yaml_tree.load(path).fields(keys)
    return Spec(origin=fields.pop("name", str(path.resolve())), **fields)


def _list(read: Reader[T]) -> Reader[tuple[T, ...]]:
    return lambda value: tuple(read(item) for item in value.items())


def _one_of(*choices: str) -> Reader[str]:
    def read(value: Value) -> str:
        if value.text().lower() not in choices:
            raise value.error(f"'{value.text()}' is not one of {', '.join(choices)}.")
        return value.text().lower()

    return read


def _name(value: Value) -> str:
    return value.parsed(units.parse_name)


def _size(value: Value) -> int:
    return value.parsed(units.parse_size)


def _boolean(value: Value) -> bool:
    return _BOOLEANS[_one_of(*_BOOLEANS)(value)]


def _count(value: Value) -> int:
    if not re.fullmatch(r"[0-9]{1,4}", value.text()) or int(value.text()) == 0:
        raise value.error(f"'{value.text()}' is not a whole number from 1 to 9999.")
    return int(value.text())


def _path(value: Value, text: str | None = None) -> str:
    return os.path.normpath(value.folder / os.path.expanduser(text or value.text()))


def _card(value: Value) -> CardSpec:
    hardware: dict[str, Reader[object]] = {
        "cpus": lambda cpus: cpus.parsed(units.parse_cpus),
        "memory": _size,
        "sandbox": _boolean,
    }
    keys: dict[str, Reader[object]] = {
        "name": _name,
        "emulated": lambda emulated: emulated.fields(hardware, "cpus", "memory"),
        "policy": Value.text,
        "max_instances": _count,
    }
    fields = value.fields(keys, "name", "emulated")
    return CardSpec(**fields.pop("emulated"), **fields)


def _slice(value: Value, *required: str) -> SliceSpec:
    keys: dict[str, Reader[object]] = {
        "name": _name,
        "card": Value.text,
        "from": _name,
        "share": lambda share: share.parsed(units.parse_share),
        "memory": _size,
        "via": _one_of("passthrough", "sriov", "mdev"),
    }
    fields = value.fields(keys, *required)
    if "card" in fields and "from" in fields:
        raise value.error("A slice is cut from a `card` or `from` another slice. Keep one of the two.")
    if "share" not in fields and "from" not in fields and fields.get("via") != "passthrough":
        raise value.error("The key 'share' is missing. Add it, or `via: passthrough` for a whole card.")
    return SliceSpec(name=fields.pop("name", ""), parent=fields.pop("from", None), **fields)


def _named_slice(value: Value) -> SliceSpec:
    return _slice(value, "name")


def _volume(value: Value) -> Volume:
    source, target, *options = [*value.text().split(":"), ""]
    if not source or not target.startswith("/") or options[:-1] not in ([], ["ro"], ["rw"]):
        raise value.error(f"'{value.text()}' is not SOURCE:/TARGET or SOURCE:/TARGET:ro.")
    is_path = "/" in source or source.startswith((".", "~"))
    return Volume(_path(value, source) if is_path else source, target, "ro" in options)


def _file(value: Value) -> Volume:
    volume = _volume(value)
    return replace(volume, source=_path(value, volume.source))


def _image(value: Value) -> Image:
    path = _path(value)
    if os.path.isdir(path):
        return Image("folder", path)
    if os.path.isfile(path) or not _IMAGE_NAME.fullmatch(value.text()) or value.text().endswith(".tar"):
        return Image("archive", path)
    return Image("name", value.text())


def _command(value: Value) -> tuple[str, ...]:
    try:
        return _list(Value.text)(value) if value.is_list else tuple(shlex.split(value.text()))
    except ValueError as error:
        raise value.error(f"The command cannot be split into words ({error}). Write it as a list.") from error


def _env(value: Value) -> dict[str, str]:
    if value.is_list:
        entries = [(item, *item.text().partition("=")) for item in value.items()]
    else:
        entries = [(key, key.text(), "=", setting.text()) for key, setting in value.pairs()]
    for place, name, equals, _ in entries:
        if not equals or not re.fullmatch(r"[^=\s*]+", name):
            raise place.error(f"'{name}' does not set a variable. Write NAME: value, or - NAME=value.")
    return {name: setting for _, name, _, setting in entries}


def _port(value: Value) -> str:
    if not _PORT.fullmatch(value.text()):
        raise value.error(f"'{value.text()}' is not a port. Write it like 8080:80 or 127.0.0.1:8080:80.")
    return value.text()


def _container(value: Value) -> ContainerSpec:
    keys: dict[str, Reader[object]] = {
        "name": _name,
        "image": _image,
        "slice": _slice,
        "command": _command,
        "env": _env,
        "volumes": _list(_volume),
        "ports": _list(_port),
        "network": _name,
    }
    container = ContainerSpec(**value.fields(keys, "name", "image"))
    if container.image.kind == "folder" and not container.command:
        raise value.error("A root folder has no command of its own. Add `command`.")
    if container.slice is not None and not container.slice.name:
        return replace(container, slice=replace(container.slice, name=container.name))
    return container


def _vm(value: Value) -> VmSpec:
    keys: dict[str, Reader[object]] = {
        "name": _name,
        "vcpus": _count,
        "memory": _size,
        "cpu_policy": _one_of("shared", "dedicated"),
        "image": _path,
        "kernel": _path,
        "initrd": _path,
        "cmdline": Value.text,
        "firmware": _one_of("bios", "efi"),
        "iommu": _boolean,
        "agent": _boolean,
        "start": _boolean,
        "slices": _list(_named_slice),
        "files": _list(_file),
        "containers": _list(_container),
    }
    vm = VmSpec(**value.fields(keys, "name"))
    if (vm.initrd or vm.cmdline) and not vm.kernel:
        raise value.error("`initrd` and `cmdline` go with `kernel`. Add it, or remove them.")
    if (vm.files or vm.containers) and not vm.has_guest_side:
        raise value.error("`files` and `containers` need an `image`, and `agent` left on.")
    if not (vm.cmdline + (vm.image or "")).isprintable():
        raise value.error("`cmdline` and `image` must each be one line of printable text.")
    return vm
