"""Facts about this machine and this user."""

import contextlib
import hashlib
import os
import re
import stat
import tempfile
from pathlib import Path

from vnpu.types.errors import NotReady
from vnpu.types.layout import Layout


def is_root() -> bool:
    return os.geteuid() == 0


def default_uri() -> str:
    return os.environ.get("LIBVIRT_DEFAULT_URI") or ("qemu:///system" if is_root() else "qemu:///session")


def _xdg(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / default) / "vnpu"


def config_home() -> Path:
    return _xdg("XDG_CONFIG_HOME", ".config").parent


def default_settings_file() -> Path:
    return (Path("/etc/vnpu") if is_root() else config_home() / "vnpu") / "settings.yaml"


def user_runtime_folder() -> Path:
    """logind's. cron sets no variable for it, and su leaves the former user's."""
    return Path(f"/run/user/{os.geteuid()}")


def find_layout(state_dir: Path | None = None, sysfs_root: Path | None = None) -> Layout:
    if is_root():
        default, cache, run = Path("/var/lib/vnpu"), Path("/var/cache/vnpu"), Path("/run/vnpu")
    else:
        default, cache = _xdg("XDG_STATE_HOME", ".local/state"), _xdg("XDG_CACHE_HOME", ".cache")
        runtime = Path(os.environ.get("XDG_RUNTIME_DIR") or user_runtime_folder())
        run = runtime / "vnpu" if os.access(runtime, os.W_OK) else Path(tempfile.gettempdir(), f"vnpu-{os.geteuid()}")
    state = (state_dir or default).resolve()
    short = hashlib.sha256(os.fsencode(state)).hexdigest()[:8]
    return Layout(
        state=state,
        id=short,
        is_default=state == default.resolve(),
        run=run / short,
        cache=cache,
        cdi=Path("/var/run/cdi") if is_root() else run / "cdi",
        # QEMU's own user can reach libvirt's folder, and AppArmor and SELinux expect disks there.
        vm_files=Path("/var/lib/libvirt/images") if is_root() else state / "vms",
        sysfs=(sysfs_root or Path("/sys")).resolve(),
    )


def make_folder(folder: Path, mode: int) -> None:
    """Make a folder, and any above it, that no other user can have planted or can swap."""
    if not folder.parent.exists():
        make_folder(folder.parent, 0o711)
    folder.mkdir(mode, exist_ok=True)
    if folder.lstat().st_uid != os.geteuid() or folder.parent.stat().st_uid not in (0, os.geteuid()):
        raise NotReady(f"{folder} or its parent belongs to another user. Have them move it, or set XDG_RUNTIME_DIR.")
    folder.chmod(mode)


def keep_private(*paths: Path) -> None:
    """Close those that exist to other users, whoever or whatever made them."""
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            if (status := path.stat()).st_mode & 0o077 and status.st_uid == os.geteuid():
                path.chmod(status.st_mode & 0o700)


def link(path: Path, target: Path) -> None:
    """Make a symbolic link, safely beside other commands that do the same."""
    if path.resolve() != target:
        path.parent.mkdir(exist_ok=True)
        new = path.with_suffix(f".{os.getpid()}")
        new.symlink_to(target)
        new.replace(path)


def mode_allows(path: Path, user: int, group: int, permission: int) -> bool:
    """For a user without capabilities. `permission` is written as for others."""
    status = path.stat()
    shift = 6 if status.st_uid == user else 3 if status.st_gid == group else 0
    return bool(status.st_mode & permission << shift)


def can_enter(path: Path, user: int, group: int) -> bool:
    """The folders on the way to it, as far as they exist."""
    return all(mode_allows(file, user, group, stat.S_IXOTH) for file in path.resolve().parents if file.exists())


def has_kvm() -> bool:
    """Whether KVM can run a stock guest. Without VT-x or AMD-V, /dev/kvm serves only modified ones."""
    if not os.path.exists("/dev/kvm"):
        return False
    return os.uname().machine != "x86_64" or bool(re.search(r"\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text()))
