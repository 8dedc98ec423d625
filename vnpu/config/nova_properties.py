"""Reading Nova's flavor properties, in Nova's own spelling and units."""

import itertools
import re
from collections import Counter
from dataclasses import replace
from typing import Any

from vnpu.config import spec_values as read
from vnpu.config.spec_values import Keys
from vnpu.config.value import Value
from vnpu.types import units
from vnpu.types.spec import SliceSpec, Tuning

cpu_policy = read.one_of("shared", "dedicated", "mixed")
affinity = read.one_of("required", "preferred", "legacy", "socket")
_MOST_NODES, _MOST_DEVICES, _MOST_KEYS, _MOST_VCPUS, _MOST_IN_SHAPE = 128, 256, 512, 4096, 65536
_COUNTED = re.compile(r"hw:numa_(cpus|mem)\.(0|[1-9][0-9]{0,2})|resources[\w-]{0,64}:(VGPU|[PV]CPU|CUSTOM_[A-Z0-9_]+)")
_FIELDS = {
    "hw:cpu_dedicated_mask": "dedicated_mask",
    "hw:cpu_thread_policy": "thread_policy",
    "hw:emulator_threads_policy": "emulator_policy",
    "hw:numa_nodes": "numa_nodes",
    "hw:mem_page_size": "page_size",
    "hw:pci_numa_affinity_policy": "affinity",
    "trait:HW_CPU_HYPERTHREADING": "host_has_siblings",
}
_SHAPES = {
    field: [f"{prefix}{level}" for level in ("sockets", "cores", "threads")]
    for field, prefix in (("cpu_shape", "hw:cpu_"), ("max_cpu_shape", "hw:cpu_max_"))
}

_KEYS: Keys = {
    "hw:cpu_policy": cpu_policy,
    "hw:cpu_dedicated_mask": lambda mask: _mask(mask),
    "hw:cpu_thread_policy": read.one_of("prefer", "isolate", "require"),
    "hw:emulator_threads_policy": read.one_of("isolate", "share"),
    **{key: read.number(0, _MOST_IN_SHAPE) for keys in _SHAPES.values() for key in keys},
    "trait:HW_CPU_HYPERTHREADING": lambda trait: read.one_of("required", "forbidden")(trait) == "required",
    "hw:numa_nodes": read.number(1, _MOST_NODES),
    "hw:mem_page_size": lambda size: _page_size(size),
    "hw:pci_numa_affinity_policy": affinity,
    "pci_passthrough:alias": lambda aliases: _aliases(aliases),
    "group_policy": read.one_of("none", "isolate"),
    "vnpu:decoders": read.number(0, _MOST_DEVICES),
    "vnpu:encoders": read.number(0, _MOST_DEVICES),
    "vnpu:share": read.share,
    "vnpu:memory": read.size,
    "vnpu:template": Value.text,
    "vnpu:card": lambda card: units.parse_address(card.text()) or card.text(),
    "vnpu:count": read.number(1, _MOST_DEVICES),
}


def has_effect(key: str) -> bool:
    """Any key of vnpu's own counts, so that a misspelt one is refused."""
    return key in _KEYS or key.startswith("vnpu:") or bool(_COUNTED.fullmatch(key))


