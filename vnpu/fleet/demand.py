"""What a flavor asks of Placement, and the names under which hosts offer it."""

import hashlib
import re
from typing import NamedTuple

from vnpu.allocation.request import make_request
from vnpu.allocation.templates import sized
from vnpu.fleet.placement import Amounts
from vnpu.manager import catalog
from vnpu.types.catalog import Flavor
from vnpu.types.settings import Settings
from vnpu.types.spec import SliceSpec, VmSpec
from vnpu.types.units import MIB, WHOLE, ceil_div

SHARED_CPUS, DEDICATED_CPUS, MEMORY = "VCPU", "PCPU", "MEMORY_MB"
SHARE, CARD_MEMORY = "CUSTOM_VNPU_SHARE", "CUSTOM_VNPU_MEMORY_MB"  # A share is in tenths of a percent.


class Demand(NamedTuple):
    host: Amounts
    cards: list[Amounts]  # Each must come from one card.

    def __str__(self) -> str:
        return ", ".join(f"{amount} {name}" for amounts in (self.host, *self.cards) for name, amount in amounts.items())


def custom(kind: str, name: str) -> str:
    """Placement allows only capitals, digits and '_'. A digest keeps apart the names that would lose something."""
    plain = re.sub(r"[^a-z0-9]", "_", name.lower())[:64]
    digest = "" if plain == name else "_" + hashlib.sha256(name.encode()).hexdigest()[:8]
    return f"CUSTOM_VNPU_{kind}_{plain}{digest}".upper()


def without_zeros(amounts: Amounts) -> Amounts:
    return {name: amount for name, amount in amounts.items() if amount}


def of_flavor(flavor: Flavor, settings: Settings) -> Demand:
    """Where only a host knows how large something is, it is asked for by count."""
    spec = VmSpec(flavor.name, **catalog.vm_fields(flavor))
    request = make_request(spec, None)
    dedicated = len(request.dedicated)
    host = {SHARED_CPUS: flavor.vcpus - dedicated, MEMORY: request.memory // MIB}
    host[DEDICATED_CPUS] = dedicated + (spec.tuning.emulator_policy == "isolate")
    counts = spec.resources | {custom("ALIAS", name): count for name, count in spec.aliases.items()}
    cards = [_of_slice(sized(wanted, settings)) for wanted in spec.slices]
    return Demand(without_zeros(host), cards + [{name: 1} for name, count in counts.items() for _ in range(count)])


def _of_slice(wanted: SliceSpec) -> Amounts:
    if wanted.template:
        return {custom("TEMPLATE", wanted.template): 1}
    return without_zeros({SHARE: wanted.share or WHOLE, CARD_MEMORY: ceil_div(wanted.memory or 0, MIB)})
