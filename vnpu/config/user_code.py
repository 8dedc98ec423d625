"""Functions that users supply, named as FILE.py:FUNCTION or MODULE:FUNCTION."""

import importlib
import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vnpu.types.errors import BadInput


def is_reference(text: str) -> bool:
    return ":" in text


def anchored(text: str, folder: Path) -> str:
    """With its file's path made absolute, if it names one."""
    source, _, name = text.rpartition(":")
    return f"{os.path.abspath(folder / os.path.expanduser(source))}:{name}" if source.endswith(".py") else text


def load(reference: str) -> Callable[..., Any]:
    import runpy  # Here, since every command imports this module.

    source, _, name = reference.rpartition(":")
    if not source:
        raise BadInput("Write it as FILE.py:FUNCTION or MODULE:FUNCTION.")
    is_file = source.endswith(".py")
    if is_file and os.path.exists(source) and os.stat(source).st_mode & stat.S_IWOTH:
        raise BadInput(f"Anyone can write to {source}, and vnpu would run it. Use `chmod o-w`.")
    try:
        found = runpy.run_path(source)[name] if is_file else getattr(importlib.import_module(source), name)
    except (Exception, SystemExit) as error:
        raise BadInput(f"Cannot load {reference}: {error!r}. Mend it, or choose another.") from error
    if not callable(found):
        raise BadInput(f"{reference} is not a function. Name one.")
    return found  # type: ignore[no-any-return]
