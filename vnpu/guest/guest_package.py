"""The guest package: this vnpu, the pure-Python libraries that its commands use, and an installer."""

import compileall
import hashlib
import importlib.metadata
import importlib.util
import py_compile
import shutil
from pathlib import Path

from vnpu.linux.daemons import PACKAGE_FOLDER

_LIBRARIES = (
    *("attrs", "cattrs", "click", "nvidia-ml-py", "prometheus-client", "PyYAML", "rich", "tenacity"),
    "typing-extensions",
)
_INSTALLED_AT = "/opt/vnpu/lib"


def write(folder: Path) -> None:
    library = folder / "lib"
    shutil.copytree(PACKAGE_FOLDER, library / "vnpu", ignore=shutil.ignore_patterns("__pycache__"))
    for file in (file for name in _LIBRARIES for file in importlib.metadata.files(name) or ()):
        if ".." not in file.parts and (file.suffix == ".py" or file.name.startswith(("LICENSE", "NOTICE"))):
            (library / file).parent.mkdir(parents=True, exist_ok=True)
            (library / file).write_bytes(file.read_binary())
    shutil.copyfile(Path(__file__).with_name("install.sh"), folder / "install.sh")
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        digest.update(path.read_bytes() if path.is_file() else b"")
    (folder / "digest").write_text(digest.hexdigest() + "\n")
    # Compiling takes a guest without KVM half a minute. One with another Python ignores these.
    checked = py_compile.PycInvalidationMode.CHECKED_HASH
    compileall.compile_dir(library, ddir=_INSTALLED_AT, quiet=2, invalidation_mode=checked)
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755 if path.is_dir() or path.name == "install.sh" else 0o644)