def vm_fields(value: Value) -> dict[str, Any]:
    """The fields of a VmSpec that these properties set. Its slices have no names yet."""
    keys = dict(_KEYS)
    # The first three are there so that a misspelt key finds its nearest.
    for key in ("hw:numa_cpus.0", "hw:numa_mem.0", "resources:VGPU", *(key.text() for key, _ in value.pairs())):
        if match := _COUNTED.fullmatch(key):
            count = read.number(0, _MOST_VCPUS if match[3] in ("PCPU", "VCPU") else _MOST_DEVICES)
            keys[key] = {"cpus": read.cpus, "mem": read.number(1, 1 << 30), None: count}[match[1]]
    if len(keys) > _MOST_KEYS:
        raise value.error(f"There are over {_MOST_KEYS} properties. Leave some out.")
    found = value.fields(keys)
    shapes: dict[str, Any] = {field: tuple(found.get(key, 0) for key in own) for field, own in _SHAPES.items()}
    tuning = Tuning(
        numa_cpus=tuple(_series(value, found, "hw:numa_cpus")),
        numa_memory=tuple(megabytes * units.MIB for megabytes in _series(value, found, "hw:numa_mem")),
        **{field: found[key] for key, field in _FIELDS.items() if key in found},
        **{field: shape for field, shape in shapes.items() if any(shape)},
    )
    resources = Counter[str]()
    for key, amount in found.items():
        if key.startswith("resources"):  # A suffix names a group, all of which comes from one provider.
            resources[key.partition(":")[2]] += amount
    shared, dedicated = resources.pop("VCPU", 0), resources.pop("PCPU", 0)
    fields = {"cpu_policy": found["hw:cpu_policy"]} if "hw:cpu_policy" in found else {}
    if shared or dedicated:
        if fields or tuning.dedicated_mask:
            raise value.error("As in Nova, give either resources:VCPU and resources:PCPU, or hw:cpu_policy.")
        fields = {"cpu_policy": "mixed" if shared and dedicated else "dedicated" if dedicated else "shared"}
        mask = _dedicated_vcpus(shared, dedicated, tuning) if shared and dedicated else None
        tuning = replace(tuning, counted_vcpus=shared + dedicated, dedicated_mask=mask)
    if found.get("group_policy") == "isolate":
        groups = [amount for key, amount in found.items() if re.match("resources[^:]", key) and amount]
        if len(groups) > 1 and max(groups) > 1:
            raise value.error("With group_policy=isolate, vnpu keeps apart only groups of one device each.")
        tuning = replace(tuning, separate_cards=len(groups) > 1)
    fields |= {"aliases": found.get("pci_passthrough:alias", {}), "resources": dict(resources)}
    return {"tuning": tuning, "slices": _slices(value, found), **fields}


def _dedicated_vcpus(shared: int, dedicated: int, tuning: Tuning) -> str:
    """Nova deals the shared vCPUs out to the guest's nodes in turn, each from its first."""
    count, nodes = shared + dedicated, tuning.numa_nodes or 1
    cells = tuning.numa_cpus or [range(count * node // nodes, count * (node + 1) // nodes) for node in range(nodes)]
    dealt = [vcpu for row in itertools.zip_longest(*cells) for vcpu in row if vcpu is not None]
    return units.format_cpus(sorted(dealt[shared:]))


def _slices(value: Value, found: dict[str, Any]) -> tuple[SliceSpec, ...]:
    own = {key.removeprefix("vnpu:"): setting for key, setting in found.items() if key.startswith("vnpu:")}
    if own and ("share" in own) == ("template" in own):
        raise value.error("A slice's size is either vnpu:share or vnpu:template. Give one of the two.")
    count = own.pop("count", 1) if own else 0
    return (SliceSpec("", **own),) * count


def _series(value: Value, found: dict[str, Any], prefix: str) -> list[Any]:
    count = sum(key.startswith(prefix) for key in found)
    for number in range(count):
        if f"{prefix}.{number}" not in found:
            raise value.error(f"{prefix}.{number} is missing. Number the guest's nodes from 0, without gaps.")
    return [found[f"{prefix}.{number}"] for number in range(count)]


def _mask(value: Value) -> str:
    value.parsed(lambda mask: units.parse_cpus(f"0-{units.MAX_CPU},{mask}"))
    return value.text()


def _page_size(value: Value) -> int | str:
    """A bare number is KiB, and every unit is a power of 1024."""
    text = value.text().strip().lower()
    if text in ("small", "large", "any"):
        return text
    match = re.fullmatch(r"([1-9][0-9]{0,9}) *(?:([kmg])i?b?)?", text)
    size = units.scaled(int(match[1]), match[2] or "k") if match else 0
    if size < 4096 or size & (size - 1):
        raise value.error(f"'{value.text()}' is not a page size. Write small, large, any, or one such as 2MB or 1GB.")
    return "small" if size == 4096 else size


def _aliases(value: Value) -> dict[str, int]:
    counts: dict[str, int] = {}
    for part in value.text().split(","):
        match = re.fullmatch(r"([^:]*[^: ]) *: *([1-9][0-9]{0,2})", part.strip())
        if not match or int(match[2]) > _MOST_DEVICES:
            raise value.error(f"'{part.strip()}' is not NAME:COUNT, with a count from 1 to {_MOST_DEVICES}.")
        counts[match[1]] = counts.get(match[1], 0) + int(match[2])
    return counts
