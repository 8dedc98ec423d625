"""Runs a vnpu command that kills itself at one boundary of its plan.

Usage: python -m tests.support.crash POINT ARGUMENTS...

Boundaries are counted from 0: before and after each step's do or undo, after the commit, and around each
step of a migration.
The command exits normally if it has fewer. With INSTEAD in its environment, it runs that in a shell there, and goes on.
"""

import itertools
import os
import signal
import subprocess
import sys
import threading

import vnpu.manager  # noqa: F401  It brings every kind of step.
from vnpu.cli.main import main
from vnpu.fleet import migration
from vnpu.ledger.journal import Journal
from vnpu.manager import journeys, parking
from vnpu.types.plan import STEP_TYPES

point, passed = int(sys.argv[1]), itertools.count()


def boundary():
    if next(passed) != point:
        return
    if "INSTEAD" in os.environ:
        subprocess.run(os.environ["INSTEAD"], shell=True, check=True)
    else:
        os.kill(os.getpid(), signal.SIGKILL)


def between_boundaries(function):
    def wrapped(*arguments):
        boundary()
        outcome = function(*arguments)
        boundary()
        return outcome

    return wrapped


def wrap_steps(wrapper):
    """Only the journal's own calls: a step may call its other methods."""
    inside = threading.local()

    def outermost(method):
        def call(*arguments, **options):
            if getattr(inside, "now", False):
                return method(*arguments, **options)
            inside.now = True
            try:
                return wrapper(method)(*arguments)
            finally:
                inside.now = False

        return call

    methods = [(kind, name, getattr(kind, name)) for kind in STEP_TYPES.values() for name in ("do", "undo", "delete")]
    for kind, name, method in methods:
        setattr(kind, name, outermost(method))


wrap_steps(between_boundaries)
Journal._commit = between_boundaries(Journal._commit)
_STEPS_OF_A_MOVE = {
    journeys: ["store"],
    migration: ["_ask"],
    migration.luggage: ["copy"],
    migration.migration: ["migrate"],
    parking: ["_pause_programs"],
    parking.parked: ["begin", "park"],
}
for module, names in _STEPS_OF_A_MOVE.items():
    for name in names:
        setattr(module, name, between_boundaries(getattr(module, name)))
main(*sys.argv[2:])
