"""The two ways in which QEMU presents a slice of an emulated card to its guest."""

import re

from vnpu.types.errors import BadInput

IVSHMEM, VFIO_USER = "ivshmem", "vfio-user"
OWNER_FILE = "domain"  # Beside a port's socket: the UUID of the one domain that it serves.
SOCKETS = {IVSHMEM: "ivshmem.sock", VFIO_USER: "vfio.sock"}
DETOUR, DETOUR_SOCKET = "detour", "detour.sock"  # It stands in for either during a live migration.
TRANSPORTS = tuple(SOCKETS)
AUTO = "auto"
DEFAULT_PCI_ID = "1af4:10f0"  # QEMU sets 10f0 to 10ff aside for experiments.


def parse_pci_id(value: object) -> tuple[int, int]:
    found = re.fullmatch(r"([0-9a-f]{4}):([0-9a-f]{4})", str(value).lower())
    if found is None or found[1] in ("0000", "ffff"):
        raise BadInput(f"'{value}' is not a PCI ID. Write a vendor and a device, as in {DEFAULT_PCI_ID}.")
    return int(found[1], 16), int(found[2], 16)
