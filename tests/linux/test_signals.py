"""A request to stop is obeyed, wherever in the program it arrives."""

import subprocess
import sys
import textwrap

import pytest

PLACES = """
import contextlib, os, signal, sys, time, weakref
from vnpu.sched import allowances

def stop(*_):
    os.kill(os.getpid(), signal.Signals[sys.argv[2]])
    for _ in range(100):  # Python runs the handler in here.
        pass

class Connection:
    __del__ = stop

def finalizer():
    Connection()

def finalizer_before_another():
    [Connection(), type("Other", (), {"__del__": lambda _: None})()]

def weak_reference():
    weakref.finalize(set(), stop)

def careless_library():
    with contextlib.suppress(BaseException):
        stop()

def users_policy():
    allowances.rule_of = lambda _: stop
    try:
        allowances.terms_of("mine", [allowances.Node("a", None, 1, 1, 0, None, None)], None)
    except Exception:
        pass

def linger(seconds):
    for _ in range(seconds * 100):  # A signal that comes just before a sleep is handled only after it.
        time.sleep(0.01)

def arrive(*_):
    globals()[sys.argv[1]]()
    linger(1)
    print("It went on.", flush=True)
    os._exit(9)
"""


def run(program, *arguments):
    command = [sys.executable, "-c", PLACES + textwrap.dedent(program), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)


@pytest.mark.parametrize(
    ("place", "name"),
    [
        ("finalizer", "SIGTERM"),
        ("finalizer", "SIGINT"),
        ("finalizer", "SIGHUP"),
        ("finalizer_before_another", "SIGTERM"),
        ("weak_reference", "SIGTERM"),
        ("careless_library", "SIGTERM"),
        ("careless_library", "SIGINT"),
    ],
)
def test_watch_stops(tmp_path, place, name):
    program = """
        from vnpu.cli.main import main
        from vnpu.manager.watch import Watcher

        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        Watcher.look = arrive
        main("--state-dir", sys.argv[3], "watch")
    """
    done = run(program, place, name, tmp_path)
    assert (done.returncode, done.stdout) == (130, "")
    assert done.stderr.endswith("Interrupted. Any unfinished change was undone.\n") and "ignored" not in done.stderr


@pytest.mark.parametrize("place", ["finalizer", "careless_library", "users_policy"])
def test_a_daemon_stops_and_cleans_up(tmp_path, place):
    program = """
        from pathlib import Path
        from vnpu.linux import daemons

        def prepare(cleanup):
            cleanup.callback(print, "cleaned up", file=sys.stderr)
            return arrive

        daemons.run(Path(sys.argv[3]), prepare)
    """
    assert run(program, place, "SIGTERM", tmp_path).stderr == "cleaned up\n"


def test_an_interrupt_does_not_come_again_while_it_unwinds():
    program = """
        from vnpu.linux import signals

        signals.interrupt_on(signal.SIGTERM)
        with signals.until_interrupted():
            try:
                stop()
            finally:
                linger(1)
                print("cleaned up")
    """
    assert run(program, "", "SIGTERM").stdout == "cleaned up\n"


def test_other_faults_of_finalizers_are_still_reported_and_passed_over():
    program = """
        from vnpu.linux import signals

        signals.interrupt_on(signal.SIGTERM)
        Connection.__del__ = lambda _: 1 / 0
        arrive()
    """
    done = run(program, "finalizer")
    assert done.stdout == "It went on.\n" and "ZeroDivisionError" in done.stderr


def test_an_interrupt_of_a_failing_libvirt_call_stays_an_interrupt():
    program = """
        import contextlib
        from vnpu.libvirt import domains

        connection, failure = domains.connection("test:///default"), domains.bindings().libvirtError
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(100):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.001)
                while True:
                    with contextlib.suppress(failure):
                        connection.lookupByName("missing")
    """
    done = run(program)
    assert (done.returncode, done.stderr) == (0, "")


def test_an_interrupt_that_int_replaces_with_its_own_error_comes_again():
    program = """
        from vnpu.linux import sysfs
        from vnpu.linux import signals

        signals.interrupt_on(signal.SIGVTALRM)
        sysfs.text = lambda _: ""

        def read_until_signalled():
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
            while signal.getitimer(signal.ITIMER_VIRTUAL)[0]:
                sysfs.number("empty")
            linger(10)
            sys.exit("It went on.")

        for _ in range(50):
            with signals.until_interrupted():
                read_until_signalled()
    """
    done = run(program)
    assert (done.returncode, done.stderr) == (0, "")


def test_an_interrupt_that_was_heeded_does_not_come_again_and_a_lost_one_waits_for_a_clean_up():
    program = """
        from vnpu.linux import signals

        signals.interrupt_on(signal.SIGTERM)
        with signals.until_interrupted():
            stop()
        linger(1)
        print("heeded")
        with signals.until_interrupted():
            careless_library()
            with signals.deferred():
                linger(1)
                print("cleaned up")
            print("It went on.")
    """
    done = run(program, "", "SIGTERM")
    assert (done.returncode, done.stdout, done.stderr) == (0, "heeded\ncleaned up\n", "")
