"""Containers, through podman. The same code runs on the host and in a guest."""

import functools
import hashlib
import json
import os
import resource
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vnpu.host import cdi_files, machine, tools
from vnpu.host.daemons import PACKAGE_FOLDER
from vnpu.model.codec import from_plain
from vnpu.model.errors import BadInput, NotFound, VnpuError
from vnpu.model.plan import Args
from vnpu.model.records import Attachment
from vnpu.model.spec import ContainerSpec, Image
from vnpu.render import cdi

_LABEL = "local.vnpu.digest"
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
    *arguments: str | Path, timeout: float | None = _TIMEOUT, check: bool = True
) -> subprocess.CompletedProcess[str]:
    return tools.run("podman", *global_options(), *arguments, timeout=timeout, check=check)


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


def check_absent(args: Args) -> None:
    if args["name"] in listing():
        raise VnpuError(f"podman has a container '{args['name']}' that the ledger does not know. Remove or rename it.")


def run(args: Args) -> None:
    digest = hashlib.sha256(json.dumps(args, sort_keys=True).encode()).hexdigest()
    found = listing().get(args["name"])
    if found is not None and _digest(found) == digest:
        start(args["name"])
        return
    spec = from_plain(ContainerSpec, args["spec"])
    attachments = [from_plain(Attachment, args["attachment"])] if args["attachment"] else []
    arguments = _run_arguments(args["name"], digest, spec, attachments)
    if found is not None:
        remove(args)
    _podman("run", "--detach", *arguments)


def foreground_command(spec: ContainerSpec, attachments: Sequence[Attachment]) -> list[str]:
    """It passes on the container's output, signals and exit status. `remove` clears up after it."""
    arguments = _run_arguments(spec.name, "foreground", spec, attachments)
    return [tools.require("podman"), *global_options(), "run", "--log-driver=none", *arguments]


def _run_arguments(name: str, digest: str, spec: ContainerSpec, attachments: Sequence[Attachment]) -> list[str]:
    image, image_environment = _image_options(spec.image)
    python_path = (image_environment | spec.env).get("PYTHONPATH")
    # Slices have the runtime and their driver's files in common, and podman refuses a mount that is given twice.
    slices = dict.fromkeys(option for one in attachments for option in _slice_options(one, python_path))
    options = [f"--name={name}", f"--label={_LABEL}={digest}", *limit_options(), *_spec_options(spec), *slices]
    return ["--pull=never", *options, *image, *spec.command]


def remove(args: Args, _: None = None) -> None:
    found = listing().get(args["name"])
    if found is not None and _digest(found) is not None:
        _podman("rm", "--force", "--time=2", "--volumes", args["name"])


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
    inspected = _podman("image", "inspect", "--format=json", name, check=False)
    if inspected.returncode != 0:
        raise NotFound(f"'{name}' is no folder or archive, and is not in podman's store. Run `podman pull` first.")
    entries = json.loads(inspected.stdout)[0].get("Config", {}).get("Env") or []
    return dict(entry.partition("=")[::2] for entry in entries)


def _spec_options(spec: ContainerSpec) -> list[str]:
    network = spec.network or (None if spec.ports else "none")
    return [
        *([f"--network={network}"] if network else []),
        *(f"--env={name}={value}" for name, value in spec.env.items()),
        *(f"--volume={v.source}:{v.target}:{'ro' if v.read_only else 'rw'}" for v in spec.volumes),
        *(f"--publish={port}" for port in spec.ports),
    ]


def _slice_options(attachment: Attachment, python_path: str | None) -> list[str]:
    environment = f"--env=PYTHONPATH={':'.join(filter(None, (cdi.RUNTIME_FOLDER, python_path)))}"
    if machine.is_root() and not (python_path and attachment.kind == "socket"):
        # `podman exec` gets the container's flags, but not what CDI adds to its environment.
        return [f"--device={attachment.cdi_name}", *[environment] * (attachment.kind == "socket")]
    # The same edits as flags: podman 4 reads only root's CDI folders, and CDI would replace PYTHONPATH.
    if attachment.kind == "devices":
        edits = cdi_files.read(Path(attachment.path))["devices"][0]["containerEdits"]
        return [
            *(f"--device={node['hostPath']}:{node['path']}" for node in edits["deviceNodes"]),
            *(f"--volume={mount['hostPath']}:{mount['containerPath']}:ro" for mount in edits["mounts"]),
        ]
    mounts = cdi.mounts(Path(attachment.path).parent, PACKAGE_FOLDER)
    return [*(f"--volume={source}:{target}:ro" for target, source in mounts.items()), environment]
