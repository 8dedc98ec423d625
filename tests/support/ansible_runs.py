"""The collection, built and installed as a user would, and real runs of ansible-playbook."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

from tests.support.machine import CARD_CPU, CHECKOUT

PROGRAMS = Path(sys.prefix, "fleet/bin")
SOURCE = CHECKOUT / "ansible"
VNPU = Path(sys.prefix, "bin/vnpu")
CHECK = {"check_mode": True}


class Ansible:
    def __init__(self, folder):
        self.folder, self.collections = folder, folder / "collections"
        (folder / "callbacks").mkdir()
        shutil.copyfile(Path(__file__).with_name("ansible_callback.py"), folder / "callbacks/outcomes.py")
        self.environment = os.environ | {
            "PATH": f"{PROGRAMS}:{os.environ['PATH']}",
            "LC_ALL": "C.UTF-8",
            "ANSIBLE_HOME": str(folder / "home"),
            "ANSIBLE_REMOTE_TEMP": str(folder / "remote"),
            "ANSIBLE_COLLECTIONS_PATH": str(self.collections),
            "ANSIBLE_CALLBACK_PLUGINS": str(folder / "callbacks"),
            "ANSIBLE_PIPELINING": "1",
            "ANSIBLE_NOCOLOR": "1",
            "ANSIBLE_NO_TARGET_SYSLOG": "1",
        }
        self.run("ansible-galaxy", "collection", "build", SOURCE, "--output-path", folder)
        self.run("ansible-galaxy", "collection", "install", "--offline", *folder.glob("*.tar.gz"))

    def run(self, program, *arguments, status=0, inside=(), cwd=None, **variables):
        done = subprocess.run(
            list(map(str, (*inside, PROGRAMS / program, *arguments))),
            cwd=cwd or self.folder,
            env=self.environment | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stdout[-4000:] + done.stderr
        assert "DEPRECATION" not in done.stderr, done.stderr
        return done

    def playbook(self, playbook, variables, *flags, **how):
        """The outcome of each task that was not skipped."""
        local = {"ansible_connection": "local", "ansible_python_interpreter": "/usr/bin/python3"}
        inventory = self.folder / "inventory.json"
        inventory.write_text(json.dumps({"vnpu_hosts": {"hosts": {"localhost": local | variables}}}))
        arguments = ("--inventory", inventory, "--diff", *flags, playbook)
        done = self.run("ansible-playbook", *arguments, ANSIBLE_STDOUT_CALLBACK="outcomes", **how)
        return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]

    def play(self, play, *flags, **how):
        file = self.folder / "play.yml"
        file.write_text(yaml.safe_dump([{"hosts": "vnpu_hosts", "gather_facts": False} | play]))
        return self.playbook(file, {}, *flags, **how)

    def tasks(self, options, *tasks):
        """All in one run, which goes on after a failure."""
        return self.play({"module_defaults": {"group/vnpu.vnpu.vnpu": options}, "ignore_errors": True, "tasks": tasks})


def task(module, keywords=None, /, **options):
    return {f"vnpu.vnpu.{module}": options} | (keywords or {})


def thrice(module, /, **options):
    """In check mode, for real, and again."""
    return [task(module, CHECK, **options), task(module, **options), task(module, **options)]


def settled(predicted, made, again):
    """The real run's outcome, once check mode is found to have foretold it, and a second run to do nothing."""
    for outcome in (predicted, made, again):
        assert not outcome["failed"], outcome["msg"]
    assert [predicted["changed"], made["changed"], again["changed"]] == [True, True, False]
    assert (predicted["changes"], predicted["diff"]) == (made["changes"], made["diff"])
    assert (again["changes"], again["diff"]) == ([], [])
    return made


def refusal(outcome):
    assert outcome["failed"] and not outcome["changed"], outcome
    return outcome["msg"]


def actions(*outcomes):
    changes = [change for outcome in outcomes for change in outcome.get("changes", ())]
    return {f"{change['action']} {change['kind']} {change['name']}" for change in changes}


def changed(outcomes):
    return [outcome["task"] for outcome in outcomes if outcome["changed"]]


def options_for(host):
    return {"executable": str(VNPU), "state_dir": str(host.layout.state)}


def mode_variables(host, **more):
    card = {"cpus": CARD_CPU, "memory": "1GiB"}
    return {"vnpu_options": options_for(host), "vnpu_emulated": card, "vnpu_chdir": str(host.folder)} | more
