"""Containers on this machine. Those in a VM are planned by its guest."""

from dataclasses import replace

from vnpu.containers.steps import RunContainer, kept_volumes
from vnpu.planner._draft import Draft
from vnpu.planner.slices import put_slice
from vnpu.types.plan import Resource
from vnpu.types.records import Container, key_of
from vnpu.types.spec import ContainerSpec


def put_container(draft: Draft, spec: ContainerSpec) -> None:
    key = key_of("container", spec.name)
    old = draft.find(Container, spec.name)  # Waits for a plan that is changing it, and refuses a quarantined one.
    granted = spec.slice and put_slice(draft, spec.slice, owner=key)
    container = Container(spec.name, spec, old.podman_name if old else draft.host.layout.podman_name(spec.name))
    earlier = draft.earlier(key)
    # The slice's size is left out, so that changing it does not replace the container.
    attachment, volumes = granted.attachment if granted else None, kept_volumes(earlier) if earlier else {}
    step = RunContainer(container.podman_name, replace(spec, slice=None), attachment, volumes)
    draft.put(Resource(container, (step,), (key_of("slice", granted.name),) if granted else ()))
