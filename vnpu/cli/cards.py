"""Commands about cards."""

from typing import Any

import click

from vnpu.cli import common
from vnpu.config import spec_file
from vnpu.config.value import Value
from vnpu.manager import hardware, reports
from vnpu.manager.core import Manager
from vnpu.types.engines import PROVIDERS
from vnpu.types.errors import BadInput
from vnpu.types.plan import Plan
from vnpu.types.platforms import PLATFORMS
from vnpu.types.records import key_of
from vnpu.types.spec import CardSpec, Spec

_COLUMNS = ("name", "driver", "address", "numa_node", "cpus", "policy", "memory", "free_share", "free_memory", "state")


def _as_spec(given: dict[str, Any]) -> Value:
    """The options as a spec's card, so that both are read by the same rules."""
    for pair in given["options"]:
        if "=" not in pair[1:]:
            raise BadInput(f"{pair!r} does not set an engine's option. Write NAME=VALUE.")
    engine = {key: given.pop(key) for key in ("device", "path", "preemption_level", "memory_cap")}
    engine["name"] = given.pop("engine")
    engine["options"] = dict(pair.split("=", 1) for pair in given.pop("options")) or None
    emulated = {key: given.pop(key, None) for key in ("cpus", "memory", "sandbox", "hold_programs")}
    if given.get("platform"):
        given["memory"] = emulated.pop("memory")
        if all(value is None for value in (*emulated.values(), *engine.values())):
            return Value.of(given)
        raise BadInput("A card on a --platform has no CPUs, sandbox or engine to set. Leave those options out.")
    return Value.of(given | {"emulated": emulated | {"engine": engine}})


def _engine_options(command: common.F) -> common.F:
    folder = click.Path(exists=True, file_okay=False, resolve_path=True)
    options = (
        click.option(
            "--hold-programs/--no-hold-programs", default=None, help="Without it, only models are held to a slice."
        ),
        click.option("--engine", type=click.Choice(list(PROVIDERS)), help="What it computes with."),
        click.option("--device", metavar="ADDRESS", help="The engine's card."),
        click.option("--engine-path", "path", type=folder, help="A folder with the engine's build of ONNX Runtime."),
        click.option("--engine-option", "options", metavar="NAME=VALUE", multiple=True, help="For its provider."),
        click.option(
            "--preemption-level",
            metavar="1|2|3",
            help="How finely a call is interrupted.  [default: the engine's highest]",
        ),
        click.option(
            "--memory-cap/--no-memory-cap", default=None, help="Without it, an engine that has no cap is accepted."
        ),
    )
    for option in reversed(options):
        command = option(command)
    return command


@common.changing("card-create")
@common.new_name
@click.option("--cpus", metavar="LIST", help="An emulated card's host CPUs.")
@click.option("--platform", metavar="NAME:N", help=f"A real device to share instead: {', '.join(PLATFORMS)}.")
@click.option("--memory", metavar="SIZE", help="Its memory.  [default on a platform: 90% of the device's]")
@common.policy_option(f"How slices share it, if not {CardSpec.policy}:")
@click.option("--max-instances", metavar="N", help=f"Most slices.  [default: {CardSpec.max_instances}]")
@click.option("--sandbox/--no-sandbox", default=None, help="Without it, a model can harm the host.")
@_engine_options
def create(manager: Manager, /, **given: Any) -> Plan:
    """Make an emulated card, or share a real device among unmodified programs.

    vnpu card-create npu0 --cpus 1 --memory 4GiB
    vnpu card-create gpu0 --platform cuda:0
    """
    if not given["platform"] and None in (given["cpus"], given["memory"]):
        raise BadInput("A card needs --cpus and --memory, or else a --platform.")
    card = spec_file.card_change(_as_spec(given), whole=True)(CardSpec("", (), 0))
    return manager.apply(Spec(cards=(card,)), only_new=True)


@common.changing("card-set")
@click.argument("name", metavar="CARD")
@click.option("--cpus", metavar="LIST", help="Another count restarts workers.")
@click.option("--memory", metavar="SIZE", help="At least what its slices hold.")
@common.policy_option("How slices share it:")
@click.option("--max-instances", metavar="N", help="Most slices.")
@_engine_options
@click.option("--vfs", metavar="COUNT|auto", help="A real card's VFs. With auto, it has them while slices need them.")
def change(manager: Manager, /, name: str, vfs: str | None, **given: Any) -> Plan:
    """Change a card while it runs, a real card's number of VFs, or in a guest a vNPU's policy.

    vnpu card-set npu0 --policy native
    """
    is_empty = all(value in (None, ()) for value in given.values())
    if vfs is not None:
        if not is_empty or not (vfs == "auto" or vfs.isdecimal()):
            raise BadInput("--vfs takes a count or auto, and goes with no other setting.")
        return hardware.set_vfs(manager, name, None if vfs == "auto" else int(vfs))
    if is_empty:
        raise BadInput("There is nothing to set. Give --policy, or another option from `vnpu card-set --help`.")
    return manager.change_card(name, spec_file.card_change(_as_spec(given)))


@common.changing("card-delete")
@click.argument("name", metavar="CARD")
def delete(manager: Manager, name: str) -> Plan:
    """Remove a card that you made, once it has no slices.

    vnpu card-delete npu0
    """
    return manager.delete([key_of("card", name)])


@common.reporting("card-list", *_COLUMNS)
def list_cards(manager: Manager) -> object:
    """List the cards. In a guest, each vNPU is one.

    vnpu card-list
    """
    return reports.cards(manager)


@common.reporting("card-info")
@click.argument("name", metavar="CARD")
def info(manager: Manager, name: str) -> object:
    """Show one card.

    vnpu card-info npu0 --json
    """
    return reports.card(manager, name)
