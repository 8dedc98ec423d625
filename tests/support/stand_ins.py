"""Stand-ins for the vendors' libraries. Every call that launches work is made from the vendor's own header."""

import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tests.support.machine import CHECKOUT

SOURCE = CHECKOUT / "tests/shims/stand_ins"
PACKAGES = Path(sys.prefix, "vendors")  # `scripts/test shims` installs NVIDIA's there.
_CUDA = PACKAGES / "nvidia/cuda_runtime/include"
_INCLUDES = (SOURCE, _CUDA, PACKAGES / "nvidia/nvml_dev/include", PACKAGES / "../cudla/nvidia/cu13/include")


class Vendor(NamedTuple):
    library: str
    launches: str  # Which of its header's calls put work on the device.
    stream: str  # The parameter that says where.


VENDORS = {
    "cuda": Vendor("libcuda.so.1", r"cu(Launch(?!HostFunc|\w*MultiDevice)|GraphLaunch|Memcpy|Memset)\w*", "CUstream "),
    "hip": Vendor(
        "libamdhip64.so.5",
        r"hip(Ext|Module|Graph)?Launch(?!HostFunc|\w*MultiDevice|MultiKernel)\w*|hip(Drv)?Mem(cpy|set)\w*",
        "hipStream_t ",
    ),
    "level-zero": Vendor(
        "libze_loader.so.1", r"zeCommandListAppend(Launch|MemoryCopy|MemoryFill|ImageCopy)\w*", "hCommandList"
    ),
    "ascend": Vendor("libruntime.so", r"rts?(\w*Launch|ModelExecute|Memcpy|Memset)\w*", "rtStream_t "),
    "cudla": Vendor("libcudla.so.1", "cudlaSubmitTask", " stream"),
    "vpi": Vendor("libnvvpi.so.3", r"vpiSubmit\w+", "VPIStream "),
}


def compile_c(output, source, *options):
    includes = [f"-I{folder}" for folder in _INCLUDES]
    command = ["cc", "-D_GNU_SOURCE", "-Wno-deprecated-declarations", *includes, "-xc", "-", "-xnone", *options]
    return subprocess.run([*command, "-o", output], input=source, text=True, check=True, stdout=subprocess.PIPE).stdout


def _library(path, source, *options):
    compile_c(path, source, "-shared", "-fPIC", "-O1", "-Wl,-Bsymbolic", f"-Wl,-soname,{path.name}", *options)


def _prototypes(header, names, *defines):
    text = " ".join(compile_c("-", header, "-E", "-P", *defines).split())
    found = re.finditer(rf"(?P<result>\w+) (?P<name>{names}) ?\((?P<parameters>[^();]*)\) ?;", text)
    return {each["name"]: (each["result"], [own.strip() for own in each["parameters"].split(",")]) for each in found}


def _name(parameter):
    return re.search(r"\w+$", parameter)[0]


def _definition(vendor, name, result, parameters):
    default = "(void *)2" if re.search("_(ptsz|ptds|spt)$", name) else "NULL"
    stream = next((_name(own) for own in parameters if vendor.stream in own), "NULL")
    stream = "config->hStream" if "CUlaunchConfig" in parameters[0] else stream
    signal = "hSignalEvent && mark(hSignalEvent, hCommandList)" if vendor.stream == "hCommandList" else "0"
    body = f"return run((void *){stream} ?: {default}), {signal};"
    head = f"{result} own_{name}({', '.join(parameters)})"
    return f'{head} __asm__("{name}"); {head} {{ {body} }}'


def _trial(vendor, name, result, parameters):
    """Calls it with zeros and a stream, and returns the stream that the work went to."""

    def argument(parameter):
        if "CUlaunchConfig" in parameter:
            return "&(CUlaunchConfig){.hStream = stream}"
        return "stream" if vendor.stream in parameter else f"({parameter.removesuffix(_name(parameter))}){{0}}"

    arguments = ", ".join(map(argument, parameters))
    used = "stream" if "stream" in arguments else "(void *)2" if re.search("_(ptsz|ptds|spt)$", name) else "NULL"
    declaration = f'{result} own_{name}({", ".join(parameters)}) __asm__("{name}");'
    return f"{declaration} void *try_{name}(void *stream) {{ return own_{name}({arguments}) ? (void *)-1 : {used}; }}"


def _cuda_versions(source, launches):
    """The newest version of a call is the one that cuda.h gives its name to."""
    typedefs = set(re.findall(r"PFN_(cu\w+?)_v([0-9]+)(_pt..)?\)", (_CUDA / "cudaTypedefs.h").read_text()))
    rows = ['{"cuGetProcAddress", 11030, 0, first_lookup}']
    for name, since, suffix in sorted(typedefs, key=lambda row: int(row[1])):
        is_newest = int(since) == max(int(own[1]) for own in typedefs if (own[0], own[2]) == (name, suffix))
        launch = next((own for own in (f"{name}_v2{suffix}", name + suffix) if own in launches), None)
        function = f"own_{launch}" if launch else name if f"CUresult {name}(" in source and not suffix else None
        if function and (name, since) != ("cuGetProcAddress", "11030"):
            rows.append(
                f'{{"{name}", {since}, {int(bool(suffix))}, {function if is_newest else "of_another_signature"}}}'
            )
    return (
        f'struct version versions[] = {{{", ".join(rows)}, {{"cuMemAlloc", 99000, 0, of_another_signature}}, {{0}}}};'
    )


def build(platform, folder):
    """Also trials.so, which is linked to it as a program would be. Returns the names of its launches."""
    vendor, source = VENDORS[platform], (SOURCE / f"{platform.replace('-', '_')}.c").read_text()
    header = source.partition('#include "device.h"')[0]
    launches = _prototypes(header, vendor.launches)
    if platform == "cuda":
        launches |= _prototypes(header, vendor.launches, "-DCUDA_API_PER_THREAD_DEFAULT_STREAM")
        _library(folder / "libnvidia-ml.so.1", (SOURCE / "nvml.c").read_text())
    definitions = [_definition(vendor, name, *prototype) for name, prototype in launches.items()]
    definitions += [_cuda_versions(source, launches)] if platform == "cuda" else []
    (folder / "versions").write_text("hip_4.2 { global: *; };" if platform == "hip" else "{ global: *; };")
    _library(folder / vendor.library, "\n".join([source, *definitions]), f"-Wl,--version-script,{folder}/versions")
    trials = [_trial(vendor, name, *prototype) for name, prototype in launches.items()]
    _library(folder / "trials.so", "\n".join([header, *trials]), folder / vendor.library)
    return list(launches)
