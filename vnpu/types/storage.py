"""What users have written, and what they have asked to lose of it."""

from dataclasses import field

from vnpu.types.frozen import frozen


@frozen
class StorageInfo:
    """Of one VM or container, or of the storage that it left."""

    files: tuple[str, ...] = ()  # The disk that vnpu made, and the UEFI variables.
    spared: tuple[str, ...] = ()  # Files that vnpu never removes: it did not make them, or another domain needs them.
    nvram: str | None = None
    volumes: dict[str, str] = field(default_factory=dict)  # podman's anonymous ones, by their place in the container.
    is_running: bool = False
    is_saved: bool = False
    snapshots: tuple[str, ...] = ()

    @property
    def removable(self) -> list[str]:
        return [*self.files, *(f"the volume {name} ({target})" for target, name in self.volumes.items())]


@frozen
class Discard:
    """virsh's flags."""

    remove_all_storage: bool = False
    managed_save: bool = False
    snapshots_metadata: bool = False


NOTHING, STORAGE, EVERYTHING = Discard(), Discard(True), Discard(True, True, True)
