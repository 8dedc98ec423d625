"""Changing a domain in place, with a log from which each change can be taken back.

The log names elements by their attributes, not their positions, so it still holds after libvirt
has rewritten the domain. A value that the user has changed since is theirs, and stays.
"""

from collections.abc import Callable, Iterable

from lxml import etree

from vnpu.libvirt.domxml import xml
from vnpu.libvirt.domxml.xml import Element
from vnpu.types.errors import BadInput

Entry = dict[str, str]
_STEP = "  "
# The attributes that tell an element from its namesakes.
_IDENTITY = {
    "controller": ("type", "index", "model"),
    "feature": ("name",),
    "vcpupin": ("vcpu",),
    "iothreadpin": ("iothread",),
    "memnode": ("cellid",),
    "cell": ("id",),
}
# libvirt takes any order. This is the one in which it prints them.
_ORDER = (
    *("name", "uuid", "title", "description", "metadata", "maxMemory", "memory", "currentMemory", "memtune"),
    *("memoryBacking", "vcpu", "vcpus", "iothreads", "iothreadids", "cputune", "numatune", "os", "features", "cpu"),
)


class Editor:
    def __init__(self, root: Element) -> None:
        self.root = root
        self.log: list[Entry] = []

    def section(self, path: str) -> Element:
        """The element at a path such as cpu/numa, which is added if need be."""
        element = self.root
        for tag in [path] if path.startswith("{") else path.split("/"):
            found = element.find(tag)
            element = self.add(element, tag) if found is None else found
        return element

    def add(self, parent: Element, tag: str, text: object = None, /, **attributes: object) -> Element:
        element = append(parent, tag, text, **attributes)
        tests = "".join(f"[@{name}='{value}']" for name, value in attributes.items())
        self.log.append({"added": f"{_path(parent)}/{tag}{tests}"} | ({} if text is None else {"text": str(text)}))
        return element

    def put(self, parent: Element, tag: str, text: object = None, /, **attributes: object) -> None:
        """Add an element, or else give these values to the one that is there."""
        tests = "".join(f"[@{name}='{attributes[name]}']" for name in _IDENTITY.get(tag, ()) if name in attributes)
        found = parent.find(tag + tests)
        if found is None:
            self.add(parent, tag, text, **attributes)
            return
        for name, value in (attributes if text is None else attributes | {"": text}).items():
            self.set(found, name, value)

    def set(self, element: Element, name: str, value: object) -> None:
        """An attribute, or with an empty name the text. None removes it."""
        was, now = _get(element, name), None if value is None else str(value)
        if was != now:
            values = {key: text for key, text in (("was", was), ("now", now)) if text is not None}
            self.log.append({"changed": _path(element), "attribute": name, **values})
            _set(element, name, now)

    def remove(self, *paths: str) -> None:
        for element in (found for path in paths for found in self.root.findall(path)):
            parent = element.getparent()
            assert parent is not None
            text = etree.tostring(element, encoding="unicode", with_tail=False)
            self.log.append({"removed": text, "from": _path(parent), "at": str(parent.index(element))})
            detach(element)

    def undo(self, entries: Iterable[Entry], in_use: Callable[[Element], bool]) -> None:
        """Take changes back. An addition that is `in_use` stays, and so does its entry."""
        for entry in reversed(list(entries)):
            try:
                if not self._undo(entry, in_use):
                    self.log.insert(0, entry)
            except (KeyError, ValueError, SyntaxError, TypeError) as error:
                raise BadInput(f"The domain's <vnpu:undo> {entry} is damaged. Remove it with `virsh edit`.") from error

    def _undo(self, entry: Entry, in_use: Callable[[Element], bool]) -> bool:
        found = self.root.findall(entry.get("added") or entry.get("changed") or entry["from"])
        if not found:
            return True
        element = found[-1]
        if "added" in entry:
            if in_use(element):
                return False
            if entry.get("text", "").strip() == (element.text or "").strip():
                detach(element)
        elif "changed" in entry:
            if _get(element, entry["attribute"]) == entry.get("now"):
                _set(element, entry["attribute"], entry.get("was"))
        else:
            old = xml.parse(f"<removed>{entry['removed']}</removed>", "removed")[0]
            if old.tag not in (*_IDENTITY, *_ORDER, "emulatorpin", "topology") or element.find(_step(old)) is None:
                _insert(element, min(int(entry["at"]), len(element)), old)
        return True


def append(parent: Element, tag: str, text: object = None, /, **attributes: object) -> Element:
    """Add an element beside its kind, indented like its neighbours, and outside any log."""
    prefixes = {xml.VNPU: "vnpu", xml.QEMU: "qemu"}
    namespaces = {prefix: space[1:-1] for space, prefix in prefixes.items() if tag.startswith(space)}
    element = etree.Element(tag, {name: str(value) for name, value in attributes.items()}, namespaces)
    element.text = None if text is None else str(text)
    earlier = _ORDER[: _ORDER.index(tag) + 1] if parent.getparent() is None and tag in _ORDER else (tag,)
    places = [place for place, sibling in enumerate(parent, 1) if sibling.tag in earlier]
    _insert(parent, places[-1] if places else len(parent), element)
    return element


def detach(element: Element) -> None:
    parent, previous = element.getparent(), element.getprevious()
    assert parent is not None
    if previous is not None:
        previous.tail = element.tail
    else:
        parent.text = element.tail if len(parent) > 1 else None
    parent.remove(element)


def _insert(parent: Element, place: int, element: Element) -> None:
    outer = "\n" + _STEP * len(list(parent.iterancestors()))
    indent = parent.text if len(parent) and parent.text and parent.text.isspace() else outer + _STEP
    if place:
        element.tail, parent[place - 1].tail = parent[place - 1].tail, indent
    else:
        element.tail, parent.text = parent.text if len(parent) else outer, indent
    parent.insert(place, element)


def _get(element: Element, name: str) -> str | None:
    return element.get(name) if name else element.text


def _set(element: Element, name: str, value: str | None) -> None:
    if not name:
        element.text = value
    elif value is None:
        del element.attrib[name]
    else:
        element.set(name, value)


def _step(element: Element) -> str:
    names = [name for name in _IDENTITY.get(element.tag, ()) if element.get(name) is not None]
    return element.tag + "".join(f"[@{name}='{element.get(name)}']" for name in names)


def _path(element: Element) -> str:
    parent = element.getparent()
    return "." if parent is None else f"{_path(parent)}/{_step(element)}"
