"""How a domain differs from what vnpu has made of it. By meaning, since libvirt rewrites what it is given."""

import contextlib

from vnpu.model.domain import Domain, Facts, Fitting
from vnpu.model.errors import VnpuError
from vnpu.model.transports import VFIO_USER
from vnpu.render import edit, facts, xml


def differences(domain: Domain, fitting: Fitting, skeleton: str | None) -> list[str]:
    fitted = edit.fit(domain.xml, fitting, skeleton)
    now, wanted = _settings(domain.xml), _settings(fitted)
    found = [name for name in wanted if now[name] != wanted[name]]
    if domain.live_xml:
        live, next_start = domain.facts[-1], facts.read(fitted)
        with contextlib.suppress(VnpuError):  # It cannot be plugged, so it waits for the next start.
            # A vfio-user device that was plugged in shows in no XML.
            found += ["slices"] * any(unit.kind != VFIO_USER for unit in edit.plugging(domain.live_xml, fitting).plug)
        if fitting.placement and live.can_become(next_start):
            found += ["vCPUs"] * (len(live.enabled) != len(next_start.enabled))
            found += ["pins"] * (_pins(live) != _pins(next_start))
    return list(dict.fromkeys(found))


def _pins(one: Facts) -> list[tuple[int, ...]]:
    return [*map(one.cpus_of, range(one.max_vcpus)), one.emulator or one.cpuset]


def _settings(text: str) -> dict[str, object]:
    root = xml.parse(text, "domain")
    one = facts.of(root)
    return {
        "slices": (one.sockets, sorted(one.hostdevs), sorted(one.mdevs), one.marked_devices),
        "memory": (one.memory, one.current_memory),
        "vCPUs": (one.enabled, one.max_vcpus, one.topology, one.threads),
        "pins": (_pins(one), one.iothreads, one.nodeset, [(cell.node, cell.page_size) for cell in one.cells]),
        "CPU share": one.quota,
        "description": (root.findtext("description") or "").strip(),
        "interfaces": len(root.findall("devices/interface")),
        "disks": len(root.findall("devices/disk")),
    }
