"""Managing this host's cards and slices from Python. Everything in `__all__` is public and stays compatible.

from vnpu.api import Host

Host().create_slice("a", card="npu0", template="quarter")
"""

from vnpu.api.host import Host
from vnpu.api.results import Card, Change, Outcome, Slice, Specification, Template, Topology, Usage
from vnpu.model.errors import BadInput, DoesNotFit, NotFound, NotReady, VnpuError

__all__ = [
    "BadInput",
    "Card",
    "Change",
    "DoesNotFit",
    "Host",
    "NotFound",
    "NotReady",
    "Outcome",
    "Slice",
    "Specification",
    "Template",
    "Topology",
    "Usage",
    "VnpuError",
]
