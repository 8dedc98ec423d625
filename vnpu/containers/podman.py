"""Containers, through podman. The same code runs on the host and in a guest."""

import functools
import hashlib
import itertools
import json
import logging
import os
import re
import resource
import subprocess
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from vnpu.containers import cdi
from vnpu.linux import machine, program_groups, tools
from vnpu.linux.daemons import PACKAGE_FOLDER
from vnpu.types.codec import to_plain
from vnpu.types.errors import BadInput, NotFound, VnpuError
from vnpu.types.records import Attachment
from vnpu.types.spec import ContainerSpec, Image, Volume

log = logging.getLogger(__name__)
_LABEL, _IMAGE_LABEL = "local.vnpu.digest", "local.vnpu.image"
_GRACE, _SHORT_GRACE = 10, 2
_ENV_LINE = re.compile(r"[^#][^\r\n\ud800-\udfff]{0,15000}")
_TIMEOUT = 180
_MOST_FILES = 1 << 20


@functools.cache
def global_options() -> tuple[str, ...]:
    """What podman needs on this machine, beyond its defaults."""
    options = []
    if not os.path.isdir("/run/systemd/system"):
        options += ["--cgroup-manager=cgroupfs", "--events-backend=file"]
    if os.path.isdir("/sys/fs/cgroup/unified") and tools.find("runc"):
        options.append("--runtime=runc")  # crun refuses hybrid cgroups.
    return tuple(options)


def limit_options() -> list[str]:
    """podman asks for very high limits, which fails where even root cannot raise its own."""
    most_processes = int(Path("/proc/sys/kernel/pid_max").read_text())  # podman lowers its own limit to this.
    ceilings = {"nofile": (resource.RLIMIT_NOFILE, _MOST_FILES), "nproc": (resource.RLIMIT_NPROC, most_processes)}
    options = []
    for name, (limit, ceiling) in ceilings.items():
        hard = resource.getrlimit(limit)[1]
        value = ceiling if hard == resource.RLIM_INFINITY else min(hard, ceiling)
        options.append(f"--ulimit={name}={value}:{value}")
    return options


