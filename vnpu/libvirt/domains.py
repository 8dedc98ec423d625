"""libvirt. Its bindings are imported on first use: cards, slices and guests do without them."""

import atexit
import contextlib
import functools
import operator
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from vnpu.libvirt import bounded
from vnpu.linux import machine
from vnpu.types.domain import Domain
from vnpu.types.errors import BadInput, NotFound, NotReady, VnpuError
from vnpu.types.host import Hypervisor
from vnpu.types.storage import Discard
from vnpu.types.topology import Topology

_AUTOSTART = "LIBVIRT_AUTOSTART"
# virsh's words for virDomainState.
_STATES = ("no state", "running", "idle", "paused", "in shutdown", "shut off", "crashed", "pmsuspended")


def bindings() -> Any:
    try:
        import libvirt
    except ImportError as error:
        raise NotReady("VMs need libvirt's Python bindings. Install libvirt-python.") from error
    return libvirt


@functools.cache
def connection(uri: str) -> Any:
    libvirt = bindings()
    # Else every error is also printed. In a handler written in Python, Ctrl-C would become a SystemError.
    libvirt.registerErrorHandler(operator.is_, None)
    try:
        return bounded.call(libvirt.open, uri)
    except libvirt.libvirtError as error:
        raise NotReady(f"Cannot reach libvirt at {uri}: {error}. Start it with `systemctl start libvirtd`.") from error


atexit.register(connection.cache_clear)  # While the bindings can still close what they opened.


@contextlib.contextmanager
def explained(failed_to: str) -> Iterator[None]:
    try:
        yield
    except bindings().libvirtError as error:
        raise VnpuError(f"libvirt could not {failed_to}: {' '.join(str(error).split())}") from error


def is_running(uri: str) -> bool:
    """Connects, without starting a user's session daemon as that otherwise does."""
    before = os.environ.get(_AUTOSTART)
    os.environ[_AUTOSTART] = "0"
    try:
        return connection(uri) is not None
    except NotReady:
        return False
    finally:
        os.environ.pop(_AUTOSTART) if before is None else os.environ.update({_AUTOSTART: before})


def is_remote(uri: str) -> bool:
    try:
        return bool(urlsplit(uri).hostname)
    except ValueError as error:
        raise BadInput(f"{uri} is not a URI. Write it like qemu:///system or qemu+ssh://HOST/system.") from error


def check_local(uri: str) -> None:
    if is_remote(uri):
        raise BadInput(
            f"{uri} is another host, and this command would change this one. Use a qemu+ssh URI, "
            "without --settings or --sysfs-root."
        )


def assumed_hypervisor(uri: str) -> Hypervisor:
    """For plans that are made without asking libvirt."""
    return Hypervisor(uri, machine.has_kvm(), (os.geteuid(), os.getegid()), "/session" not in uri)


def observe(uri: str) -> Hypervisor:
    from vnpu.libvirt.domxml import xml

    with explained("describe the host"):
        capabilities = xml.parse(connection(uri).getCapabilities(), "capabilities")
        number = connection(uri).getLibVersion()
    version = number // 1_000_000, number // 1000 % 1000, number % 1000
    kvm = capabilities.find("guest/arch/domain[@type='kvm']") is not None
    has_dac = capabilities.find("host/secmodel[model='dac']") is not None
    label = capabilities.findtext("host/secmodel[model='dac']/baselabel")
    user, group = map(int, label.split(":")) if label and machine.is_root() else (os.geteuid(), os.getegid())
    models = [model.text for model in capabilities.findall("host/secmodel/model")]
    confinement = next((model for model in models if model in ("apparmor", "selinux")), None)
    kvm = kvm and (is_remote(uri) or machine.has_kvm())
    return Hypervisor(uri, kvm, (user, group), has_dac, read_all(uri), confinement=confinement, version=version)


def topology_of(uri: str) -> Topology:
    from vnpu.libvirt.domxml import capabilities

    with explained("describe the host"):
        devices = connection(uri).listAllDevices(
            bindings().VIR_CONNECT_LIST_NODE_DEVICES_CAP_PCI_DEV | bindings().VIR_CONNECT_LIST_NODE_DEVICES_CAP_MDEV
        )
        return capabilities.read_topology(connection(uri).getCapabilities(), [device.XMLDesc() for device in devices])


def read_all(uri: str) -> tuple[Domain, ...]:
    """With their XML, both as defined and as they run."""
    from vnpu.libvirt.domxml import facts

    domains = []
    for domain in list_all(uri):
        handle = find(uri, domain.uuid)
        with explained(f"read '{domain.name}'"), unless_removed():
            if handle is not None:
                xml = handle.XMLDesc(bindings().VIR_DOMAIN_XML_INACTIVE)
                live = handle.XMLDesc() if domain.running else None
                found = tuple(facts.read(text) for text in (xml, live) if text)
                domains.append(
                    replace(domain, xml=xml, live_xml=live, facts=found, is_transient=not handle.isPersistent())
                )
    return tuple(domains)


@contextlib.contextmanager
def unless_removed() -> Iterator[None]:
    """A domain can go at any moment. Any other failure must not pass for that."""
    try:
        yield
    except bindings().libvirtError as error:
        if error.get_error_code() != bindings().VIR_ERR_NO_DOMAIN:
            raise


