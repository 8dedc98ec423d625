"""Names, sizes, shares, addresses and CPU lists, as people write them."""

import re
from collections.abc import Iterable

from vnpu.types.errors import BadInput

MIB = 1 << 20
WHOLE = 1000  # Shares are whole tenths of a percent, so that sums are exact.
MAX_CPU = 8191  # The kernel's own ceiling; it keeps a mistyped range from filling memory.

_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,46}[A-Za-z0-9])?")
_UNIT = re.compile(r"(?:([kmgtpe])(ib|b)?|b|bytes?)?")
_SIZE = re.compile(rf"([0-9]{{1,18}})(?:\.([0-9]{{1,9}}))? *({_UNIT.pattern})")
_ADDRESS = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{1,2}):([01]?[0-9a-f])\.([0-7])")
_SHARE = re.compile(r"([0-9]{1,3})(?:\.([0-9])0*)? *%?")
_CPU_RANGE = re.compile(r"(?:(\^)\s*)?([0-9]{1,9})(?:\s*-\s*([0-9]{1,9}))?")


def ceil_div(amount: int, unit: int) -> int:
    return -(-amount // unit)


def round_up(amount: int, unit: int) -> int:
    return ceil_div(amount, unit) * unit


def parse_name(value: object) -> str:
    """Names become paths, domain names and CDI devices, so they obey all three."""
    if not isinstance(value, str) or not _NAME.fullmatch(value):
        raise BadInput(
            f"{value!r} is not a valid name. Use up to 48 letters, digits, '_', '.' and '-', "
            "with a letter or digit at each end."
        )
    return value


def scaled(amount: int, unit: str) -> int:
    """Bytes, by libvirt's rule: `M` and `MiB` are powers of 1024, `MB` is a power of 1000."""
    match = _UNIT.fullmatch(unit.lower())
    if not match:
        raise BadInput(f"{unit!r} is not a unit. Use one such as KiB, MiB or GiB.")
    return amount * int((1000 if match[2] == "b" else 1024) ** ("kmgtpe".index(match[1]) + 1 if match[1] else 0))


def parse_size(value: object) -> int:
    match = _SIZE.fullmatch(str(value).strip().lower())
    if not match:
        raise BadInput(f"{value!r} is not a size. Write it like 512M or 4GiB.")
    whole, decimals, unit = match.groups("")[:3]
    size = scaled(int(whole + decimals), unit) // int(10 ** len(decimals))
    if size < MIB:
        raise BadInput(f"{value!r} is less than 1MiB. Add a unit, as in 512M or 4GiB.")
    return size


def format_size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    hundredths = size * 100 // 1024**power  # Rounded down: what is shown as free must fit.
    return f"{hundredths / 100:g}{('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def parse_share(value: object, least: int = 1) -> int:
    match = _SHARE.fullmatch(str(value).strip())
    share = int(match[1]) * 10 + int(match[2] or 0) if match else -1
    if not least <= share <= WHOLE:
        raise BadInput(f"{value!r} is not a share. Give a percentage from {percent(least)} to 100, in steps of 0.1.")
    return share


def parse_share_or_zero(value: object) -> int:
    """Whether a slice may have no share is up to its policy."""
    return parse_share(value, least=0)


def percent(share: int) -> int | float:
    return share // 10 if share % 10 == 0 else share / 10


def format_share(share: int) -> str:
    return f"{percent(share)}%"


def parse_address(value: str) -> str | None:
    """A PCI address as the kernel writes it, or None if this is not one. The domain may be left out."""
    match = _ADDRESS.fullmatch(value.strip().lower())
    if not match:
        return None
    domain, bus, slot, function = (int(part, 16) for part in match.groups("0"))
    return f"{domain:04x}:{bus:02x}:{slot:02x}.{function}"


def require_address(value: object) -> str:
    address = parse_address(str(value))
    if address is None:
        raise BadInput(f"{value!r} is not a PCI address. Write it like 0000:3b:00.0, as `vnpu card-list` shows it.")
    return address


def parse_mac(value: object) -> str:
    mac = str(value).strip().lower().replace("-", ":")
    if not re.fullmatch(r"[0-9a-f][02468ace](:[0-9a-f]{2}){5}", mac):
        raise BadInput(f"{value!r} is not a unicast MAC address. Write it like 52:54:00:12:34:56.")
    return mac


def parse_cpus(value: object) -> tuple[int, ...]:
    """A list such as `0-3,^2,8`, as libvirt and the kernel write it."""
    mask = 0  # Not a set: a long list of wide ranges would take minutes.
    for part in str(value).split(","):
        match = _CPU_RANGE.fullmatch(part.strip())
        if not match or not int(match[2]) <= int(match[3] or match[2]) <= MAX_CPU:
            raise BadInput(f"{value!r} is not a CPU list. Write it like 1, 2-3 or 0-7,^4.")
        named = (2 << int(match[3] or match[2])) - (1 << int(match[2]))
        mask = mask & ~named if match[1] else mask | named
    if not mask:
        raise BadInput(f"The CPU list {value!r} leaves no CPU. Name at least one.")
    return tuple(cpu for cpu, bit in enumerate(reversed(f"{mask:b}")) if bit == "1")


def format_cpus(cpus: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for cpu in sorted(cpus):
        if runs and runs[-1][1] == cpu - 1:
            runs[-1][1] = cpu
        else:
            runs.append([cpu, cpu])
    return ",".join(str(low) if low == high else f"{low}-{high}" for low, high in runs)
