"""Containers on this machine. Those in a VM are planned by its guest."""

from vnpu.model.codec import to_plain
from vnpu.model.plan import Resource, Step
from vnpu.model.records import Container, key_of
from vnpu.model.spec import ContainerSpec
from vnpu.planner.draft import Draft
from vnpu.planner.slices import put_slice


def put_container(draft: Draft, spec: ContainerSpec) -> None:
    old = draft.find(Container, spec.name)  # Waits for a plan that is changing it, and refuses a quarantined one.
    granted = spec.slice and put_slice(draft, spec.slice, owner=key_of("container", spec.name))
    container = Container(spec.name, spec, old.podman_name if old else draft.host.layout.podman_name(spec.name))
    # The slice's size is left out, so that changing it does not replace the container.
    wanted = to_plain(spec) | {"slice": None}
    attachment = to_plain(granted.attachment) if granted else None
    args = {"name": container.podman_name, "spec": wanted, "attachment": attachment}
    earlier = draft.earlier(key_of("container", spec.name))
    volumes = earlier and earlier.steps[0].args.get("volumes")  # Those that were kept from before a delete.
    step = Step("container.run", args | {"volumes": volumes} if volumes else args)
    draft.put(Resource(container, (step,), (key_of("slice", granted.name),) if granted else ()))
