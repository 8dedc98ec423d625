"""Which host a front end speaks to, and how it gets a manager for it."""

from pathlib import Path
from typing import NamedTuple

from vnpu.host import machine
from vnpu.manager.core import Manager
from vnpu.model.layout import Layout
from vnpu.model.settings import Settings


class Target(NamedTuple):
    layout: Layout
    named_uri: str | None
    settings_file: Path

    @property
    def uri(self) -> str:
        return self.named_uri or machine.default_uri()

    def manager(self, dry_run: bool = False, recover: bool = True) -> Manager:
        manager = Manager(self.layout, self.named_uri, dry_run, self.settings)
        if recover:
            manager.recover()
        return manager

    def settings(self) -> Settings:
        if not self.settings_file.exists():
            return Settings()
        from vnpu.host.settings_file import load_settings

        return load_settings(self.settings_file)
