"""Reading a host's settings."""

import re
from dataclasses import replace
from pathlib import Path

from vnpu.config import alert_settings, nova_properties, user_code, yaml_file
from vnpu.config import spec_values as read
from vnpu.config.input_file import InputFile
from vnpu.config.spec_values import Keys
from vnpu.config.value import Value
from vnpu.types import transports
from vnpu.types.settings import Fleet, Rule, Settings
from vnpu.types.spec import DeviceMatch, SliceSpec


def load_settings(path: Path) -> Settings:
    keys: Keys = {
        "reserved_cpus": read.cpus,
        "shared_cpus": read.cpus,
        "reserved_memory": read.size,
        "memory_ratio": _ratio,
        "strategy": read.one_of("pack", "spread"),
        "rule": _rule,
        "aliases": _aliases,
        "resources": lambda classes: {name.text(): read.slice_spec(unit) for name, unit in classes.pairs()},
        "templates": lambda templates: {read.name(name): _template(size) for name, size in templates.pairs()},
        "blank_bitstreams": read.list_of(read.path),
        "fleet": _fleet,
        "alerts": alert_settings.rules,
        "receivers": read.list_of(alert_settings.receiver),
        "emulator": read.path,
        "pci_id": lambda value: "{:04x}:{:04x}".format(*value.parsed(transports.parse_pci_id)),
    }
    root = yaml_file.load_or_none(InputFile.read(path))
    return Settings() if root is None else Settings(**root.fields(keys))


def _ratio(value: Value) -> float:
    if not re.fullmatch(r"[1-9][0-9]?(\.[0-9]+)?", value.text()):
        raise value.error(f"'{value.text()}' is not a ratio. Give a number from 1 to 99, such as 1.5.")
    return float(value.text())


def _template(value: Value) -> SliceSpec:
    return SliceSpec("", **value.fields({"share": read.share, "memory": read.size}, "share"))


def _fleet(value: Value) -> Fleet:
    keys: Keys = {
        "placement": lambda url: read.url("https?", "http://controller:8778")(url).rstrip("/"),
        "uri": lambda uri: read.url(r"qemu\+ssh", "qemu+ssh://HOST/system")(uri).rstrip("/"),
        "token_file": read.path,
        "cpu_ratio": read.number(1, 64),
    }
    return Fleet(**value.fields(keys, "placement"))


def _aliases(value: Value) -> dict[str, DeviceMatch]:
    """As in nova.conf, entries of one name match any of their devices, and must agree in the rest."""
    keys: Keys = {
        "name": lambda name: name.text().strip(),
        "vendor_id": _pci_id,
        "product_id": _pci_id,
        "resource_class": _pci_class,
        "device_type": read.one_of("type-pci", "type-pf", "type-vf"),
        "numa_policy": nova_properties.affinity,
        "capability_type": read.one_of("pci"),
        "live_migratable": read.one_of("no", "false"),
    }
    aliases: dict[str, DeviceMatch] = {}
    for item in value.items():
        fields = item.fields(keys, "name")
        name, ids = fields["name"], fields.get("resource_class") or (fields.get("vendor_id"), fields.get("product_id"))
        if ids[0] is None:
            raise item.error(f"The alias '{name}' would match any device. Give it a `vendor_id`.")
        new = DeviceMatch(ids[0], ids[1], fields.get("device_type"), fields.get("numa_policy"))
        old = aliases.setdefault(name, new)
        if (old.device_type, old.affinity or "legacy") != (new.device_type, new.affinity or "legacy"):
            raise item.error(
                f"The entries of the alias '{name}' differ in device_type or numa_policy. Make them agree."
            )
        if old is not new:
            aliases[name] = replace(old, more_ids=(*old.more_ids, ids))
    return aliases


def _pci_class(value: Value) -> tuple[int, int]:
    if not (match := DeviceMatch.of_class(value.text().upper())):
        raise value.error(f"Only Nova's own settings say what {value.text()} is. Give `vendor_id` and `product_id`.")
    return match.vendor or 0, match.device or 0


def _pci_id(value: Value) -> int:
    if not re.fullmatch(r"(0x)?[0-9a-f]{1,4}", value.text().lower()):
        raise value.error(f"'{value.text()}' is not a PCI id. Write four hex digits, as `lspci -nn` shows them.")
    return int(value.text(), 16)


def _rule(value: Value) -> Rule:
    return value.parsed(lambda text: user_code.load(user_code.anchored(str(text), value.folder)))
