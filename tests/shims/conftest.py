import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import stand_ins
from tests.support.machine import sandboxed_host


class Program:
    def __init__(self, process):
        self.process, self.pid = process, process.pid

    def send(self, line):
        print(line, file=self.process.stdin, flush=True)
        return self

    def answer(self):
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        return json.loads(line)

    def __call__(self, line):
        return self.send(line).answer()

    def complaints(self):
        return self.process.communicate()[1]


class Device:
    """The card `gpu`, on a platform's stand-in."""

    def __init__(self, host, cleanup, platform, folder, launches):
        self.host, self.platform, self.folder, self.launches, self._cleanup = host, platform, folder, launches, cleanup
        (host.folder / "engine").write_bytes(bytes(8))
        self.environment = os.environ | {"STAND_IN": str(host.folder / "engine")}
        self.create("gpu", f"{platform}:0", "--memory", "4G")

    def create(self, name, device, *options, status=0):
        environment = self.environment | {"LD_LIBRARY_PATH": str(self.folder)}
        return self.host.run("card-create", name, "--platform", device, *options, env=environment, status=status)

    def cut(self, *options, **shares):
        for name, share in shares.items():
            self.host.run("slice-create", name, "--card", "gpu", "--share", share, "--memory", "256M", *options)

    def start(self, name, *prefix, python=sys.executable):
        client = Path(__file__).with_name("client.py"), self.platform, self.folder
        command = [
            *self.host.command,
            "exec",
            name,
            "--",
            *prefix,
            python,
            *client,
            stand_ins.VENDORS[self.platform].library,
        ]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = self._cleanup.enter_context(subprocess.Popen(command, env=self.environment, text=True, **pipes))
        self._cleanup.callback(process.kill)
        program = Program(process)
        program("0")
        return program

    def used(self, name):
        return self.host.usage(name)["memory_used"] >> 20


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    made = {}

    def build(platform):
        if platform not in made:
            folder = tmp_path_factory.mktemp(platform)
            made[platform] = folder, stand_ins.build(platform, folder)
        return made[platform]

    return build


@pytest.fixture
def device(request, built):
    """On CUDA, unless the test is given another."""
    platform = getattr(request, "param", "cuda")
    with sandboxed_host() as host, contextlib.ExitStack() as cleanup:
        yield Device(host, cleanup, platform, *built(platform))
