"""The `bench` command."""

import os
from pathlib import Path
from typing import Any

import click

from vnpu.cli import common
from vnpu.cli.printing import print_json
from vnpu.libvirt import domains
from vnpu.manager.target import Target
from vnpu.types.errors import BadInput


@click.command("bench")
@click.argument("measures", nargs=-1)
@click.option("--cpu", type=click.IntRange(0), help="For the card.  [default: the last that nothing claims]")
@click.option("--model", type=click.Choice(["resnet50", "shufflenet"]), default="resnet50", help="For sharing.")
@click.option("--effort", type=common.Number(0, 100), default=1.0, help="Multiplies the number of rounds.")
@click.option("--platform", default="opencl:0", show_default=True, metavar="NAME:N", help="The device for shims.")
@click.option(
    "--language-model",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="For decoding: a folder made by onnxruntime-genai's builder.  [default: one of SmolLM2-135M's shape]",
)
@common.as_json
@click.pass_obj
def run(target: Target, /, measures: tuple[str, ...], cpu: int | None, as_json: bool, **given: Any) -> None:
    """Measure speed, shares and preemption on a temporary card, each in turns with its baseline.

    The measures are speed, call, decoding, loading, footprint, shares, crowd, neighbours, priority, wake, memory and
    monitoring, which all run if none is named and take about 40 minutes; and container, guest, transports,
    shim-speed, shim-shares, shim-priority and shim-memory.

    vnpu bench speed shares
    """
    from vnpu.manager import vm_tuning
    from vnpu.tools import bench
    from vnpu.tools.bench.rig import Setting

    if unknown := set(measures) - set(bench.MEASURES):
        raise BadInput(f"There is no measure '{min(unknown)}'. Choose among {', '.join(bench.MEASURES)}.")
    domains.check_local(target.uri)
    setting = Setting(vm_tuning.free_cpu(target.manager(), os.sched_getaffinity(0), cpu), target.uri, **given)
    rows = []
    for measure in measures or [name for name in bench.MEASURES if name not in bench.BY_NAME_ONLY]:
        for figure in bench.MEASURES[measure](setting):
            rows.append({"measure": measure, **figure._asdict()})
            spread = "; quartiles {:.3f} to {:.3f}".format(*figure.quartiles) if figure.quartiles else ""
            click.echo(f"{figure.name}: {figure.value:.3f} {figure.unit} (n={figure.samples}{spread})", err=as_json)
    if as_json:
        print_json(rows)
