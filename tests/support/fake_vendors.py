"""A stand-in for npu-smi. Its columns, figures, checks and refusals follow the tool's source, in hicann/driver."""

import subprocess
from dataclasses import dataclass, field
from typing import NamedTuple

RESOURCES = ("AICORE", "Memory", "AICPU", "VPC", "VENC", "JPEGD", "PNGD", "VDEC", "JPEGE")
TEMPLATES_310P = {
    "vir01": (1, 3, 1, 1, 0, 2, 0, 1, 1),
    "vir02": (2, 6, 2, 3, 1, 4, 0, 3, 2),
    "vir02_1c": (2, 6, 1, 3, 0, 4, 0, 3, 2),
    "vir04": (4, 12, 4, 6, 2, 8, 0, 6, 4),
    "vir04_3c": (4, 12, 3, 6, 1, 8, 0, 6, 4),
    "vir04_3c_ndvpp": (4, 12, 3, 0, 0, 0, 0, 0, 0),
    "vir04_4c_dvpp": (4, 12, 4, 12, 3, 16, 0, 12, 8),
}
TEMPLATES_910A = {f"vir{2 * n:02}": (2 * n, 2 * n, max(n - 1, 1), n, 0, n, 1.5 * n, n, n // 2) for n in (1, 2, 4, 8)}
TEMPLATES_910B = {"vir10_3c_32g": (10, 32, 3, 4, 0, 12, 0, 1, 2), "vir05_1c_16g": (5, 16, 1, 2, 0, 6, 0, 0, 1)}
OK = "\tStatus                         : OK\n"


class Family(NamedTuple):
    name: str
    pci_id: str
    megabytes: int  # What is usable.
    templates: dict | None = None
    totals: tuple = ()
    chips: int = 1  # On a card.
    link: str | None = None


FAMILIES = {
    "310P": Family("310P3", "d500", 21527, TEMPLATES_310P, (8, 21, 7, 12, 3, 16, None, 12, 8)),
    "300I Duo": Family(
        *("310P3", "d500", 44280, {name: (n[0], 2 * n[1], *n[2:]) for name, n in TEMPLATES_310P.items()}),
        totals=(8, 43, 7, 12, 3, 16, None, 12, 8),
        chips=2,
    ),
    "910A": Family("910A", "d801", 32768, TEMPLATES_910A, (32, 32, 14, 16, 0, 16, 24, 16, 8), link="HCCS"),
    "910B": Family("910B3", "d802", 65536, TEMPLATES_910B, (20, 64, 6, 9, 0, 24, None, 2, 4), link="HCCS"),
    "A3": Family("Ascend910", "d803", 65536, chips=2, link="HCCS_SW"),
    "950": Family("Ascend950PR", "d806", 131072, link="UB"),
}


def answer(output, status=0):
    return subprocess.CompletedProcess([], status, output, "")


def mdev_types():
    """A 310P's templates, as the driver describes them in VM mode."""

    def described(sizes):
        uses = {key: n for key, n in zip(RESOURCES, sizes, strict=True) if key != "PNGD"}
        lines = [f"memory size: {n}GB" if key == "Memory" else f"{key.lower()} num: {n}" for key, n in uses.items()]
        return "\n".join(lines), uses | {"Memory": 0}

    totals = described(FAMILIES["310P"].totals)[1]
    return {f"vnpu-{name}": described(sizes) for name, sizes in TEMPLATES_310P.items()}, totals


@dataclass
class Chip:
    address: str
    npu: int
    chip: int
    physical: int
    node: int
    health: str | None = "OK"  # With None it does not answer, and npu-smi leaves its first line out.
    vnpus: dict = field(default_factory=dict)


def chips_of(family, cards):
    """Card, logic and physical ids all differ, as when the host's first cards have gone to VMs."""
    found = []
    for card in range(cards):
        for chip in range(FAMILIES[family].chips):
            address = f"0000:{1 + (len(found) if family == 'A3' else card):02x}:00.0"
            physical = 2 + len(found)
            found.append(Chip(address, 5 + card, chip, physical, 5 + card if family == "950" else physical))
    return found


class NpuSmi:
    def __init__(self, family, chips, dev):
        self.family, self.chips, self.dev = FAMILIES[family], chips, dev
        self.templates, self.totals = self.family.templates, self.family.totals
        self.mode, self.busy, self.changes, self.is_smp, self.is_in_vm = "docker", set(), [], False, False

    @property
    def vnpus(self):
        """The first chip's."""
        return self.chips[0].vnpus

    def __call__(self, verb, *arguments):
        options = dict(zip(arguments[::2], arguments[1::2], strict=False))
        kind = options.get("-t", "mapping" if arguments else "all")
        if verb == "set":
            self.changes.append(kind)
        if (("vnpu" in kind or "template" in kind) and not self.templates) or (kind == "topo" and not self.family.link):
            return answer(f"This device does not support querying {kind}.\n", 217)
        if kind == "vnpu-mode" and self.is_in_vm:
            return answer("This command cannot be executed on a VM or container.\n")
        if kind in ("info-vnpu", "template-info", "create-vnpu") and self.is_smp:
            return answer("NPU is working in SMP mode, does not support vnpu query.\n")
        place = int(options.get("-i", self.chips[0].npu)), int(options.get("-c", 0))
        chip = next((chip for chip in self.chips if (chip.npu, chip.chip) == place), None)
        if chip is None or ("-c" in options and chip.health is None):
            return answer("Invalid card id.\n", 215)
        return answer(getattr(self, f"{verb}_{kind}".replace("-", "_"))(options, chip))

    def info_all(self, *_):
        name, size, rule = self.family.name, self.family.megabytes, f"+{'=' * 27}+{'=' * 15}+{'=' * 53}+"
        is_950, is_310p, is_a3 = name == "Ascend950PR", name == "310P3", name == "Ascend910"

        def line(first, second, middle, rest):
            return f"| {first!s:<7}{'|' if is_950 else ''} {second!s:<17}| {middle:<13} | {rest:<51} |"

        lines = [rule, f"| {'npu-smi 25.5.1':<48} Version: 25.5.1{'':<31} |", rule]
        lines += [line("NPU ID" if is_950 else "NPU", "Name", "Health", "Power(W)    Temp(C)   Hugepages-Usage(page)")]
        second = "Device" if is_310p else "Phy-ID" if is_a3 else ""
        lines += [line("" if is_950 else "Chip", second, "Bus-Id", "AICore(%)   Memory-Usage(MB)"), rule]
        for logic, chip in enumerate(self.chips):
            power = "NA" if is_310p else "-" if chip.chip else "95.1"
            lines += [line(chip.npu, name, chip.health, f"{power:<11} {37:<17} 0     / 0")] if chip.health else []
            second = logic if is_310p else chip.physical if is_a3 else ""
            memory = f"{1848:<5}/ {size}" if is_310p else f"{0:<5}/ {0:<10} {3400:<6}/ {size}"
            lines += [line("" if is_950 else chip.chip, second, chip.address.upper(), f"{0:<11} {memory}"), rule]
        lines += [
            "| NPU     Chip              | Process id    | Process name             | Process memory(MB)  |",
            rule,
        ]
        return "\n".join(
            [*lines, f"| {self.chips[0].npu:<7} {0:<18}| {4242:<13} | {'secret-job':<24} | {99:<19} |", rule]
        )

    def info_mapping(self, *_):
        rows = [("NPU ID", "Chip ID", "Chip Logic ID", "Chip Name")]
        rows += [(chip.npu, chip.chip, logic, f"Ascend {self.family.name}") for logic, chip in enumerate(self.chips)]
        rows += [(self.chips[-1].npu, self.family.chips, "-", "Mcu")]
        return "".join("\t" + " ".join(f"{cell!s:<30}" for cell in row) + "\n" for row in rows)

    def info_phyid_remap(self, options, _):
        for logic, chip in enumerate(self.chips):
            if chip.physical == int(options["-p"]) and chip.health:
                ids = {
                    "Chip Physical ID": chip.physical,
                    "Chip Logic ID": logic,
                    "NPU ID": chip.npu,
                    "Chip ID": chip.chip,
                }
                return "".join(f"\t{key:<30}:{value}\n" for key, value in ids.items())
        return "Error parameter of -p\n"

    def info_topo(self, *_):
        """The last card is on another board."""

        def link(near, far):
            is_across = self.chips[-1].npu in (near.npu, far.npu)
            return "X" if near is far else "SIO" if near.npu == far.npu else "SYS" if is_across else self.family.link

        names = [f"{'Phy-ID' if self.family.name == 'Ascend910' else 'NPU'}{chip.node}" for chip in self.chips]
        rows = [["\t", *names, "NIC0", "CPU Affinity"]]
        for name, near in zip(names, self.chips, strict=True):
            rows.append([name, *(link(near, far) for far in self.chips), "PXB", "0-23"])
        rows.append(["NIC0", *["PXB"] * len(names), "X"])
        table = "\n".join("".join(f"{cell:<11}" for cell in row) for row in rows)
        return f"{table}\n\nNIC0: eth0\n\nLegend:\n\n  X    = Self\n  NA   = Unknown relationship.\n"

    def info_vnpu_mode(self, *_):
        return f"\t{'vnpu-mode':<30} : {self.mode}\n"

    def info_template_info(self, *_):
        def lines(name, figures, unit=""):
            first, second = ("".join(f"{cell!s:<10}" for cell in cells) for cells in (figures[:6], figures[6:]))
            return f"|{name:<20}{first}|\n|{unit:>33}{'':<17}{second}|\n+{'-' * 80}+\n"

        rows = "".join(lines(name, figures) for name, figures in self.templates.items())
        return f"|NPU instance template info is:{'':<50}|\n{lines('Name', RESOURCES, 'GB')}{rows}"

    def info_info_vnpu(self, _, chip):
        if self.mode != "docker":
            return "The vnpu is not in docker mode, does not support querying info-vnpu.\n"
        totals, free = dict(zip(RESOURCES, self.totals, strict=True)), self.left(chip)
        free["Memory"] = (totals["Memory"] - 4) * free["AICORE"] // totals["AICORE"]  # The chip keeps some.
        order = ("AICORE", "Memory", "AICPU", "VPC", "VENC", "VDEC", "JPEGD", "JPEGE", "PNGD")
        figures = ["NA/NA" if totals[key] is None else f"{int(free[key])}/{totals[key]}" for key in order]
        lines = ["NPU resource static info as follow:", "Format:Free/Total      NA: Currently, query is not supported."]
        lines += ["".join(f"{cell:<9}" for cell in row) for row in (order, ("", "GB"), figures)]
        lines += [
            f"Total number of vnpu: {len(chip.vnpus)}",
            "Vnpu ID | Vgroup ID | Container ID | Status | Template Name",
        ]
        for number, name in chip.vnpus.items():
            container = "c0ffee123456" if number in self.busy else "0" * 12
            lines.append(f"{number:<7} | 0 | {container} | {int(number in self.busy)} | {name}")
        return "".join(f"| {line:<81} |\n" for line in lines)

    def left(self, chip):
        taken = [sum(column) for column in zip([0] * 9, *map(self.templates.get, chip.vnpus.values()), strict=True)]
        return {key: (total or 0) - used for key, total, used in zip(RESOURCES, self.totals, taken, strict=True)}

    def set_vnpu_mode(self, options, _):
        if any(chip.vnpus for chip in self.chips):
            return "Failed to set the mode: vNPUs exist."
        self.mode = {"0": "docker", "1": "VM"}[options["-d"]]
        return OK

    def set_create_vnpu(self, options, chip):
        """Neither memory nor PNGD is checked."""
        wanted, number = dict(zip(RESOURCES, self.templates[options["-f"]], strict=True)), int(options["-v"])
        fits = all(wanted[key] <= left for key, left in self.left(chip).items() if key not in ("Memory", "PNGD"))
        is_its_own = 0 <= number - 100 - 16 * chip.physical < (8 if self.family.name == "310P3" else 16)
        if self.mode != "docker" or not fits or not is_its_own or number in chip.vnpus:
            return "create vnpu failed.\n"
        chip.vnpus[number] = options["-f"]
        (self.dev / f"vdavinci{number}").touch()
        return OK

    def set_destroy_vnpu(self, options, chip):
        del chip.vnpus[int(options["-v"])]
        return OK
