"""Commands about the host as a whole."""

import os
import sys
from typing import TYPE_CHECKING

import click

from vnpu.cli import common
from vnpu.cli.printing import cell, print_drawing, print_json, print_rows
from vnpu.manager import card_tree
from vnpu.manager.card_tree import Branch
from vnpu.manager.target import Target
from vnpu.types.errors import NotReady, VnpuError
from vnpu.types.transports import AUTO, TRANSPORTS

if TYPE_CHECKING:
    from rich.tree import Tree


@click.command("doctor")
@common.as_json
@click.pass_obj
def doctor(target: Target, as_json: bool) -> None:
    """Check this host, with a fix for each finding. Exits 5 if something cannot work.

    vnpu doctor
    """
    from vnpu.tools.doctor import examine

    findings = examine(target.layout, target.uri)
    if as_json:
        print_json(findings)
    for finding in () if as_json else findings:
        click.echo(f"{finding.status:<8}{finding.check:<14}{finding.detail}")
    if any(finding.status == "fail" for finding in findings):
        sys.exit(NotReady.exit_status)


@click.command("demo")
@click.option("--transport", type=click.Choice([AUTO, *TRANSPORTS]), default=AUTO, help="How VMs reach the card.")
@common.as_json
@click.pass_obj
def demo(target: Target, transport: str, as_json: bool) -> None:
    """Run a model in all four mounting modes, check the results, and clean up.

    If vfio-user is asked for and this host's QEMU lacks it, a private one is unpacked.

    vnpu demo --transport ivshmem
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it on import.
    from vnpu.tools.demo import run_demo

    used, results = run_demo(target.layout, target.uri, transport, lambda message: click.echo(message, err=as_json))
    if as_json:
        print_json({"transport": used, "modes": results})
    else:
        click.echo()
        print_rows(results, False, "mode", "workloads", "matches_native")
    wrong = [str(result["mode"]) for result in results if not result["matches_native"]]
    if wrong:
        raise VnpuError(f"The output differs from ONNX Runtime's own in: {', '.join(wrong)}. Please report this.")


@click.command("tree")
@common.guest_timeout()
@common.as_json
@click.pass_obj
def tree(target: Target, timeout: float, as_json: bool) -> None:
    """Draw each card with its slices, the VMs that hold them, their guests' slices, and containers.

    vnpu tree
    """
    from rich.tree import Tree

    cards = card_tree.tree(target.manager(), timeout)
    if as_json:
        print_json(cards)
        return
    for card in cards:
        drawing = Tree(_label(card))
        _draw(drawing, card)
        print_drawing(drawing)


def _draw(branch: "Tree", node: Branch) -> None:
    for child in node.children:
        _draw(branch.add(_label(child)), child)


def _label(node: Branch) -> str:
    facts = [cell(key, getattr(node, key)) for key in ("share", "memory", "policy", "state") if getattr(node, key)]
    return f"{node.kind} {cell('name', node.name)}" + (f"  ({', '.join(facts)})" if facts else "")
