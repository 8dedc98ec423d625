"""Commands about cards."""

from dataclasses import replace
from typing import Any

import click

from vnpu.cli import common
from vnpu.cli.common import parsed_by
from vnpu.manager import hardware, reports
from vnpu.manager.target import Target
from vnpu.model.engines import PROVIDERS, Engine
from vnpu.model.errors import BadInput
from vnpu.model.records import key_of
from vnpu.model.spec import CardSpec, Spec
from vnpu.model.units import parse_cpus, parse_size, require_address

_COUNT = click.IntRange(1, 1000)
_ENGINE_KEYS = ("engine_name", "device", "path", "options", "preemption_level", "memory_cap")


def _pairs(_context: click.Context, _parameter: click.Parameter, given: tuple[str, ...]) -> dict[str, str] | None:
    for pair in given:
        if "=" not in pair[1:]:
            raise BadInput(f"{pair!r} does not set an engine's option. Write NAME=VALUE.")
    return dict(pair.split("=", 1) for pair in given) or None


def _engine_options(command: common.F) -> common.F:
    folder = click.Path(exists=True, file_okay=False, resolve_path=True)
    options = (
        click.option("--engine", "engine_name", type=click.Choice(list(PROVIDERS)), help="What it computes with."),
        click.option("--device", metavar="ADDRESS", callback=parsed_by(require_address), help="The engine's card."),
        click.option("--engine-path", "path", type=folder, help="A folder with the engine's build of ONNX Runtime."),
        click.option(
            "--engine-option", "options", metavar="NAME=VALUE", multiple=True, callback=_pairs, help="For its provider."
        ),
        click.option(
            "--preemption-level",
            type=click.IntRange(1, 3),
            help="How finely a call is interrupted.  [default: the engine's highest]",
        ),
        click.option(
            "--memory-cap/--no-memory-cap", default=None, help="Without it, an engine that has no cap is accepted."
        ),
    )
    for option in reversed(options):
        command = option(command)
    return command


def _with_settings(card: CardSpec, given: dict[str, Any]) -> CardSpec:
    """Naming an engine drops the settings of the one before."""
    own = {key.removeprefix("engine_"): value for key, value in given.items() if key in _ENGINE_KEYS}
    engine = replace(Engine() if "name" in own else card.engine, **own)
    return replace(card, engine=engine, **{key: value for key, value in given.items() if key not in _ENGINE_KEYS})


@click.command("card-create")
@common.new_name
@click.option("--cpus", required=True, metavar="LIST", callback=parsed_by(parse_cpus), help="Its host CPUs.")
@click.option("--memory", required=True, metavar="SIZE", callback=parsed_by(parse_size), help="Its memory.")
@common.policy_option("How slices share it:", default=CardSpec.policy, show_default=True)
@click.option("--max-instances", type=_COUNT, default=CardSpec.max_instances, show_default=True, help="Most slices.")
@click.option("--sandbox/--no-sandbox", default=True, help="Without it, a model can harm the host.")
@_engine_options
@common.dry_run
@common.as_json
@click.pass_obj
def create(target: Target, /, dry_run: bool, as_json: bool, **settings: Any) -> None:
    """Make an emulated card, which runs ONNX models on host CPUs or on a real card.

    \b
    vnpu card-create npu0 --cpus 1 --memory 4GiB
    """
    card = _with_settings(CardSpec("", (), 0), common.given(settings))
    plan = target.manager(dry_run).apply(Spec(cards=(card,)), only_new=True)
    common.print_plan(plan, as_json, dry_run)


@click.command("card-set")
@click.argument("name", metavar="CARD")
@click.option("--cpus", metavar="LIST", callback=parsed_by(parse_cpus), help="Another count restarts workers.")
@click.option("--memory", metavar="SIZE", callback=parsed_by(parse_size), help="At least what its slices hold.")
@common.policy_option("How slices share it:")
@click.option("--max-instances", type=_COUNT, help="Most slices.")
@_engine_options
@click.option("--vfs", metavar="COUNT|auto", help="A real card's VFs. With auto, it has them while slices need them.")
@common.dry_run
@common.as_json
@click.pass_obj
def change(target: Target, /, name: str, vfs: str | None, dry_run: bool, as_json: bool, **settings: Any) -> None:
    """Change an emulated card while it runs, a real card's number of VFs, or in a guest a vNPU's policy.

    \b
    vnpu card-set npu0 --policy native
    """
    given = common.given(settings)
    if vfs is not None:
        if given or not (vfs == "auto" or vfs.isdecimal()):
            raise BadInput("--vfs takes a count or auto, and goes with no other setting.")
        common.print_plan(
            hardware.set_vfs(target.manager(dry_run), name, None if vfs == "auto" else int(vfs)), as_json, dry_run
        )
        return
    if not given:
        raise BadInput("There is nothing to set. Give --policy, or another option from `vnpu card-set --help`.")
    plan = target.manager(dry_run).change_card(name, lambda card: _with_settings(card, given))
    common.print_plan(plan, as_json, dry_run)


@click.command("card-delete")
@click.argument("name", metavar="CARD")
@common.dry_run
@common.as_json
@click.pass_obj
def delete(target: Target, name: str, dry_run: bool, as_json: bool) -> None:
    """Remove an emulated card that has no slices.

    \b
    vnpu card-delete npu0
    """
    common.print_plan(target.manager(dry_run).delete([key_of("card", name)]), as_json, dry_run)


@click.command("card-list")
@common.as_json
@click.pass_obj
def list_cards(target: Target, as_json: bool) -> None:
    """List the cards. In a guest, each vNPU is one.

    \b
    vnpu card-list
    """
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
@click.argument("name", metavar="CARD")
@common.as_json
@click.pass_obj
def info(target: Target, name: str, as_json: bool) -> None:
    """Show one card.

    \b
    vnpu card-info npu0 --json
    """
    common.print_details(reports.one(reports.cards(target.manager()), "card", name), as_json)
