"""Which host a front end speaks to, and how it gets a manager for it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from vnpu.libvirt import domains
from vnpu.linux import machine, sysfs
from vnpu.manager import state_folder
from vnpu.manager.core import Manager
from vnpu.types.layout import Layout
from vnpu.types.settings import Settings


class Target(NamedTuple):
    layout: Layout
    named_uri: str | None
    settings_file: Path
    is_report: bool = False  # Of another host, for which there can only be plans.

    @classmethod
    def of(cls, uri: str | None, state_dir: Path | None, sysfs_root: Path | None, settings: Path | None) -> "Target":
        named = uri or os.environ.get("LIBVIRT_DEFAULT_URI") or None
        return cls(state_folder.find(state_dir, sysfs_root), named, settings or machine.default_settings_file())

    @property
    def uri(self) -> str:
        return self.named_uri or machine.default_uri()

    @property
    def options(self) -> list[str]:
        """Those that make another vnpu command see the same host, given the same state folder."""
        given = ["--connect", self.named_uri] if self.named_uri else []
        given += ["--sysfs-root", str(self.layout.sysfs)] * (self.layout.sysfs != sysfs.LIVE)
        is_own = self.settings_file not in (machine.default_settings_file(), Path(os.devnull))
        return given + ["--settings", str(self.settings_file.absolute())] * is_own

    def manager(self, dry_run: bool = False, recover: bool = True) -> Manager:
        manager = Manager(self.layout, self.named_uri, dry_run or self.is_report, self.settings, self.options)
        if recover:
            manager.recover()
        return manager

    @contextlib.contextmanager
    def session(self, dry_run: bool = False, recover: bool = True) -> Iterator[Manager]:
        """For a program that lives on. A manager reads the machine and the settings once, so each round has its own."""
        manager = self.manager(dry_run, recover=False)
        try:
            if recover:
                manager.recover()
            yield manager
        finally:
            manager.ledger.close()
            domains.connection.cache_clear()  # libvirt may be restarted before the next.

    def settings(self) -> Settings:
        if not self.settings_file.exists():
            return Settings()
        from vnpu.config.settings_file import load_settings

        return load_settings(self.settings_file)
