"""Bringing a domain from one skeleton to the next, by changing only the parts in which the two differ.

The domain's mark has a digest of each part as vnpu last set it. So a part that the user has edited stays until the
spec changes that very part, and whatever is no part of a skeleton always stays.
"""

import hashlib
import string
from pathlib import PurePath

from lxml import etree

from vnpu.libvirt.domxml import equipment, xml
from vnpu.libvirt.domxml.editor import Editor, append, detach
from vnpu.libvirt.domxml.pci_bus import PciBus, append_address
from vnpu.libvirt.domxml.xml import Element
from vnpu.types import vm_files

_ATTRIBUTES = ("@type", "os@firmware", "cpu@mode", "cpu@check")
_SHARED_RAM = ("memoryBacking/source", "memoryBacking/access")
_ALWAYS_THERE = ("name", "uuid", "memoryBacking")
_ELEMENTS = (
    *(f"os/{tag}" for tag in ("type", "firmware", "kernel", "initrd", "cmdline", "smbios")),
    *(f"features/{tag}" for tag in ("acpi", "apic", "gic", "ioapic")),
    *("sysinfo", "cpu/model", "devices/emulator", "devices/iommu", "devices/graphics", *_SHARED_RAM),
    *(f"disk:{name}" for name in (vm_files.PAYLOAD, vm_files.SEED)),
)


def parts_of(skeleton: str) -> str:
    """As the mark holds them."""
    return " ".join(f"{key}={digest}" for key, digest in _digests(xml.parse(skeleton, "domain")).items())


def reshape(editor: Editor, skeleton: str, had: str) -> None:
    new, old = xml.parse(skeleton, "domain"), dict(part.partition("=")[::2] for part in had.split())
    wanted = _digests(new)
    changed = [key for key in old | wanted if old.get(key) != wanted.get(key)]
    if "devices/emulator" in changed:
        changed.append("os/type")  # libvirt has expanded the machine to a version, which another QEMU may lack.
    if "os@firmware" in changed:
        editor.remove("os/loader", "os/nvram", "os/firmware")  # libvirt's choices for the former one.
    for key in changed:
        if "@" in key:
            _set_attribute(editor, key, new)
        elif elements := _find_all(new, key):
            _put(editor, key, *elements)
        elif not _is_needed(editor.root, key):
            for unwanted in _find_all(editor.root, key):
                detach(unwanted)
    editor.remove(*["memoryBacking"] * bool(editor.root.xpath("memoryBacking[not(*)]")))
    for key in (key for key in wanted if ":" in key and _find(editor.root, key) is None):
        if (element := _find(new, key)) is not None and not _has_stand_in(editor.root, element, wanted):
            _put(editor, key, element)


def _digests(root: Element) -> dict[str, str]:
    nics = [f"nic:{mac.get('address')}" for mac in root.findall("devices/interface/mac")]
    aliases = (alias.get("name", "") for alias in root.findall("devices/*/alias"))
    keys = [*_ELEMENTS, *nics, *(f"alias:{name}" for name in aliases if name.startswith(equipment.ALIAS))]
    keys += [path for path in equipment.setting_paths(root) if path not in _ALWAYS_THERE]
    texts = {key: _attribute(root, key) for key in _ATTRIBUTES}
    texts |= {key: "".join(map(_text, found)) for key in keys if (found := _find_all(root, key))}
    if texts.get("clock") == _text(etree.Element("clock", offset="utc")):  # As every skeleton has it.
        del texts["clock"]
    return {key: hashlib.sha256(text.encode()).hexdigest()[:6] for key, text in texts.items() if text is not None}


def _text(element: Element) -> str:
    """Without its address, which depends on the devices before it."""
    children = "".join(_text(child) for child in element if child.tag != "address")
    return repr((element.tag, sorted(element.attrib.items()), (element.text or "").strip(), children))


def _attribute(root: Element, key: str) -> str | None:
    path, _, name = key.partition("@")
    element = root.find(path or ".")
    return None if element is None else element.get(name)


def _set_attribute(editor: Editor, key: str, new: Element) -> None:
    path, _, name = key.partition("@")
    element = editor.section(path) if path else editor.root
    editor.set(element, name, _attribute(new, key))
    for filled_in in ("match", "migratable") if key == "cpu@mode" else ():  # Each suits only some modes.
        editor.set(element, filled_in, None)


def _find(root: Element, key: str) -> Element | None:
    return next(iter(_find_all(root, key)), None)


def _find_all(root: Element, key: str) -> list[Element]:
    kind, _, name = key.partition(":")
    if kind == "alias":
        found = root.findall(f"devices/*/alias[@name='{name}']/..")
    elif kind == "nic":
        found = root.findall(f"devices/interface/mac[@address='{name}']/..")
    elif kind == "disk":
        sources = root.findall("devices/disk/source")
        named = [element for element in sources if PurePath(element.get("file", "")).name == name]
        found = [disk for element in named for disk in element.iterancestors("disk")]
    else:
        found = root.findall("sysinfo[@type='smbios']" if key == "sysinfo" else key)
    return found[:1] if name else found


def _is_needed(root: Element, key: str) -> bool:
    """virtiofs and vhost-user need shared RAM too."""
    return key in _SHARED_RAM and bool(root.xpath("devices/filesystem | devices/*[@type='vhostuser']"))


def _has_stand_in(root: Element, interface: Element, wanted: dict[str, str]) -> bool:
    """The user may have changed only its MAC address."""
    if interface.tag != "interface" or interface.find("alias") is not None:
        return False
    ours = [_find(root, key) for key in wanted if key.startswith("nic:")]
    joined = interface.findall("source")[0].items()
    theirs = [element for element in root.findall("devices/interface") if element not in ours]
    sources = (source for element in theirs for source in element.findall("source"))
    return any(set(joined) <= set(source.items()) for source in sources)


def _put(editor: Editor, key: str, new: Element, *more: Element) -> None:
    old = _find(editor.root, key)
    if old is not None and key.startswith("nic:"):  # It keeps its place in the guest, and the user's settings.
        editor.set(old, "type", new.get("type"))
        for tag in ("source", "vlan", "virtualport"):
            for element in old.findall(tag):
                detach(element)
            for element in new.findall(tag):
                _copy(old, element)
        return
    for element in _find_all(editor.root, key):
        detach(element)
    path = "devices" if ":" in key else key.rpartition("/")[0]
    taken = {target.get("dev") for target in editor.root.findall("devices/disk/target")}
    added, *_ = [_copy(editor.section(path) if path else editor.root, element) for element in (new, *more)]
    for target in added.findall("target") if added.tag == "disk" else ():
        names = (target.get("dev", ""), *(f"{target.get('dev', '')[:2]}{letter}" for letter in string.ascii_lowercase))
        target.set("dev", next(name for name in names if name not in taken))
    if new.find("address[@type='pci']") is not None:
        append_address(added, *PciBus(editor).place(None))


def _copy(parent: Element, element: Element) -> Element:
    copy = append(parent, etree.QName(element).text, None if len(element) else element.text)
    copy.attrib.update({str(name): str(value) for name, value in element.items()})
    for child in element:
        if child.tag != "address":
            _copy(copy, child)
    return copy
