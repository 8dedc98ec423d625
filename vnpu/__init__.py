"""Split accelerators and hand the slices to VMs and containers.

Public Python API: `vnpu.api` and `vnpu.runtime`. Every other module is internal and may change between releases.
"""

__version__ = "0.2.0"
