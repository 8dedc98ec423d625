"""A driver for each kind of card, and for real cards a module for each way of dividing one."""

from vnpu.drivers.emulated import EmulatedDriver
from vnpu.drivers.guest import GuestDriver
from vnpu.drivers.hardware import HardwareDriver
from vnpu.drivers.shimmed import ShimmedDriver
from vnpu.types.driver import Driver

# Of two that find a card at one address, the earlier has it.
DRIVERS: dict[str, Driver] = {
    "emulated": EmulatedDriver(),
    "shim": ShimmedDriver(),
    "guest": GuestDriver(),
    "hardware": HardwareDriver(),
}
