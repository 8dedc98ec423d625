"""Keeping slices busy, and reading what `vnpu metrics` prints."""

import contextlib
import subprocess
import threading

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from tests.support import models

HOSTILE = 'x"} 1\nvnpu_forged 1\n\x1b[2J<script>\\ [bold]‮'


def parsed(text):
    """By a sample's name, then the values of its labels in the order of their names."""
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {(sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value for sample in samples}


@contextlib.contextmanager
def busy(*sessions, rounds=300):
    """Each session of the spinner calls in a loop. A call that fails, fails the test."""
    stop, errors = threading.Event(), []

    def call(session):
        try:
            while not stop.is_set():
                session.run(None, {"rounds": np.array(rounds)})
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=call, args=[session]) for session in sessions]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert errors == []


def spinners(host, *names):
    return [host.session(name, models.spinner()) for name in names]


@contextlib.contextmanager
def running(host, *arguments):
    """A command that goes on until it is told to end."""
    with subprocess.Popen([*host.command, *map(str, arguments)], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()
