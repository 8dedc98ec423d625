"""The steps of containers, and of the volumes that they leave."""

from dataclasses import field

from vnpu.containers import podman
from vnpu.types.errors import VnpuError
from vnpu.types.plan import Resource, Step
from vnpu.types.records import Attachment
from vnpu.types.spec import ContainerSpec


class RunContainer(Step, action="container.run", summary="starting"):
    name: str
    spec: ContainerSpec
    attachment: Attachment | None
    volumes: dict[str, str] = field(default_factory=dict)  # Those that were kept from before a delete.

    def observe(self) -> None:
        if self.name in podman.listing():
            raise VnpuError(f"podman has a container '{self.name}' that the ledger does not know. Remove or rename it.")

    def do(self) -> None:
        podman.run(self.name, self.spec, self.attachment, self.volumes, repair=False)

    def repair(self) -> None:
        podman.run(self.name, self.spec, self.attachment, self.volumes, repair=True)

    def undo(self, _: None) -> None:
        podman.remove(self.name, with_volumes=not self.volumes)

    def delete(self, _: None) -> None:
        podman.retire(self.name)


class KeepVolumes(Step, action="storage.volumes", summary="keeping its volumes"):
    volumes: dict[str, str]

    def delete(self, _: None) -> None:
        podman.remove_volumes(self.volumes.values())


def kept_volumes(resource: Resource) -> dict[str, str]:
    step = resource.step(RunContainer) or resource.step(KeepVolumes)
    return step.volumes if step else {}