def list_all(uri: str) -> list[Domain]:
    domains = []
    with explained("list its domains"):
        for domain in connection(uri).listAllDomains():
            with unless_removed():
                domains.append(Domain(domain.name(), domain.UUIDString(), _STATES[domain.state()[0]]))
    return sorted(domains, key=lambda domain: domain.name)


def named(uri: str, name: str) -> Domain:
    for domain in list_all(uri):
        if name in (domain.name, domain.uuid):
            return domain
    raise NotFound(f"There is no VM '{name}' at {uri}. See `vnpu list --all`.")


def find(uri: str, uuid: str) -> Any:
    """libvirt's handle, or None only when libvirt itself says that there is no such domain."""
    with explained("look up the domain"), unless_removed():
        return connection(uri).lookupByUUIDString(uuid)
    return None


def require(uri: str, uuid: str) -> Any:
    domain = find(uri, uuid)
    if domain is None:
        raise NotFound(f"The domain {uuid} was removed from {uri}. Apply its spec again.")
    return domain


@contextlib.contextmanager
def using(uri: str, uuid: str, to: str) -> Iterator[Any]:
    """libvirt's handle, with its errors explained."""
    domain = require(uri, uuid)
    with explained(f"{to} '{domain.name()}'"):
        yield domain


def define(uri: str, xml: str, validate: bool) -> None:
    with explained("define the domain"):
        connection(uri).defineXMLFlags(xml, bindings().VIR_DOMAIN_DEFINE_VALIDATE if validate else 0)


def undefine(uri: str, uuid: str, discard: Discard, with_nvram: bool = False) -> None:
    """libvirt refuses if it has a saved state or snapshots that `discard` does not name."""
    libvirt, domain = bindings(), find(uri, uuid)
    if domain is None:
        return
    with explained("undefine the domain"):
        flags = libvirt.VIR_DOMAIN_UNDEFINE_MANAGED_SAVE * discard.managed_save
        flags |= libvirt.VIR_DOMAIN_UNDEFINE_SNAPSHOTS_METADATA * discard.snapshots_metadata
        if re.search("<nvram|firmware='efi'", domain.XMLDesc(libvirt.VIR_DOMAIN_XML_INACTIVE)):
            flags |= libvirt.VIR_DOMAIN_UNDEFINE_NVRAM if with_nvram else libvirt.VIR_DOMAIN_UNDEFINE_KEEP_NVRAM
        if "<tpm" in domain.XMLDesc(libvirt.VIR_DOMAIN_XML_INACTIVE) and not with_nvram:
            flags |= libvirt.VIR_DOMAIN_UNDEFINE_KEEP_TPM  # The disk that is kept may be sealed with its keys.
        domain.undefineFlags(flags)


def tpm_state(uri: str, uuid: str) -> Path:
    return (machine.config_home() / "libvirt/qemu" if "/session" in uri else Path("/var/lib/libvirt")) / "swtpm" / uuid


def definition(domain: Any) -> str:
    """Without the first flag, runtime values would become permanent. Without the second, passwords would be lost."""
    return str(domain.XMLDesc(bindings().VIR_DOMAIN_XML_INACTIVE | bindings().VIR_DOMAIN_XML_SECURE))


def is_active(uri: str, uuid: str) -> bool:
    domain = find(uri, uuid)
    with explained("read the domain"):
        return domain is not None and bool(domain.isActive())


def start(uri: str, uuid: str) -> None:
    with using(uri, uuid, "start") as domain:
        if not domain.isActive():
            domain.create()


def stop(uri: str, uuid: str) -> None:
    domain = find(uri, uuid)
    with explained("stop the domain"):
        try:
            if domain is not None:
                domain.destroy()  # Asked even if it seems off: this also waits for a start under way.
        except bindings().libvirtError:
            if domain.isActive():
                raise


def xml_of(uri: str, uuid: str, inactive: bool) -> str:
    with explained("read the domain"):
        return str(require(uri, uuid).XMLDesc(bindings().VIR_DOMAIN_XML_INACTIVE if inactive else 0))


def pool_xml(uri: str, name: str) -> str:
    pools = (pool.XMLDesc() for pool in connection(uri).listAllStoragePools() if pool.name() == name)
    return str(next(pools, "<pool/>"))


def interfaces(uri: str, uuid: str, source: str | None = None) -> dict[str, Any]:
    """By default as libvirt's networks have leased them, or else as the host has seen them on a bridge."""
    libvirt, domain = bindings(), require(uri, uuid)

    def ask(name: str) -> dict[str, Any]:
        return dict(domain.interfaceAddresses(getattr(libvirt, f"VIR_DOMAIN_INTERFACE_ADDRESSES_SRC_{name.upper()}")))

    if source is not None:
        with explained("read the VM's addresses"):
            return ask(source)
    for name in ("lease", "arp"):
        with contextlib.suppress(libvirt.libvirtError):
            found = ask(name)
            if any(nic["addrs"] for nic in found.values()):
                return found
    return {}


def addresses(uri: str, uuid: str) -> list[str]:
    return [address["addr"] for nic in interfaces(uri, uuid).values() for address in nic["addrs"] or ()]
