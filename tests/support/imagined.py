"""Hosts that exist only as snapshots, for the pure planner."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

import yaml
from lxml import etree

from vnpu.config.spec_file import load_spec
from vnpu.drivers import DRIVERS
from vnpu.libvirt.domxml import facts
from vnpu.linux.sysfs import read_topology
from vnpu.planner import plan_apply
from vnpu.types.domain import Domain
from vnpu.types.host import Host, Hypervisor
from vnpu.types.layout import Layout
from vnpu.types.settings import Settings
from vnpu.types.topology import Node, Topology

LAYOUT = Layout(
    state=Path("/var/lib/vnpu"),
    id="0123abcd",
    is_default=True,
    run=Path("/run/vnpu/0123abcd"),
    cache=Path("/var/cache/vnpu"),
    cdi=Path("/var/run/cdi"),
    vm_files=Path("/var/lib/libvirt/images"),
    sysfs=Path("/sys"),
)
SCHEMA = etree.RelaxNG(file="/usr/share/libvirt/schemas/domain.rng")


def host_of(topology, **settings):
    cards = tuple(DRIVERS["hardware"].discover(replace(LAYOUT, sysfs=Path(os.devnull)), topology))
    return Host(
        LAYOUT, DRIVERS, topology, cards, {}, Hypervisor("qemu:///system", True, (107, 107)), Settings(**settings)
    )


def built(make, **settings):
    """The host whose sysfs `make` writes."""
    with tempfile.TemporaryDirectory() as folder:
        make(folder)
        return host_of(read_topology(Path(folder)), **settings)


HOST = host_of(Topology("x86_64", ((0,), (1,), (2,), (3,)), (Node(0, (0, 1, 2, 3), 16 << 30),)))


def spec_of(content):
    with tempfile.NamedTemporaryFile("w") as file:
        yaml.safe_dump({"name": "test", **content}, file)
        return load_spec(Path(file.name))


def plan(spec, host=HOST, prune=False):
    return plan_apply(host, spec_of(spec) if isinstance(spec, dict) else spec, prune, explain=True)


def with_domain(host, text, running=False):
    found = facts.read(text)
    uuid = etree.fromstring(text).findtext("uuid") or found.name
    state, live = ("running", text) if running else ("shut off", None)
    domain = Domain(found.name, uuid, state, text, live, (found,) * (1 + running))
    others = [other for other in host.hypervisor.domains if other.name != domain.name]
    return replace(host, hypervisor=replace(host.hypervisor, domains=(*others, domain)))


def carried_out(made, host):
    resources = host.resources | {item.key: item for item in (*made.create, *made.update)}
    for gone in made.delete:
        del resources[gone.key]
    for preview in made.previews:
        host = with_domain(host, preview.after)
    return replace(host, resources=resources)


def after(spec, host=HOST):
    return carried_out(plan(spec, host), host)


def xml_of(made):
    return made.previews[0].after


def domain_of(host, **vm):
    """The XML of a new VM, which must pass libvirt's schema."""
    domain = etree.fromstring(xml_of(plan({"vms": [{"name": "v", **vm}]}, host)))
    SCHEMA.assertValid(domain)
    return domain


def foreign(name="theirs", vcpus=2, body="", devices="", machine="q35", memory=1024):
    """A domain as someone might write it."""
    return f"""<domain type='qemu'>
  <name>{name}</name>
  <memory unit='MiB'>{memory}</memory>
  {vcpus if isinstance(vcpus, str) else f"<vcpu>{vcpus}</vcpu>"}
  <os><type arch='x86_64' machine='{machine}'>hvm</type></os>{body}
  <devices>
    <controller type='usb' model='none'/>{devices}
  </devices>
</domain>
"""


def pins(*cpus):
    return "<cputune>" + "".join(f"<vcpupin vcpu='{n}' cpuset='{cpu}'/>" for n, cpu in enumerate(cpus)) + "</cputune>"


def hostdev(bus, function=0):
    source = f"<source><address domain='0x0000' bus='{bus:#04x}' slot='0x00' function='{function:#x}'/></source>"
    return f"<hostdev mode='subsystem' type='pci' managed='yes'>{source}</hostdev>"
