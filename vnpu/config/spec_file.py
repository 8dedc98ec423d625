"""Reading a spec file. Paths in it are relative to the file."""

import os
import re
import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from vnpu.config import checks, cloud_files, nova_properties
from vnpu.config import spec_values as read
from vnpu.config.input_file import InputFile
from vnpu.config.spec_values import Keys
from vnpu.config.value import Value
from vnpu.types import spec as specs
from vnpu.types import transports
from vnpu.types.engines import PROVIDERS, Engine
from vnpu.types.errors import BadInput
from vnpu.types.platforms import PLATFORMS, PlatformDevice
from vnpu.types.spec import (
    CardSpec,
    CloudInit,
    ContainerSpec,
    DiskSpec,
    Image,
    Network,
    SliceSpec,
    Spec,
    VmSpec,
    Volume,
)
from vnpu.types.units import parse_mac, require_address

_MOST_VCPUS, _MOST_CARDS, _MOST_VMS = 4096, 1024, 1024
_LONGEST_SERIAL = 20
_LONGEST_COMMAND_LINE = 1 << 14  # Splitting one takes time by the square of its longest word.
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")
_IMAGE_NAME = re.compile(r"[a-z0-9][A-Za-z0-9_./:@-]*")
_PORT = re.compile(r"[0-9a-f.:\[\]-]*[0-9](/(tcp|udp|sctp))?")


def load_spec(file: InputFile | Path) -> Spec:
    from vnpu.config import yaml_file  # Here, since the commands that make a spec of their options do without.

    file = InputFile.read(file) if isinstance(file, Path) else file
    return read_spec(yaml_file.load(file), None if file.is_stream else str(file.path.resolve()))


def read_spec(root: Value, origin: str | None = None) -> Spec:
    keys: Keys = {
        "name": read.name,
        "cards": read.list_of(_card, _MOST_CARDS),
        "slices": read.list_of(_named_slice),
        "vms": read.list_of(_vm, _MOST_VMS),
        "containers": read.list_of(_container),
    }
    fields = root.fields(keys)
    if "name" in fields:
        return Spec(origin=fields.pop("name"), former_origins=(origin,) if origin else (), **fields)
    return Spec(origin=origin, **fields)


def _card(value: Value) -> CardSpec:
    return card_change(value, whole=True)(CardSpec("", (), 0))


def card_change(value: Value, whole: bool = False) -> Callable[[CardSpec], CardSpec]:
    """What is left out stays as it is, but naming an engine drops the settings of the one before."""
    hardware: Keys = {"cpus": read.cpus, "memory": read.size, "sandbox": read.boolean, "engine": _engine_fields}
    hardware |= {"hold_programs": read.boolean}
    keys: Keys = {
        "name": read.name,
        "emulated": lambda emulated: emulated.fields(hardware, *("cpus", "memory") * whole),
        "platform": lambda platform: platform.parsed(_platform_device),
        "memory": read.size,
        "policy": read.policy,
        "max_instances": read.number(1, 9999),
    }
    fields = value.fields(keys, *("name",) * whole)
    if whole and ("emulated" in fields) == ("platform" in fields):
        raise value.error("A card needs one of the keys 'emulated' and 'platform', and not both.")
    if whole and fields.keys() >= {"emulated", "memory"}:
        raise value.error("An emulated card's memory goes under 'emulated'. Move it there.")
    fields |= fields.pop("emulated", {})
    engine = fields.pop("engine", {})
    return lambda card: replace(card, engine=replace(Engine() if "name" in engine else card.engine, **engine), **fields)


def _platform_device(text: str) -> PlatformDevice:
    name, _, index = text.strip().lower().replace("_", "-").partition(":")
    if name not in PLATFORMS or not re.fullmatch(" ?[0-9]{1,4}", index):
        raise BadInput(f"{text[:80]!r} is not a platform's device. Write NAME:N, with one of {', '.join(PLATFORMS)}.")
    return PlatformDevice(name, int(index))


def _engine_fields(value: Value) -> dict[str, object]:
    keys: Keys = {
        "name": read.one_of(*PROVIDERS),
        "device": lambda device: device.parsed(require_address),
        "path": read.path,
        "options": lambda options: {key.text(): setting.text() for key, setting in options.pairs()},
        "preemption_level": read.number(1, 3),
        "memory_cap": read.boolean,
    }
    return value.fields(keys) if value.is_mapping else {"name": keys["name"](value)}


def _named_slice(value: Value) -> SliceSpec:
    return read.slice_spec(value, "name")


def read_volume(value: Value) -> Volume:
    source, target, *options = [*value.text().split(":"), ""]
    if not source or not target.startswith("/") or options[:-1] not in ([], ["ro"], ["rw"]):
        raise value.error(f"'{value.text()}' is not SOURCE:/TARGET or SOURCE:/TARGET:ro.")
    is_path = "/" in source or source.startswith((".", "~"))
    return Volume(read.path(value, source) if is_path else source, target, "ro" in options)


def _file(value: Value) -> Volume:
    volume = read_volume(value)
    return replace(volume, source=read.path(value, volume.source))


def read_image(value: Value) -> Image:
    path = read.path(value)
    if os.path.isdir(path):
        return Image("folder", path)
    if os.path.isfile(path) or not _IMAGE_NAME.fullmatch(value.text()) or value.text().endswith(".tar"):
        return Image("archive", path)
    return Image("name", value.text())


