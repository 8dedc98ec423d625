"""libvirt and podman: define, start, stop."""

from vnpu.model.plan import Action, Args
from vnpu.runtimes import domains, guest, podman, vm_folder


def _fit(args: Args) -> None:
    from vnpu.runtimes import editing  # It needs lxml, which a guest lacks.

    editing.fit(args)


def _unfit(args: Args, _: None) -> None:
    from vnpu.runtimes import editing

    editing.unfit(args)


ACTIONS = {
    "vm.disk": Action("making its disk", vm_folder.make, vm_folder.remove, vm_folder.check_absent),
    "vm.payload": Action("packing what it carries", vm_folder.pack_payload),
    "vm.define": Action("defining its domain", _fit, domains.undefine),
    "vm.edit": Action("editing its domain", _fit, _unfit),
    "vm.start": Action("starting", domains.start, domains.stop),
    "vm.guest": Action("waiting for its guest, then setting it up", guest.set_up),
    "container.run": Action("starting", podman.run, podman.remove, podman.check_absent),
}
