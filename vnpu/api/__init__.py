"""Managing this host's cards and slices from Python. Everything in `__all__` is public and stays compatible.

from vnpu.api import Host

Host().create_slice("a", card="npu0", template="quarter")
"""

from vnpu.api.host import Host
from vnpu.types.errors import BadInput, DoesNotFit, NotFound, NotReady, VnpuError
from vnpu.types.offer import Video
from vnpu.types.reports import CardReport as Card
from vnpu.types.reports import Change, Outcome, Specification, Usage
from vnpu.types.reports import SliceReport as Slice
from vnpu.types.reports import SliceTopology as Topology
from vnpu.types.reports import TemplateReport as Template

__all__ = ["Card", "Change", "Host", "Outcome", "Slice", "Specification", "Template", "Topology", "Usage", "Video"]
__all__ += ["BadInput", "DoesNotFit", "NotFound", "NotReady", "VnpuError"]
