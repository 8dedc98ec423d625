"""A module for each way of dividing a card. A new one costs a file and a line here."""

from vnpu.drivers.emulated import EmulatedDriver
from vnpu.drivers.guest import GuestDriver
from vnpu.drivers.pci import PciDriver
from vnpu.model.driver import Driver

# Of two that find a card at one address, the earlier has it.
DRIVERS: dict[str, Driver] = {
    "emulated": EmulatedDriver(),
    "guest": GuestDriver(),
    "pci": PciDriver(),
}
