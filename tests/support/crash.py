"""Runs a vnpu command that kills itself at one boundary of its plan.

Usage: python -m tests.support.crash POINT ARGUMENTS...

Boundaries are counted from 0: before and after each step's do or undo, and after the commit.
The command exits normally if it has fewer.
"""

import itertools
import os
import signal
import sys
from dataclasses import replace

from vnpu.cli.main import main
from vnpu.ledger.journal import Journal
from vnpu.manager.core import ACTIONS

point, passed = int(sys.argv[1]), itertools.count()


def boundary():
    if next(passed) == point:
        os.kill(os.getpid(), signal.SIGKILL)


def between_boundaries(function):
    def wrapped(*arguments):
        boundary()
        function(*arguments)
        boundary()

    return wrapped


for name, action in ACTIONS.items():
    parts = {part: getattr(action, part) for part in ("do", "undo", "leave")}
    ACTIONS[name] = replace(action, **{part: between_boundaries(one) for part, one in parts.items() if one})
Journal._commit = between_boundaries(Journal._commit)
main(*sys.argv[2:])
