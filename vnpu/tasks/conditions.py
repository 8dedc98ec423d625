"""What a process inherits besides its environment, so that a task runs as if its submitter had started it."""

import os
import re
import resource
from pathlib import Path

from vnpu.types.frozen import frozen

_LIMITS = {name: getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")}


@frozen
class Conditions:
    umask: int
    nice: int
    cpus: tuple[int, ...]
    limits: dict[str, list[int]]  # Soft and hard.

    @classmethod
    def of(cls, pid: int) -> "Conditions":
        (umask,) = re.findall(r"^Umask:\s*([0-7]+)", Path(f"/proc/{pid}/status").read_text(), re.MULTILINE)
        limits = {name: list(resource.prlimit(pid, number)) for name, number in _LIMITS.items()}
        return cls(int(umask, 8), os.getpriority(os.PRIO_PROCESS, pid), tuple(os.sched_getaffinity(pid)), limits)

    def enter(self) -> None:
        os.umask(self.umask)
        os.setpriority(os.PRIO_PROCESS, 0, self.nice)
        os.sched_setaffinity(0, self.cpus)
        for name, (soft, hard) in self.limits.items():
            resource.setrlimit(_LIMITS[name], (soft, hard))

    def allows(self, other: "Conditions") -> bool:
        """Whether its child could enter those without privilege, which cannot raise a hard limit or a priority."""
        hard_limits = ((self.limits[name][1], hard) for name, (_, hard) in other.limits.items())
        return self.nice <= other.nice and all(_size(own) >= _size(wanted) for own, wanted in hard_limits)

    def can_be_entered(self) -> bool:
        """By a child of this process, with whatever privilege it has."""
        child = os.fork()
        if child == 0:
            try:
                self.enter()
                os._exit(0)
            finally:
                os._exit(1)
        return os.waitpid(child, 0)[1] == 0


def _size(limit: int) -> float:
    return float("inf") if limit == resource.RLIM_INFINITY else limit
