"""A file that a command reads whole, and that therefore travels with it to another host."""

import os
from pathlib import Path
from typing import Any

import click

from vnpu.host import text_file


class InputFile(click.Path):
    def __init__(self) -> None:
        super().__init__(path_type=Path, readable=False)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        return text_file.carried_from.get(os.fspath(value), Path(value))