def _command(value: Value) -> tuple[str, ...]:
    if not value.is_list and len(value.text()) > _LONGEST_COMMAND_LINE:
        raise value.error(f"The command is over {_LONGEST_COMMAND_LINE} characters long. Write it as a list.")
    try:
        return read.list_of(Value.text)(value) if value.is_list else tuple(shlex.split(value.text()))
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
    keys: Keys = {
        "name": read.name,
        "image": read_image,
        "slice": read.slice_spec,
        "command": _command,
        "env": _env,
        "volumes": read.list_of(read_volume),
        "ports": read.list_of(_port),
        "network": read.name,
    }
    container = ContainerSpec(**value.fields(keys, "name", "image"))
    value.blamed(checks.check_container, container)
    if container.slice is not None and not container.slice.name:
        return replace(container, slice=replace(container.slice, name=container.name))
    return container


def _transport(value: Value) -> str | None:
    name = read.one_of(transports.AUTO, *transports.TRANSPORTS)(value)
    return None if name == transports.AUTO else name


def _network(value: Value) -> Network:
    def vlans(given: Value) -> tuple[int, ...]:
        return tuple(map(read.number(1, 4094), given.items() if given.is_list else [given]))

    keys: Keys = {"network": Value.text, "bridge": Value.text, "mac": lambda mac: mac.parsed(parse_mac)}
    fields = value.fields(keys | {"vlan": vlans, "ovs": read.boolean})
    mac, numbers, is_ovs = fields.pop("mac", None), fields.pop("vlan", ()), fields.pop("ovs", False)
    if len(fields) != 1:
        raise value.error("An interface joins either a `network` of libvirt's or a `bridge`. Give one of the two.")
    return Network(*fields.popitem(), mac, numbers, is_ovs)


def _disk(value: Value) -> DiskSpec:
    keys: Keys = {"name": read.name, "size": read.size, "pool": Value.text, "path": read.path}
    fields = value.fields(keys | {"format": read.one_of("qcow2", "raw"), "read_only": read.boolean}, "name")
    if ("size" in fields) == ("path" in fields) or {"pool", "path"} <= set(fields):
        raise value.error("A disk has either a `size`, and if wanted a `pool`, or a `path`.")
    if "path" in fields and "format" not in fields:  # A guest can make a raw disk look like any format.
        raise value.error("Give the `format` of a disk that has a `path`: qcow2 or raw.")
    if len(fields["name"]) > _LONGEST_SERIAL or "." in fields["name"]:
        raise value.error(f"A disk's name is its serial number. Use {_LONGEST_SERIAL} characters at most, and no dot.")
    return DiskSpec(**fields)


def _cloud_init(value: Value) -> CloudInit:
    keys: Keys = {
        "user_data": lambda file: cloud_files.user_data(InputFile.read(Path(read.path(file)))),
        "ssh_keys": read.list_of(lambda key: key.parsed(cloud_files.public_key)[0]),
    }
    return CloudInit(**value.fields(keys))


def _vm_keys() -> Keys:
    return {
        "image": read.path,
        "kernel": read.path,
        "initrd": read.path,
        "cmdline": Value.text,
        "firmware": read.one_of("bios", "efi"),
        "arch": read.one_of("x86_64", "aarch64"),
        "virt_type": read.one_of("kvm", "qemu"),
        "emulator": read.path,
        "transport": _transport,
        "disk": read.size,
        "networks": read.list_of(_network),
        "cloud_init": _cloud_init,
        "disks": read.list_of(_disk, 23),
        "cdrom": read.path,
        "graphics": read.one_of("vnc", "spice"),
        "tpm": read.boolean,
        "secure_boot": read.boolean,
        "autostart": read.boolean,
        "cpu_model": Value.text,
        "machine": Value.text,
        "xml": Value.text,
        "iothreads": read.number(0, 64),
        "iommu": read.boolean,
        "agent": read.boolean,
        "start": read.boolean,
        "files": read.list_of(_file),
        "containers": read.list_of(_container),
        "name": lambda name: name,
        "description": _description,
        "existing": read.boolean,
        "pins": read.one_of("auto", "keep", "replace"),
        "vcpus": read.number(1, _MOST_VCPUS),
        "max_vcpus": read.number(1, _MOST_VCPUS),
        "memory": read.size,
        "current_memory": read.size,
        "cpu_policy": nova_properties.cpu_policy,
        "cpu_share": read.share,
        "properties": nova_properties.vm_fields,
        "spare_ports": read.number(0, 16),
        "slices": read.list_of(_named_slice),
    }


def _vm(value: Value) -> VmSpec:
    fields = value.fields(_vm_keys(), "name")
    properties = fields.pop("properties", {})
    fields["slices"] = (*fields.get("slices", ()), *properties.pop("slices", ()))
    if "cpu_policy" in fields and properties.get("cpu_policy", fields["cpu_policy"]) != fields["cpu_policy"]:
        raise value.error("`cpu_policy` and hw:cpu_policy disagree. Keep one.")
    if fields.get("existing") and (given := [key for key in specs.NEW_ONLY if key in fields]):
        raise value.error(f"An existing domain keeps its own boot and disks. Remove {', '.join(given)}.")
    # A domain that exists has whatever name libvirt allowed it.
    fields["name"] = fields["name"].text() if fields.get("existing") else read.name(fields["name"])
    vm = VmSpec(**fields | properties)
    value.blamed(checks.check_vm, vm)
    return vm


def _description(value: Value) -> str:
    if _NOT_IN_XML.search(value.text()):
        raise value.error("The description has a control character, which XML cannot hold. Remove it.")
    return value.text()
