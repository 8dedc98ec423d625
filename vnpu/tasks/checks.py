"""Refusing at once a request that would only fail later, perhaps after hours in the queue."""

import os
import re
import shutil

from vnpu.containers import podman
from vnpu.tasks.task import STRATEGIES, Need, Request
from vnpu.types.errors import BadInput
from vnpu.types.units import MIB, WHOLE, parse_name

MOST_SLICES = 16  # The search for their cards is complete, and so grows fast.
MOST_PRIORITY = 1000
_LABEL = re.compile(r"[a-z0-9]([a-z0-9_]{0,22}[a-z0-9])?")  # It goes into a slice's name and a variable's.
_VARIABLE = re.compile(r"[^=\s*\0]+")


def check(request: Request) -> None:
    _check_standing(request)
    _check_needs(request)
    if any("\0" in text for text in (*request.command, *request.env.values(), request.directory)):
        raise BadInput("A task's command, environment and folder cannot hold a NUL character. Take it out.")
    for name in request.env:
        if not _VARIABLE.fullmatch(name):
            raise BadInput(f"{name!r} is not a variable's name. Write NAME=VALUE.")
    if request.image is None:
        _check_command(request)
        return
    if request.image.kind == "folder" and not request.command:
        raise BadInput("A root folder has no command of its own. Give one after `--`.")
    podman.check_image(request.image)
    for volume in request.volumes:
        if volume.is_path and not os.path.exists(volume.source):
            raise BadInput(f"The volume {volume.source} does not exist. Make it, or mend the path.")


def _check_standing(request: Request) -> None:
    if request.name and parse_name(request.name).removeprefix("task-").isdigit():
        raise BadInput(f"The name '{request.name}' would be taken for a task's id. Choose another.")
    if not request.owner.isprintable() or len(request.owner) > 64:
        raise BadInput(f"{request.owner!r} cannot be an owner. Use up to 64 printable characters.")
    if abs(request.priority) > MOST_PRIORITY:
        raise BadInput(f"{request.priority} is not a priority. Give one from {-MOST_PRIORITY} to {MOST_PRIORITY}.")
    if request.strategy not in (None, *STRATEGIES):
        raise BadInput(f"{request.strategy!r} is not a strategy. Choose {' or '.join(STRATEGIES)}.")


def _check_needs(request: Request) -> None:
    if not 1 <= len(request.needs) <= MOST_SLICES:
        raise BadInput(f"A task has from 1 to {MOST_SLICES} slices, and this one asks for {len(request.needs)}.")
    for label, need in zip(request.labels, request.needs, strict=True):
        if not _LABEL.fullmatch(label):
            raise BadInput(f"{label!r} cannot label a slice. Use up to 24 small letters, digits and inner '_'.")
        if request.labels.count(label) > 1:
            raise BadInput(f"Two slices have the label '{label}'. Give each its own.")
        _check_size(need)


def _check_size(need: Need) -> None:
    if (need.share is None) == (need.template is None):
        raise BadInput("Say how large each slice is: give it either a share or a template.")
    if not 0 <= (need.share or 0) <= WHOLE or (need.memory is not None and need.memory < MIB):
        raise BadInput(f"A share is from 0 to {WHOLE} tenths of a percent, and a memory size at least {MIB} bytes.")


def _check_command(request: Request) -> None:
    if request.volumes or request.network:
        raise BadInput("Volumes and a network are for a container. Give --image, or leave them out.")
    if not request.command:
        raise BadInput("There is nothing to run. Give a command after `--`, or an --image.")
    if not os.path.isabs(request.directory) or not os.path.isdir(request.directory):
        raise BadInput(f"{request.directory} is not a folder's absolute path. Submit the task from another.")
    program = request.command[0]
    folders = [""] if "/" in program else os.get_exec_path({**os.environ, **request.env})
    if not any(shutil.which(os.path.join(request.directory, folder, program)) for folder in folders):
        raise BadInput(f"Cannot run {program!r}: there is no such program. Check its name, its mode and PATH.")
