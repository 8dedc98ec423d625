"""Finding a device its place on a guest's PCI buses, and adding the controllers that it needs."""

import itertools

from vnpu.libvirt.domxml import qemu_devices
from vnpu.libvirt.domxml.editor import Editor, append
from vnpu.libvirt.domxml.xml import Element, integer
from vnpu.types.errors import BadInput, DoesNotFit

_PORTS = ("pcie-root-port", "pcie-switch-downstream-port")
_ANCHOR = "dmi-to-pci-bridge"
_BUSES = 256
_BUSES_FOR_A_NODE = 24  # An expander's share of the bus numbers: itself, and one for each root port.
_LAST_SLOT, _FIRST_FREE_SLOT = 0x1E, 3  # i440fx keeps the lower ones for its chipset and video.
_SLOTS_FOR_PORTS = range(0x0A, 0x1A)  # libvirt fills the bus from below, and puts USB and sound above.


class PciBus:
    def __init__(self, editor: Editor) -> None:
        self._editor, self._root = editor, editor.root
        self._name = self._root.findtext("name")
        system = self._root.find("os/type")
        arch, machine = (None, "") if system is None else (system.get("arch"), system.get("machine", ""))
        self.is_express = "q35" in machine or arch == "aarch64" or machine.partition("-")[0] == "virt"
        self._is_supported = self.is_express or machine.partition("-")[0] in ("", "pc", "pseries")

    def root_controller(self) -> Element:
        model = "pcie-root" if self.is_express else "pci-root"
        found = self._root.find(f"devices/controller[@type='pci'][@model='{model}']")
        return self._add_controller(model, 0) if found is None else found

    def place(self, cell: int | None, live: bool = False) -> tuple[int, int]:
        """A free bus and slot, on the guest's node `cell` if it can be. A running guest gets no new controller."""
        if not self._is_supported:
            raise BadInput(f"The machine type of '{self._name}' has no PCI bus that vnpu knows. Use q35, pc or virt.")
        if not self.is_express:
            return self._free_slot()
        # Each gets a root port to itself. Behind a bridge, devices would share the guest's IOMMU group.
        free = self._free_ports()
        near = [port for port in free if self._cell_of(port) == cell]
        if near or (live and free):
            return (near or free)[0], 0
        if live:
            raise DoesNotFit(
                f"The VM '{self._name}' has no free PCIe root port that allows hot-plug, and a port cannot be added "
                "while it runs. Shut it down and attach the slice then, or give it `spare_ports`."
            )
        return self._add_port(cell), 0

    def place_unlisted(self, cell: int | None, live: bool) -> tuple[str, int]:
        """The same for a device that libvirt does not know of, with the bus by QEMU's name.

        libvirt would give one of its own ports to the next device that the user adds, and the VM could not start.
        So the port is unknown to it too. A running guest that has no such port free can only have one of libvirt's:
        the last, which libvirt would take last.
        """
        empty = self._empty_unlisted_ports()
        near = [name for name, its_cell in empty.items() if its_cell == cell]
        if near or (live and empty):
            return (near or list(empty))[0], 0
        if live or not self.is_express:
            bus, slot = self.place(cell, live)
            alike = [port for port in self._free_ports() if self._cell_of(port) == self._cell_of(bus)]
            return self._name_of(alike[-1] if self.is_express else bus), slot
        return self._add_unlisted_port(cell), 0

    def keep_spare(self, count: int, cell: int | None, also_unlisted: bool) -> None:
        for _ in range(count - sum(self._cell_of(port) == cell for port in self._free_ports())):
            self._add_port(cell)
        for _ in range(count if also_unlisted and self.is_express else 0):
            self._add_unlisted_port(cell)

    def is_in_use(self, controller: Element) -> bool:
        index = integer(controller, "index")
        if index == 0:
            return len(controller) > 0  # libvirt implies it, so only its settings matter.
        is_shared = _place_of(controller.find("address"))[:2] in {place[:2] for place in self._unlisted_places()}
        return is_shared or any(bus == index for bus, _ in self._taken())

    def _empty_unlisted_ports(self) -> dict[str, int | None]:
        """Each with its guest node."""
        used = {device.properties.get("bus") for device in qemu_devices.listed(self._root).values()}
        ports, buses = qemu_devices.listed(self._root, qemu_devices.PORT_DRIVER), self._buses_by_name()
        free = {name: port for name, port in ports.items() if name not in used}
        return {name: self._cell_of(buses.get(port.properties["bus"], 0)) for name, port in free.items()}

    def _add_unlisted_port(self, cell: int | None) -> str:
        """As a further function of a slot that libvirt knows to be taken, by a bridge that holds nothing.

        libvirt fills only those slots that hold root ports alone.
        """
        self.root_controller()
        bus = (None if cell is None else self._expander(cell)) or 0
        anchors = self._root.findall(f"devices/controller[@model='{_ANCHOR}']/address[@multifunction='on']")
        places = {*map(_place_of, self._root.findall("devices/*/address[@type='pci']")), *self._unlisted_places()}
        slots = [slot for on, slot, _ in map(_place_of, anchors) if on == bus]
        free = [(slot, function) for slot in slots for function in range(8) if (bus, slot, function) not in places]
        slot, function = free[0] if free else (self._add_anchor(bus), 1)
        numbers = {device.properties.get("slot") for device in qemu_devices.listed(self._root).values()}
        number = next(number for number in itertools.count(1) if number not in numbers)
        # libvirt's ports count their chassis from 1.
        port = {"driver": qemu_devices.PORT_DRIVER, "id": f"vnpu.port{number}", "chassis": 0, "slot": number}
        qemu_devices.add(self._editor, port | {"bus": self._name_of(bus), "addr": f"{slot:#x}.{function:#x}"})
        return str(port["id"])

    def _add_anchor(self, bus: int) -> int:
        taken = self._taken()
        for slot in _SLOTS_FOR_PORTS:
            if (bus, slot) not in taken:
                append_address(self._add_controller(_ANCHOR), bus, slot, multifunction=True)
                return slot
        raise DoesNotFit(f"The VM '{self._name}' has no slot left for another vfio-user device. Use ivshmem.")

    def _controllers(self) -> dict[int, Element]:
        """By index. libvirt gives each controller that has none the lowest that is unused."""
        found = self._root.findall("devices/controller[@type='pci']")
        indexed = {integer(child, "index"): child for child in found if child.get("index") is not None}
        for element in found:
            if element.get("index") is None:
                first = 0 if element.get("model") in ("pci-root", "pcie-root") else 1
                indexed[next(index for index in itertools.count(first) if index not in indexed)] = element
        return indexed

    def _taken(self) -> set[tuple[int, int]]:
        listed = map(_place_of, self._root.findall("devices/*/address[@type='pci']"))
        return {(bus, slot) for bus, slot, _ in (*listed, *self._unlisted_places())}

    def _unlisted_places(self) -> list[tuple[int, int, int]]:
        unlisted = [device.properties for device in qemu_devices.listed(self._root).values()]
        buses = self._buses_by_name() if unlisted else {}
        found = [(buses[row["bus"]], str(row["addr"]).partition(".")) for row in unlisted if row.get("bus") in buses]
        return [(bus, int(slot, 16), int(function or "0", 16)) for bus, (slot, _, function) in found]

    def _buses_by_name(self) -> dict[str, int]:
        return {self._name_of(index): index for index in (0, *self._controllers())}

    def _name_of(self, bus: int) -> str:
        return qemu_devices.bus_name(self._root, bus, self.is_express)

    def _free_slot(self) -> tuple[int, int]:
        taken = self._taken()
        models = {index: element.get("model") for index, element in sorted(self._controllers().items())}
        bridges = [index for kind in ("pci-bridge", "pci-expander-bus") for index in models if models[index] == kind]
        # From the top, since libvirt numbers the devices that have no address from the bottom.
        for place in itertools.product((0, *bridges), range(_LAST_SLOT, _FIRST_FREE_SLOT - 1, -1)):
            if place not in taken:
                return place
        raise DoesNotFit(f"Every PCI slot of '{self._name}' is taken. Add a pci-bridge controller with `virsh edit`.")

    def _free_ports(self) -> list[int]:
        busy = {bus for bus, _ in self._taken()}
        ports = [(index, port) for index, port in sorted(self._controllers().items()) if port.get("model") in _PORTS]
        return [index for index, port in ports if index not in busy and port.find("target[@hotplug='off']") is None]

    def _cell_of(self, index: int) -> int | None:
        controllers = self._controllers()
        while index in controllers and index:
            controller = controllers.pop(index)
            if controller.get("model") == "pcie-expander-bus":
                return integer(controller.find("target/node"))  # type: ignore[no-any-return]
            index = integer(controller.find("address"), "bus", 0)
        return None

    def _add_port(self, cell: int | None) -> int:
        self.root_controller()
        expander = None if cell is None else self._expander(cell)
        port = self._add_controller("pcie-root-port")
        if expander is not None:
            taken = self._taken()
            append_address(port, expander, next(slot for slot in itertools.count() if (expander, slot) not in taken))
        return int(integer(port, "index"))

    def _expander(self, cell: int) -> int | None:
        """The bus that tells the guest which node its devices are on. None if the bus numbers have run out."""
        controllers = self._controllers()
        expanders = {index: c for index, c in controllers.items() if c.get("model") == "pcie-expander-bus"}
        starts = {index: integer(c.find("target"), "busNr") for index, c in expanders.items()}
        if None in starts.values():
            return None  # libvirt will choose its number, and leave room for one port only.
        for index, start in starts.items():
            end = min((other for other in starts.values() if other > start), default=_BUSES)
            used = sum(self._cell_of(other) == cell for other in controllers)
            if self._cell_of(index) == cell and used < min(end - start, _BUSES_FOR_A_NODE):
                return index
        start = min(starts.values(), default=_BUSES) - _BUSES_FOR_A_NODE
        if start <= len(controllers) + _BUSES_FOR_A_NODE:
            return None
        expander = self._add_controller("pcie-expander-bus")
        append(append(expander, "target", busNr=start), "node", cell)
        return int(integer(expander, "index"))

    def _add_controller(self, model: str, index: int | None = None) -> Element:
        if index is None:
            # It must be above its parent's, and above any bus that an address only implies.
            index = max((0, *self._controllers(), *(bus for bus, _ in self._taken()))) + 1
        if index >= _BUSES:
            raise DoesNotFit(f"The VM '{self._name}' has used all {_BUSES} PCI buses. Remove a controller.")
        return self._editor.add(self._editor.section("devices"), "controller", type="pci", index=index, model=model)


def _place_of(address: Element | None) -> tuple[int, int, int]:
    return integer(address, "bus", 0), integer(address, "slot", 0), integer(address, "function", 0)


def append_address(device: Element, bus: int, slot: int, function: int = 0, multifunction: bool = False) -> None:
    place = {"domain": "0x0000", "bus": f"{bus:#04x}", "slot": f"{slot:#04x}", "function": f"{function:#x}"}
    append(device, "address", type="pci", **place, **({"multifunction": "on"} if multifunction else {}))
