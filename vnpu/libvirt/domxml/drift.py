"""How a domain differs from what vnpu has made of it. By meaning, since libvirt rewrites what it is given."""

import contextlib

from vnpu.libvirt.domxml import edit, facts, xml
from vnpu.types.domain import Domain, DomainConfig, Facts
from vnpu.types.errors import VnpuError
from vnpu.types.transports import VFIO_USER


def differences(domain: Domain, config: DomainConfig, skeleton: str | None) -> list[str]:
    fitted = edit.apply(domain.xml, config, skeleton)
    now, wanted = _settings(domain.xml), _settings(fitted)
    found = [name for name in wanted if now[name] != wanted[name]]
    if domain.live_xml:
        live, next_start = domain.facts[-1], facts.read(fitted)
        with contextlib.suppress(VnpuError):  # It cannot be plugged, so it waits for the next start.
            # A vfio-user device that was plugged in shows in no XML.
            found += ["slices"] * any(unit.kind != VFIO_USER for unit in edit.plugging(domain.live_xml, config).plug)
        if config.placement and live.can_become(next_start):
            found += ["vCPUs"] * (len(live.enabled) != len(next_start.enabled))
            found += ["pins"] * (_pins(live) != _pins(next_start))
    return list(dict.fromkeys(found))


def _pins(facts: Facts) -> list[tuple[int, ...]]:
    return [*map(facts.cpus_of, range(facts.max_vcpus)), facts.emulator or facts.cpuset]


def _settings(text: str) -> dict[str, object]:
    root = xml.parse(text, "domain")
    now = facts.of(root)
    return {
        "slices": (now.sockets, sorted(now.hostdevs), sorted(now.mdevs), now.marked_devices),
        "memory": (now.memory, now.current_memory),
        "vCPUs": (now.enabled, now.max_vcpus, now.topology, now.threads),
        "pins": (_pins(now), now.iothreads, now.nodeset, [(cell.node, cell.page_size) for cell in now.cells]),
        "CPU share": now.quota,
        "description": (root.findtext("description") or "").strip(),
        "interfaces": len(root.findall("devices/interface")),
        "disks": len(root.findall("devices/disk")),
    }
