"""Starts a worker, with the card's own build of ONNX Runtime first on its path."""

import os
import socket
import sys

from vnpu.card.meter import Meter
from vnpu.card.tracer import CALLS, Tracer
from vnpu.types.engines import Engine
from vnpu.types.errors import VnpuError
from vnpu.wire import documents


def main(supervisor_fd: str, scheduler_fd: str, encoded: str) -> None:
    supervisor, scheduler = socket.socket(fileno=int(supervisor_fd)), socket.socket(fileno=int(scheduler_fd))
    settings = documents.decode(encoded.encode())
    engine = Engine(**settings["engine"])
    sys.path[:0] = filter(None, [engine.path])
    try:
        from vnpu.card.backend import Backend
        from vnpu.card.worker import Worker

        backend = Backend(engine, len(settings["cpus"]), settings["memory"])
        if engine.name != "cpu" or settings["is_trial"]:
            os.sched_setaffinity(0, settings["cpus"])  # A provider counts its cores as it loads.
            backend.start()
    except (ImportError, VnpuError) as error:
        fix = f"ONNX Runtime cannot be imported ({error}). Install what is missing; for Python, with vnpu's pip."
        supervisor.send((str(error) if isinstance(error, VnpuError) else fix).encode()[:4000])
        sys.exit(1)
    meter, tracer = Meter(settings["meter"]), Tracer(settings["profile_folder"], CALLS)
    worker = Worker(supervisor, scheduler, backend, meter, tracer)
    if settings["sandbox"]:
        from vnpu.card import seccomp

        seccomp.confine(loads_libraries=engine.name != "cpu", drives_device=engine.device is not None)
    supervisor.send(b"ready")
    worker.run()
