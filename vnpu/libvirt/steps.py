"""The steps that act on a domain. Every command reads them from the ledger, so XML is imported only to do one."""

import contextlib
import shutil
from dataclasses import field
from pathlib import Path

from vnpu.libvirt import data_disks, disks, domains, vm_folder
from vnpu.libvirt.guest_agent import Guest
from vnpu.libvirt.vm_folder import MakeDisk
from vnpu.linux import kernel
from vnpu.types import vm_files
from vnpu.types.domain import DomainConfig
from vnpu.types.errors import VnpuError
from vnpu.types.plan import Resource, Step
from vnpu.types.storage import EVERYTHING

# A guest whose agent answers will shut down. Any other may have no system to hear the request.
_SHUTDOWN_TIMEOUT, _UNHEARD_TIMEOUT = 180, 10


class _DomainStep(Step):
    uri: str
    uuid: str

    def _revoke_access(self) -> None:
        from vnpu.libvirt import confinement

        confinement.admit(self.uri, self.uuid, (), None, is_running=False)


class EditDomain(_DomainStep, action="vm.edit", summary="editing its domain"):
    config: DomainConfig = field(default_factory=DomainConfig)
    skeleton: str | None = None
    formerly: str = ""  # The parts of the skeleton before, for a domain whose metadata lacks them.
    inherited: bool = False

    def observe(self) -> bool:
        """Whether it takes over a domain that vnpu has had before, as after a rename."""
        from vnpu.libvirt import editing

        return editing.is_marked(self.uri, self.uuid)

    def do(self) -> None:
        from vnpu.libvirt import editing

        editing.apply(self.uri, self.uuid, self.config, self.skeleton, self.formerly, self.inherited)

    def undo(self, was_ours: bool | None) -> None:
        if not was_ours:
            self.delete(None)

    def delete(self, _: object) -> None:
        if domains.find(self.uri, self.uuid) is None:
            self._revoke_access()
        else:
            EditDomain(self.uri, self.uuid).do()


class DefineDomain(EditDomain, action="vm.define", summary="defining its domain"):
    def observe(self) -> bool:
        return domains.find(self.uri, self.uuid) is not None

    def undo(self, was_ours: bool | None) -> None:
        if not was_ours:
            self.delete(None, with_nvram=not self.inherited)

    def delete(self, _: object, with_nvram: bool = False) -> None:
        """The planner has refused if the user would lose what they did not name."""
        domains.stop(self.uri, self.uuid)  # It may have been started by hand.
        domains.undefine(self.uri, self.uuid, EVERYTHING, with_nvram)
        self._revoke_access()


class StartDomain(_DomainStep, action="vm.start", summary="starting"):
    start: bool
    autostart: bool | None = None

    def observe(self) -> bool:
        return domains.is_active(self.uri, self.uuid)

    def do(self) -> None:
        if self.autostart is not None:
            with domains.using(self.uri, self.uuid, "set the autostart of") as domain:
                domain.setAutostart(self.autostart)
        if self.start:
            domains.start(self.uri, self.uuid)

    def undo(self, was_running: bool | None) -> None:
        if not was_running:
            self.delete(None)

    def delete(self, _: object) -> None:
        domains.stop(self.uri, self.uuid)


class ShutDown(_DomainStep, action="storage.settle", summary="shutting its guest down"):
    """So that the disk which is kept has all that the guest wrote. The delete then cuts whatever still runs."""

    waits = True

    def observe(self) -> bool:
        return domains.is_active(self.uri, self.uuid)

    def do(self) -> None:
        with contextlib.suppress(VnpuError):
            timeout = _SHUTDOWN_TIMEOUT if Guest(self.uri, self.uuid, timeout=10).answers() else _UNHEARD_TIMEOUT
            with domains.using(self.uri, self.uuid, "shut down") as domain:
                domain.shutdown()
            kernel.wait_until(lambda: not self.observe(), timeout, pause=0.5)

    def undo(self, was_running: bool) -> None:
        if was_running:
            domains.start(self.uri, self.uuid)

    def delete(self, _: object) -> None: ...


class KeepFiles(_DomainStep, action="storage.files", summary="keeping its files"):
    folder: Path
    nvram: str | None
    is_doomed: bool

    def do(self) -> None:
        """The domain's definition is kept too. It has the user's edits, and says which file each disk is now."""
        domain, path = domains.find(self.uri, self.uuid), self.folder / vm_files.DEFINITION
        if domain is None:
            path.unlink(missing_ok=True)  # It is from an earlier time.
        elif path.parent.exists():
            with domains.explained("read the domain"):
                text = domains.definition(domain)
            try:
                vm_folder.write_private(path, text)
            except OSError:
                path.unlink(missing_ok=True)
                if not self.is_doomed:  # A full disk must not keep anyone from making room.
                    raise

    def delete(self, _: None) -> None:
        theirs, nvram = disks.needed_by_others(self.uri), self.nvram and Path(self.nvram)
        if domains.find(self.uri, self.uuid) is None:
            shutil.rmtree(domains.tpm_state(self.uri, self.uuid), ignore_errors=True)
        if nvram and nvram.resolve() not in theirs:
            nvram.unlink(missing_ok=True)
        data_disks.remove_volumes(self.uri, self.folder, but=theirs)
        vm_folder.remove(self.folder, but=theirs)
        if domains.find(self.uri, self.uuid) is None:
            self._revoke_access()


def folder_of(resource: Resource) -> Path:
    """Of a VM that vnpu made, or of its storage."""
    step = resource.step(MakeDisk) or resource.step(KeepFiles)
    assert step is not None
    return step.folder
