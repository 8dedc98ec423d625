"""Builds the shims into vnpu/shims. Installing vnpu runs this, and in a checkout `python shims/build.py` does.

A platform has one shim, which is preloaded, and a front for each of the vendor's libraries. A front is empty, has that
library's name, and depends on the shim and then on the real library. So dlsym on it finds the shim's calls first.
A handle does the same for a library that a program has found elsewhere; see core/opening.c.
"""

import hashlib
import os
import runpy
import shutil
import subprocess
import tempfile
from pathlib import Path

SOURCE = Path(__file__).resolve().parent
TARGET = SOURCE.parent / "vnpu/shims"
_TABLE = SOURCE.parent / "vnpu/types/platforms.py"
_COMPILE = (
    *("-std=gnu17", "-O2", "-fPIC", "-fvisibility=hidden", "-D_GNU_SOURCE", "-U_FORTIFY_SOURCE"),
    *("-Wall", "-Wextra", "-Werror", "-Wno-deprecated-non-prototype"),
)
# Linked against empty libraries of these names, a shim asks for no version of any symbol, and so loads with any glibc.
_SYSTEM = ("libpthread.so.0", "libdl.so.2", "libc.so.6")
# The dynamic linker looks for a program's symbol versions in the library that has the name, which is the front.
_VERSIONS = {"hip": [f"hip_{major}.{minor}" for major in range(4, 10) for minor in range(20)]}


def _link(output: Path, *inputs: object) -> None:
    options = ("-shared", "-nostdlib", "-s", "-Wl,--no-as-needed,-z,nodelete,-Bsymbolic", f"-Wl,-soname,{output.name}")
    subprocess.run([os.environ.get("CC", "cc"), *_COMPILE, *options, "-o", output, *map(str, inputs)], check=True)


def build() -> None:
    files = sorted([_TABLE, Path(__file__).resolve(), *SOURCE.rglob("*.[ch]")])
    digest, stamp = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest(), TARGET / "digest"
    if stamp.exists() and stamp.read_text() == digest:
        return
    table = runpy.run_path(str(_TABLE))
    with tempfile.TemporaryDirectory() as name:
        work, made = Path(name), Path(name, "made")
        (made / "worker").mkdir(parents=True)  # A worker searches it for libraries, and must find no front there.
        (empty := work / "empty.c").write_text("")
        for library in _SYSTEM:
            _link(work / library, empty)
        system = [work / library for library in _SYSTEM]
        # Else the compiler may turn a call within malloc into one of malloc.
        _link(made / "worker/libvnpu-worker-memory.so", "-fno-builtin", SOURCE / "worker_memory.c", "-lgcc", *system)
        for name, platform in table["PLATFORMS"].items():
            own = name.replace("-", "_")
            sources = [*sorted(SOURCE.glob("core/*.c")), *(SOURCE / f"{file}.c" for file in (own, *platform.sources))]
            shim = made / table["shim_name"](name)
            _link(shim, f"-DFOR_{own}", *sources, "-lgcc", *system)
            (script := work / "versions").write_text("".join(f"{node} {{}};" for node in _VERSIONS.get(name, ())))
            versions = [f"-Wl,--version-script,{script}"] * (name in _VERSIONS)
            for library in () if platform.is_layer else platform.libraries:
                _link(real := work / f"real-{library}", empty)
                _link(made / library, empty, shim, real, "-Wl,--enable-new-dtags,-rpath,$ORIGIN", *versions)
            for library in platform.sonames:
                _link(real := work / library, empty)
                _link(made / f"handle-{library}", empty, shim, real)
        (made / stamp.name).write_text(digest)
        shutil.rmtree(TARGET, ignore_errors=True)  # Not overwritten, since running programs have these mapped.
        shutil.copytree(made, TARGET)


if __name__ == "__main__":
    build()
