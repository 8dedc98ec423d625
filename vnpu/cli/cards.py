"""Commands about cards."""

from dataclasses import replace
from typing import Any

import click

from vnpu.cli import common
from vnpu.cli.common import Target, parsed_by
from vnpu.manager import hardware, reports
from vnpu.model.errors import BadInput
from vnpu.model.records import key_of
from vnpu.model.spec import CardSpec, Spec
from vnpu.model.units import parse_cpus, parse_size

_POLICY_HELP = "fixed: a share is a cap. native: no compute control."
_COUNT = click.IntRange(1, 1000)


@click.command("card-create")
@common.new_name
@click.option("--cpus", required=True, metavar="LIST", callback=parsed_by(parse_cpus), help="Its host CPUs.")
@click.option("--memory", required=True, metavar="SIZE", callback=parsed_by(parse_size), help="Its memory.")
@click.option("--policy", default=CardSpec.policy, show_default=True, help=_POLICY_HELP)
@click.option("--max-instances", type=_COUNT, default=CardSpec.max_instances, show_default=True, help="Most slices.")
@click.option("--sandbox/--no-sandbox", default=True, help="Without it, a model can harm the host.")
@common.dry_run
@common.as_json
@click.pass_obj
def create(target: Target, /, dry_run: bool, as_json: bool, **settings: Any) -> None:
    """Make an emulated card, which runs ONNX models on host CPUs.

    \b
    vnpu card-create npu0 --cpus 1 --memory 4GiB
    """
    plan = target.manager(dry_run).apply(Spec(cards=(CardSpec(**settings),)), only_new=True)
    common.print_plan(plan, as_json, dry_run)


@click.command("card-set")
@click.argument("name")
@click.option("--cpus", metavar="LIST", callback=parsed_by(parse_cpus), help="Another count restarts workers.")
@click.option("--memory", metavar="SIZE", callback=parsed_by(parse_size), help="At least what its slices hold.")
@click.option("--policy", help=_POLICY_HELP)
@click.option("--max-instances", type=_COUNT, help="Most slices.")
@click.option("--vfs", metavar="COUNT|auto", help="A real card's VFs. With auto, it has them while slices need them.")
@common.dry_run
@common.as_json
@click.pass_obj
def change(target: Target, /, name: str, vfs: str | None, dry_run: bool, as_json: bool, **settings: Any) -> None:
    """Change an emulated card while it runs, or a real card's number of VFs.

    \b
    vnpu card-set npu0 --policy native
    """
    given = {key: value for key, value in settings.items() if value is not None}
    if vfs is not None:
        if given or not (vfs == "auto" or vfs.isdecimal()):
            raise BadInput("--vfs takes a count or auto, and goes with no other setting.")
        common.print_plan(
            hardware.set_vfs(target.manager(dry_run), name, None if vfs == "auto" else int(vfs)), as_json, dry_run
        )
        return
    if not given:
        raise BadInput("There is nothing to set. Give --cpus, --memory, --policy, --max-instances or --vfs.")
    plan = target.manager(dry_run).change_card(name, lambda card: replace(card, **given))
    common.print_plan(plan, as_json, dry_run)


@click.command("card-delete")
@click.argument("name")
@common.dry_run
@common.as_json
@click.pass_obj
def delete(target: Target, name: str, dry_run: bool, as_json: bool) -> None:
    """Remove an emulated card that has no slices."""
    common.print_plan(target.manager(dry_run).delete([key_of("card", name)]), as_json, dry_run)


@click.command("card-list")
@common.as_json
@click.pass_obj
def list_cards(target: Target, as_json: bool) -> None:
    """List the cards. In a guest, each vNPU is one."""
    columns = (
        "name",
        "driver",
        "address",
        "numa_node",
        "cpus",
        "policy",
        "memory",
        "free_share",
        "free_memory",
        "state",
    )
    common.print_rows(reports.cards(target.manager()), as_json, *columns)


@click.command("card-info")
@click.argument("name")
@common.as_json
@click.pass_obj
def info(target: Target, name: str, as_json: bool) -> None:
    """Show one card."""
    common.print_details(reports.one(reports.cards(target.manager()), "card", name), as_json)
