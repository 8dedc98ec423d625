"""A stand-in for npu-smi, which prints the layouts of the real tool."""

import subprocess

RESOURCES = ("AICORE", "Memory", "AICPU", "VPC", "VENC", "JPEGD", "PNGD", "VDEC", "JPEGE")
# A 310P's templates and totals, as Huawei publishes them.
TEMPLATES_310P = {
    "vir01": (1, 3, 1, 1, 0, 2, 0, 1, 1),
    "vir02": (2, 6, 2, 3, 1, 4, 0, 3, 2),
    "vir02_1c": (2, 6, 1, 3, 0, 4, 0, 3, 2),
    "vir04": (4, 12, 4, 6, 2, 8, 0, 6, 4),
    "vir04_3c": (4, 12, 3, 6, 1, 8, 0, 6, 4),
    "vir04_3c_ndvpp": (4, 12, 3, 0, 0, 0, 0, 0, 0),
    "vir04_4c_dvpp": (4, 12, 4, 12, 3, 16, 0, 12, 8),
}
TOTALS_310P = (8, 24, 7, 12, 3, 16, 0, 12, 8)
OK = "\tStatus   : OK\n"


def answer(output, status=0):
    return subprocess.CompletedProcess([], status, output, "")


def mdev_types():
    """The same templates, as the driver describes them in VM mode."""

    def described(sizes):
        lines = [
            f"memory size: {n}GB" if key == "Memory" else f"{key.lower()} num: {n}"
            for key, n in zip(RESOURCES, sizes, strict=True)
        ]
        return "\n".join(lines), dict(zip(RESOURCES, sizes, strict=True))

    return {f"vnpu-{name}": described(sizes) for name, sizes in TEMPLATES_310P.items()}, described(TOTALS_310P)[1]


class NpuSmi:
    """One chip whose card, logic and physical ids all differ."""

    def __init__(self, address, dev):
        self.address, self.dev, self.mode, self.vnpus, self.busy, self.changes = address, dev, "docker", {}, set(), []
        self.templates, self.totals = TEMPLATES_310P, TOTALS_310P
        self.health = "OK"

    def __call__(self, *arguments):
        options = dict(zip(arguments[1::2], arguments[2::2], strict=False))
        if options.get("-i", "5") != "5" or options.get("-c", "0") != "0":
            return answer("Invalid card id.", 215)
        if arguments[0] == "set":
            self.changes.append(options["-t"])
        return answer(getattr(self, f"{arguments[0]}_{options.get('-t', 'all')}".replace("-", "_"))(options))

    def info_all(self, _):
        return f"| 5   310P3 | {self.health} | NA  37  0 / 0 |\n| 0   1 | {self.address.upper()} | 0  1848 / 21525 |\n"

    def info_phyid_remap(self, options):
        ids = {"Chip Physical ID": 2, "Chip Logic ID": 1, "NPU ID": 5, "Chip ID": 0}
        return "".join(f"\t{key:<30}:{value}\n" for key, value in ids.items()) if options["-p"] == "2" else "Error"

    def info_topo(self, _):
        return "This device does not support querying topo."

    def info_vnpu_mode(self, _):
        return f"    vnpu-mode      : {self.mode}\n"

    def info_template_info(self, _):
        heading = f"|Name {' '.join(RESOURCES[:6])}|\n| GB {' '.join(RESOURCES[6:])}|\n"
        rows = (
            f"|{name} {' '.join(map(str, n[:6]))}|\n| {' '.join(map(str, n[6:]))}|\n"
            for name, n in self.templates.items()
        )
        return heading + "".join(rows)

    def info_info_vnpu(self, _):
        # As on real chips, an idle one shows less memory free than it can give.
        free = [
            left - 4 * (key == "Memory" and not self.vnpus) for key, left in zip(RESOURCES, self.left(), strict=True)
        ]
        figures = " ".join(f"{left}/{total}" for left, total in zip(free, self.totals, strict=True))
        rows = "".join(
            f"| {n} | 0 | 000000000000 | {int(n in self.busy)} | {name} |\n" for n, name in self.vnpus.items()
        )
        return f"| {' '.join(RESOURCES)} |\n| {figures} |\n| Total number of vnpu: {len(self.vnpus)} |\n{rows}"

    def left(self):
        return [
            total - sum(self.templates[name][n] for name in self.vnpus.values()) for n, total in enumerate(self.totals)
        ]

    def set_vnpu_mode(self, options):
        if self.vnpus:
            return "Failed to set the mode: vNPUs exist."
        self.mode = {"0": "docker", "1": "VM"}[options["-d"]]
        return OK

    def set_create_vnpu(self, options):
        fits = all(size <= left for size, left in zip(self.templates[options["-f"]], self.left(), strict=True))
        if self.mode != "docker" or not fits or int(options["-v"]) not in set(range(132, 140)) - set(self.vnpus):
            return "Failed to create the vNPU."
        self.vnpus[int(options["-v"])] = options["-f"]
        (self.dev / f"vdavinci{options['-v']}").touch()
        return OK

    def set_destroy_vnpu(self, options):
        del self.vnpus[int(options["-v"])]
        return OK
