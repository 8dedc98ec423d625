"""With a qemu+ssh URI, a command runs wholly on that host."""

import functools
import logging
import os
import sys
import threading
from pathlib import Path
from typing import BinaryIO

import click
from click.core import ParameterSource

from vnpu.cli import common
from vnpu.config.input_file import InputFile
from vnpu.fleet import remote, remote_request
from vnpu.fleet.remote import Unreachable
from vnpu.fleet.remote_request import CarriedFile, Request

log = logging.getLogger(__name__)
_ALWAYS_HERE = ("help", "manual", "completion", "console", remote_request.COMMAND)
# These can do with what the other host's libvirt says, where it has no vnpu.
_THROUGH_LIBVIRT = ("nodeinfo", "domxml", "list", "dominfo", "dumpxml", "check", "card-list", "card-info")


def forward(root: click.Context, command: click.Command, arguments: list[str]) -> None:
    """Exits with the status that it had there. Returns if the command is to run here."""
    uri = root.params["uri"] or os.environ["LIBVIRT_DEFAULT_URI"]
    typed = {name for name in root.params if root.get_parameter_source(name) == ParameterSource.COMMANDLINE}
    # Those two name files of this machine, with which to judge the other.
    if command.name in _ALWAYS_HERE or typed & {"sysfs_root", "settings"}:
        return
    context = click.Context(command, root, command.name, **command.context_settings)
    values, _, met = command.make_parser(context).parse_args(list(arguments))
    if any("--help" in parameter.opts for parameter in met):
        return
    carried = [parameter for parameter in command.params if isinstance(parameter.type, common.FileArgument)]
    given = [values.get(str(parameter.name)) for parameter in carried]
    paths = [
        path for value in given for path in (value if isinstance(value, tuple) else [value]) if isinstance(path, str)
    ]
    # Kept, since a pipe cannot be read again if the command runs here after all.
    read = root.meta[common.FILES] = {path: InputFile.read(Path(path)) for path in paths}
    files = tuple(CarriedFile.of(path, file) for path, file in read.items())
    options = ["--state-dir", str(root.params["state_dir"])] * ("state_dir" in typed) + ["-v"] * root.params["verbose"]
    request = Request((*options, str(command.name), *arguments), files, sys.stderr.isatty())

    writers = (functools.partial(_write, stream.buffer) for stream in (sys.stdout, sys.stderr))
    try:
        root.exit(remote.run(uri, request, next(writers), next(writers), threading.Event()))
    except Unreachable as error:
        if command.name not in _THROUGH_LIBVIRT:
            raise
        log.warning("%s Asking its libvirt instead, which knows nothing of slices.", error)


def _write(stream: BinaryIO, chunk: bytes) -> None:
    stream.write(chunk)
    stream.flush()
