"""The system calls left to a worker once it has started.

None opens a file to read it, makes a socket or a process, or changes a limit. None gets memory that
RLIMIT_DATA does not count: memfds, System V segments, shared anonymous or growing mappings.
A vendor's engine is allowed more, since it loads libraries late and talks to its driver.
"""

import errno
import mmap
import os

import pyseccomp

_ALLOWED = """
    brk munmap mremap mprotect madvise
    read write readv writev close fcntl fstat newfstatat lseek dup
    recvmsg recvfrom sendto shutdown getsockname poll ppoll
    futex set_robust_list rseq membarrier sched_yield sched_getaffinity getcpu
    clock_gettime clock_getres clock_nanosleep nanosleep gettimeofday time
    rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack restart_syscall
    getpid gettid getrandom getrusage sysinfo uname exit exit_group
""".split()  # noqa: SIM905
_FOR_LIBRARIES = """
    openat access faccessat faccessat2 readlink readlinkat getdents64 getcwd statx statfs fstatfs pread64
    getuid geteuid getgid getegid get_mempolicy
""".split()  # noqa: SIM905
_FOR_DEVICES = "ioctl mmap eventfd2 pipe2 epoll_create1 epoll_ctl epoll_wait epoll_pwait".split()  # noqa: SIM905
_CLONE_THREAD = 0x10000
_MAP_GROWSDOWN = 0x100
_MAP_HUGETLB = 0x40000
_FIONBIO = 0x5421
_AT_FDCWD, _INT = -100, 0xFFFFFFFF


def confine(loads_libraries: bool = False, drives_device: bool = False) -> None:
    rules = pyseccomp.SyscallFilter(pyseccomp.ERRNO(errno.EPERM))
    rules.set_attr(pyseccomp.Attr.CTL_TSYNC, 1)
    for name in _ALLOWED + _FOR_LIBRARIES * loads_libraries + _FOR_DEVICES * drives_device:
        rules.add_rule(pyseccomp.ALLOW, name)
    uncounted = _MAP_GROWSDOWN | _MAP_HUGETLB
    for must_be_clear in (mmap.MAP_SHARED | uncounted, mmap.MAP_ANONYMOUS | uncounted):
        rules.add_rule(pyseccomp.ALLOW, "mmap", pyseccomp.Arg(3, pyseccomp.MASKED_EQ, must_be_clear, 0))
    rules.add_rule(pyseccomp.ALLOW, "ioctl", pyseccomp.Arg(1, pyseccomp.EQ, _FIONBIO))
    # As ONNX Runtime's profiler opens its file. All is mounted read-only but one folder, locked between profiles.
    for flags in () if loads_libraries else (0, os.O_CLOEXEC):
        to_write = pyseccomp.Arg(2, pyseccomp.EQ, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | flags)
        # Not from a folder that a client has passed.
        rules.add_rule(
            pyseccomp.ALLOW, "openat", pyseccomp.Arg(0, pyseccomp.MASKED_EQ, _INT, _AT_FDCWD & _INT), to_write
        )
    thread = pyseccomp.Arg(0, pyseccomp.MASKED_EQ, _CLONE_THREAD, _CLONE_THREAD)
    rules.add_rule(pyseccomp.ALLOW, "clone", thread)
    # A filter cannot see clone3's flags. On ENOSYS, libc falls back to clone.
    rules.add_rule(pyseccomp.ERRNO(errno.ENOSYS), "clone3")
    rules.load()
