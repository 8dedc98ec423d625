"""A module for each way of dividing a card. A new one costs a file and a line here."""

from vnpu.drivers.emulated import EmulatedDriver
from vnpu.drivers.guest import GuestDriver
from vnpu.model.driver import Driver

DRIVERS: dict[str, Driver] = {
    "emulated": EmulatedDriver(),
    "guest": GuestDriver(),
}
