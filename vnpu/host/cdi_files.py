"""CDI files on disk."""

import json
import os
from pathlib import Path
from typing import Any


def read(path: Path) -> Any:
    try:
        return json.loads(path.read_text())
    except (OSError, ValueError):
        return None


def put(path: Path, content: object) -> None:
    """None removes the file."""
    if content is None:
        for file in (path, *path.parent.glob(f"{path.name}+*")):
            file.unlink(missing_ok=True)
    elif read(path) != content:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Container engines read the folder at any time, and must never find half a file.
        new = path.with_name(f"{path.name}+{os.getpid()}")
        new.write_text(json.dumps(content, indent=2) + "\n")
        new.replace(path)
