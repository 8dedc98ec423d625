"""Parsing XML that someone else wrote, and printing it again as they wrote it."""

import contextlib
import difflib
import re
from typing import Any

from lxml import etree

from vnpu.config.input_file import InputFile
from vnpu.types.errors import BadInput
from vnpu.types.units import parse_cpus, scaled

Element = etree._Element
MAX_BYTES = 10 << 20
VNPU = "{urn:vnpu:domain:1}"
QEMU = "{http://libvirt.org/schemas/domain/qemu/1.0}"
_DECLARATION = re.compile(r"\A<\?xml\s[^>]*\?>\s*")


def parse(text: str | bytes, root: str) -> Element:
    """Entities are never resolved. libvirt has no use for a DOCTYPE, so one is refused."""
    parser = etree.XMLParser(resolve_entities=False, no_network=True, load_dtd=False, strip_cdata=False)
    if isinstance(text, str):  # The encoding that it declares no longer applies.
        text = _DECLARATION.sub(lambda match: "\n" * match[0].count("\n"), text).encode()
    try:
        element = etree.fromstring(text, parser)
    except etree.XMLSyntaxError as error:
        raise BadInput(f"The {root} XML is not well formed: {error.msg}.") from error
    if element.getroottree().docinfo.internalDTD is not None:
        raise BadInput(f"The {root} XML has a DOCTYPE, whose entities vnpu never resolves. Remove it.")
    if element.tag != root:
        raise BadInput(f"The XML is a <{element.tag}>, where a <{root}> was expected.")
    return element


def text_of(file: InputFile) -> str:
    """Of a domain. UTF-8 is kept as it was written, and whatever else lxml can read is given virsh's quotes."""
    root = parse(file.content(MAX_BYTES), "domain")
    with contextlib.suppress(BadInput):
        return file.text(MAX_BYTES)
    return to_text(root, "<domain type=''/>")


def to_text(root: Element, original: str) -> str:
    """lxml has its own ways with quotes and references, so each untouched line is taken from the original."""
    edited = _print(root)
    body = _DECLARATION.sub("", original).strip()
    before, written, after = _print(parse(body, root.tag)).split("\n"), body.split("\n"), edited.split("\n")
    lines = list(after)
    if body.count("='") > body.count('="'):
        lines = [re.sub(r'="([^"\']*)"', r"='\1'", line) for line in lines]
    if len(before) == len(written):
        for old, new, length in difflib.SequenceMatcher(None, before, after, autojunk=False).get_matching_blocks():
            lines[new : new + length] = written[old : old + length]
    try:
        faithful = _print(parse("\n".join(lines), root.tag)) == edited
    except BadInput:
        faithful = False
    return ("\n".join(lines) if faithful else edited) + "\n"


def integer(element: Element | None, attribute: str | None = None, default: Any = None) -> Any:
    """An attribute, or else the text, in any base that libvirt takes."""
    found = None if element is None else element.get(attribute) if attribute else element.text
    if element is None or found is None:
        return default
    try:
        return int(found, 16 if "x" in found.lower() else 10)
    except ValueError:
        raise _invalid(element, f"'{found}' is not a number.") from None


def size(element: Element | None, attribute: str | None = None) -> int | None:
    amount = integer(element, attribute)
    if element is None or amount is None:
        return None
    try:
        return scaled(amount, element.get("unit", "KiB"))
    except BadInput as error:
        raise _invalid(element, str(error)) from None


def ids(element: Element | None, attribute: str) -> tuple[int, ...]:
    if element is None or not element.get(attribute):
        return ()
    try:
        return parse_cpus(element.get(attribute))
    except BadInput as error:
        raise _invalid(element, str(error)) from None


def pci_address(element: Element) -> str:
    domain, bus, slot, function = (integer(element, name, 0) for name in ("domain", "bus", "slot", "function"))
    return f"{domain:04x}:{bus:02x}:{slot:02x}.{function:x}"


def _print(root: Element) -> str:
    """With any comments before and after it, each on lines of its own."""
    parts = [*reversed(list(root.itersiblings(preceding=True))), root, *root.itersiblings()]
    return "\n".join(etree.tostring(part, encoding="unicode") for part in parts)


def _invalid(element: Element, problem: str) -> BadInput:
    return BadInput(f"The XML's <{element.tag}> on line {element.sourceline} is wrong: {problem}")