def _podman(
    *arguments: str | Path, timeout: float | None = _TIMEOUT, check: bool = True, secrets: dict[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    lines, others = _split_environment(secrets or {})
    command = (*global_options(), *arguments)
    return tools.run("podman", *command, timeout=timeout, check=check, stdin=lines or None, environment=others)


def check_works() -> None:
    """It sets up its storage, and looks for its runtime and its namespaces."""
    _podman("info")


def listing() -> dict[str, dict[str, Any]]:
    """podman's own description of each container, by name."""
    return {row["Names"][0]: row for row in json.loads(_podman("ps", "--all", "--format=json").stdout)}


def _digest(row: dict[str, Any]) -> str | None:
    """What the container was made from, or None if vnpu did not make it."""
    digest: str | None = (row.get("Labels") or {}).get(_LABEL)
    return digest


def run(name: str, spec: ContainerSpec, attachment: Attachment | None, volumes: dict[str, str], repair: bool) -> None:
    """One that it replaces is set aside until the new one runs, and hands on its anonymous volumes."""
    made_from = {"name": name, "spec": to_plain(spec), "attachment": to_plain(attachment)}
    digest = hashlib.sha256(json.dumps(made_from, sort_keys=True).encode()).hexdigest()
    found = _put_back(name)
    if found and _digest(found) == digest and not (repair and has_old_image(found, spec.image)):
        if repair:  # Otherwise this is a rollback, and a job that has run must not run again.
            start(name)
        return
    is_ours = found is not None and _digest(found) is not None
    volumes, covered = volumes | (anonymous_volumes(name) if is_ours else {}), _targets(spec)
    for target in covered & volumes.keys():
        log.warning("The volume %s, which had %s in '%s', is kept unused.", volumes[target], target, spec.name)
    kept = tuple(Volume(volume, target) for target, volume in volumes.items() if target not in covered)
    arguments = _run_arguments(
        name, digest, replace(spec, volumes=(*spec.volumes, *kept)), [attachment] if attachment else []
    )
    if found and is_ours:
        _podman("rename", name, aside := _aside(name)[found["State"] != "running"])
        stop(aside, _grace(found))
    try:
        _podman("run", "--detach", *arguments, secrets=spec.env)
    except VnpuError:
        _put_back(name)
        raise
    if found and is_ours:
        _podman("rm", "--force", aside)


def _targets(spec: ContainerSpec) -> set[str]:
    return {os.path.normpath(volume.target) for volume in spec.volumes}


def _aside(name: str) -> tuple[str, str]:
    """For one that was running, and for one that was not."""
    return f"vnpu.replaced.{name}", f"vnpu.ended.{name}"


def _put_back(name: str) -> dict[str, Any] | None:
    """Undo a replacement that did not finish, and return what has the name then."""
    rows = listing()
    for aside in rows.keys() & _aside(name):
        if name in rows:
            _podman("rm", "--force", "--time=0", name)
        _podman("rename", aside, name)
        if aside == _aside(name)[0]:
            start(name)
        return listing().get(name)
    return rows.get(name)


def _grace(row: dict[str, Any]) -> int:
    """One that has volumes may have something to write to them first."""
    mounts = _inspect(row["Id"]).get("Mounts") or ()
    return _GRACE if any(mount.get("RW") for mount in mounts) else _SHORT_GRACE


def _inspect(name: str) -> dict[str, Any]:
    return dict(json.loads(_podman("container", "inspect", "--format=json", name).stdout)[0])


def anonymous_volumes(name: str) -> dict[str, str]:
    """Those that its image asked for, by their place in it."""
    mounts = _inspect(name).get("Mounts") or ()
    return {
        mount["Destination"]: mount["Name"] for mount in mounts if re.fullmatch("[0-9a-f]{64}", mount.get("Name", ""))
    }


def stamp_of(image: Image) -> str:
    """Differs once the image does. A folder is used where it lies, so it has none."""
    if image.kind == "name":
        return str(_inspect_image(image.source).get("Id", ""))
    status = os.stat(image.source)
    return f"{status.st_size}.{int(status.st_mtime)}" if image.kind == "archive" else ""


def has_old_image(row: dict[str, Any], image: Image) -> bool:
    was = row.get("ImageID") if image.kind == "name" else (row.get("Labels") or {}).get(_IMAGE_LABEL)
    return bool(was) and was != stamp_of(image)


def has_finished(row: dict[str, Any]) -> bool:
    """Whether it has done its work since the machine started. A server that is told to stop also exits with 0."""
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    if not row.get("Exited") or row.get("ExitCode") != 0 or row.get("ExitedAt", 0) < max(booted - 1, row["StartedAt"]):
        return False
    since, own = f"--since={row['StartedAt'] - 1}", f"--filter=container={row['Id']}"
    events = _podman("events", "--stream=false", since, own, "--format={{.Status}}", check=False).stdout.split()
    last_run = list(itertools.takewhile(lambda event: event != "start", reversed(events)))
    # podman 4.3 often loses the event of a `stop`, which then shows only by its own, second, clean-up.
    return not {"stop", "kill"} & set(last_run) and last_run.count("cleanup") < 2


def exec_in_foreground(spec: ContainerSpec, attachments: Sequence[Attachment]) -> NoReturn:
    """It passes on the container's output, signals and exit status. `remove` clears up after it."""
    arguments = _run_arguments(spec.name, "foreground", spec, attachments)
    lines, others = _split_environment(spec.env)
    with open(os.memfd_create("environment"), "wb") as file:
        file.write(os.fsencode(lines))
        os.dup2(file.fileno(), 0)
    program = tools.require("podman")
    os.execve(program, [program, *global_options(), "run", "--log-driver=none", *arguments], os.environ | others)


def _split_environment(env: dict[str, str]) -> tuple[str, dict[str, str]]:
    """Any user can read a command line. So variables go in a file, or if that cannot hold them in podman's own."""
    others = {name: value for name, value in env.items() if not re.fullmatch(_ENV_LINE, f"{name}={value}")}
    return "".join(f"{name}={value}\n" for name, value in env.items() if name not in others), others


def _run_arguments(name: str, digest: str, spec: ContainerSpec, attachments: Sequence[Attachment]) -> list[str]:
    image, image_environment = _image_options(spec.image)
    own = image_environment | spec.env
    # Slices have the runtime and their driver's files in common, and podman refuses a mount that is given twice.
    slices = dict.fromkeys(option for attachment in attachments for option in _slice_options(attachment, own))
    labels = [f"--label={_LABEL}={digest}", f"--label={_IMAGE_LABEL}={stamp_of(spec.image)}"]
    options = [f"--name={name}", *labels, *limit_options(), *_spec_options(spec), *slices]
    served = [Path(attachment.path).parent for attachment in attachments if attachment.kind == "socket"]
    if served and (hold := program_groups.of_slice(served[0])):
        options.append(f"--cgroup-parent={hold.group.for_containers}")
    if len(attachments) > 1 and any(attachment.kind == "shim" for attachment in attachments):
        raise BadInput("A container on a card that a shim shares can have only one slice. Run one for each.")
    return ["--pull=never", *options, *image, *spec.command]


def remove(name: str, with_volumes: bool) -> None:
    found = listing().get(name)
    if found is not None and _digest(found) is not None:
        _podman("rm", "--force", f"--time={_SHORT_GRACE}", *["--volumes"] * with_volumes, name)


def retire(container: str) -> None:
    """Its volumes stay."""
    for name, row in listing().items():
        if name in (container, *_aside(container)) and _digest(row) is not None:
            _podman("rm", "--force", f"--time={_grace(row)}", name)


def remove_volumes(names: Iterable[str]) -> None:
    for name in names:
        if _podman("volume", "exists", name, check=False).returncode == 0:
            removal = _podman("volume", "rm", name, check=False)  # podman refuses one that a container uses.
            if removal.returncode != 0:
                log.warning("The volume %s is kept: %s", name, tools.last_lines(removal.stderr))


def start(name: str) -> None:
    _podman("start", name)


def stop(name: str, grace: int) -> None:
    _podman("stop", f"--time={grace}", name, timeout=_TIMEOUT + grace)


def wait(name: str) -> int:
    return int(_podman("wait", name, timeout=None).stdout)


def logs_command(name: str, follow: bool, tail: int | None) -> list[str]:
    options = ["--follow"] * follow + ([] if tail is None else [f"--tail={tail}"])
    return [tools.require("podman"), *global_options(), "logs", *options, name]


def save(image: str, target: Path) -> None:
    _image_environment(image)
    _podman("save", "--format=oci-archive", "--uncompressed", f"--output={target}", image, timeout=None)


def check_image(image: Image) -> None:
    """Without loading an archive."""
    tools.require("podman")
    if image.kind != "archive":
        _image_options(image)
    elif not os.access(image.source, os.R_OK):
        raise BadInput(f"The image {image.source} is missing or unreadable. Name a root folder or an OCI archive.")


def _image_options(image: Image) -> tuple[list[str], dict[str, str]]:
    if image.kind == "folder":
        if ":" in image.source or "," in image.source:
            raise BadInput(f"podman cannot overlay {image.source}. Move it to a path without ':' or ','.")
        return ["--rootfs", f"{image.source}:O"], {}  # An overlay: the user's folder is never written.
    name = image.source
    if image.kind == "archive":
        loaded = _podman("load", "--quiet", f"--input={image.source}", timeout=None).stdout
        name = loaded.strip().rpartition(": ")[2].split(",")[0]
    return [name], _image_environment(name)


def _image_environment(name: str) -> dict[str, str]:
    entries = _inspect_image(name).get("Config", {}).get("Env") or []
    return dict(entry.partition("=")[::2] for entry in entries)


def _inspect_image(name: str) -> dict[str, Any]:
    inspected = _podman("image", "inspect", "--format=json", name, check=False)
    if inspected.returncode != 0:
        raise NotFound(f"'{name}' is no folder or archive, and is not in podman's store. Run `podman pull` first.")
    return dict(json.loads(inspected.stdout)[0])


def _spec_options(spec: ContainerSpec) -> list[str]:
    network = spec.network or (None if spec.ports else "none")
    lines, others = _split_environment(spec.env)
    return [
        *([f"--network={network}"] if network else []),
        *["--env-file=/proc/self/fd/0"] * bool(lines),  # A guest without udev has no /dev/stdin.
        *(f"--env={name}" for name in others),
        *(f"--volume={v.source}:{v.target}:{'ro' if v.read_only else 'rw'}" for v in spec.volumes),
        *(f"--publish={port}" for port in spec.ports),
    ]


def _slice_options(attachment: Attachment, own: Mapping[str, str]) -> list[str]:
    """A slice's search paths go before the container's `own`."""
    edits = cdi.read(Path(attachment.path))["devices"][0]["containerEdits"] if attachment.kind != "socket" else {}
    given = dict(entry.split("=", 1) for entry in edits.get("env", ())) if edits else {"PYTHONPATH": cdi.RUNTIME_FOLDER}
    paths = {name: path for name, path in given.items() if name in ("PYTHONPATH", "LD_LIBRARY_PATH")}
    # `podman exec` gets the container's flags, but not what CDI adds to its environment.
    environment = [f"--env={name}={':'.join(filter(None, (path, own.get(name))))}" for name, path in paths.items()]
    if machine.is_root() and not any(map(own.get, paths)):
        return [f"--device={attachment.cdi_name}", *environment]
    # The same edits as flags: podman 4 reads only root's CDI folders, and CDI would replace a search path.
    if edits:
        mounts = {mount["containerPath"]: mount["hostPath"] for mount in edits["mounts"]}
    else:
        mounts = cdi.mounts(Path(attachment.path).parent, PACKAGE_FOLDER)
    devices = [f"--device={node['hostPath']}:{node['path']}" for node in edits.get("deviceNodes", ())]
    return [*devices, *(f"--volume={source}:{target}:ro" for target, source in mounts.items()), *environment]
