"""A four-CPU host that exists only as a snapshot, for the pure planner."""

from dataclasses import replace
from pathlib import Path

from vnpu.drivers import DRIVERS
from vnpu.model.host import Host, Hypervisor
from vnpu.model.layout import Layout
from vnpu.planner import plan_apply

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
HOST = Host(LAYOUT, "x86_64", (0, 1, 2, 3), 16 << 30, (), {}, Hypervisor("qemu:///system", True, (107, 107)))


def plan(spec, host=HOST, prune=False):
    return plan_apply(host, DRIVERS, spec, prune)


def after(spec, host=HOST):
    made = plan(spec, host)
    return replace(host, resources=host.resources | {one.key: one for one in (*made.create, *made.update)})


def xml_of(made):
    return next(step.args["xml"] for _, one in made.changes for step in one.steps if step.action == "vm.define")
