"""Measures `vnpu slice-list` with 1,000 slices against itself with one."""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.placement import medians, process
from vnpu.api import Host

MANY = 1000


def main() -> None:
    card = {"name": "npu0", "emulated": {"cpus": max(os.sched_getaffinity(0)), "memory": "4GiB"}, "max_instances": MANY}
    with contextlib.ExitStack() as cleanup:
        commands = []
        for count in (1, MANY):
            folder = cleanup.enter_context(tempfile.TemporaryDirectory())
            spec = {"cards": [card], "slices": [{"name": f"s{n}", "card": "npu0", "share": 0.1} for n in range(count)]}
            host = Host(state_dir=folder)
            host.apply(spec)
            cleanup.callback(host.delete, spec)
            assert [report.state for report in host.slices()] == ["available"] * count
            commands.append((Path(sys.executable).with_name("vnpu"), "--state-dir", folder, "slice-list"))
        for title, options in {"slice-list": (), "slice-list --json": ("--json",)}.items():
            few, many = medians(*(process(*map(str, command), *options) for command in commands))
            print(f"{title}: {MANY:,} slices take {many / few:.2f} times as long as one ({many:.3f} s, {few:.3f} s)")


if __name__ == "__main__":
    main()
