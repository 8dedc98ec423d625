"""libvirt. Its bindings are imported on first use: cards, slices and guests do without them."""

import atexit
import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from vnpu.host import machine
from vnpu.model.errors import BadInput, NotFound, NotReady, VnpuError
from vnpu.model.host import Domain, Hypervisor
from vnpu.model.plan import Args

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
    libvirt.registerErrorHandler(lambda *_: None, None)  # Else every error is also printed.
    try:
        return libvirt.open(uri)
    except libvirt.libvirtError as error:
        raise NotReady(f"Cannot reach libvirt at {uri}: {error}. Start it with `systemctl start libvirtd`.") from error


atexit.register(connection.cache_clear)  # While the bindings can still close what they opened.


@contextlib.contextmanager
def explained(failed_to: str) -> Iterator[None]:
    try:
        yield
    except bindings().libvirtError as error:
        raise VnpuError(f"libvirt could not {failed_to}: {' '.join(str(error).split())}") from error


def check_local(uri: str) -> None:
    if urlsplit(uri).hostname:
        raise BadInput(f"{uri} is another host, and this command would change this one. Run vnpu there.")


def assumed_hypervisor(uri: str) -> Hypervisor:
    """For plans that are made without asking libvirt."""
    return Hypervisor(uri, machine.has_kvm(), (os.geteuid(), os.getegid()))


def observe(uri: str) -> Hypervisor:
    from lxml import etree

    with explained("describe the host"):
        capabilities = etree.fromstring(connection(uri).getCapabilities().encode())
    kvm = capabilities.find(f"guest/arch[@name='{os.uname().machine}']/domain[@type='kvm']") is not None
    label = capabilities.findtext("host/secmodel[model='dac']/baselabel")
    user, group = map(int, label.split(":")) if label and machine.is_root() else (os.geteuid(), os.getegid())
    return Hypervisor(uri, kvm and machine.has_kvm(), (user, group), tuple(list_all(uri)))


def list_all(uri: str) -> list[Domain]:
    domains = []
    with explained("list its domains"):
        for domain in connection(uri).listAllDomains():
            with contextlib.suppress(bindings().libvirtError):  # It was removed a moment ago.
                domains.append(Domain(domain.name(), domain.UUIDString(), _STATES[domain.state()[0]]))
    return sorted(domains, key=lambda domain: domain.name)


def named(uri: str, name: str) -> Domain:
    for domain in list_all(uri):
        if name in (domain.name, domain.uuid):
            return domain
    raise NotFound(f"There is no VM '{name}' at {uri}. See `vnpu list --all`.")


def find(uri: str, uuid: str) -> Any:
    """libvirt's handle, or None only when libvirt itself says that there is no such domain."""
    libvirt = bindings()
    with explained("look up the domain"):
        try:
            return connection(uri).lookupByUUIDString(uuid)
        except libvirt.libvirtError as error:
            if error.get_error_code() != libvirt.VIR_ERR_NO_DOMAIN:
                raise
    return None


def require(uri: str, uuid: str) -> Any:
    domain = find(uri, uuid)
    if domain is None:
        raise NotFound(f"The domain {uuid} was removed from {uri}. Delete its spec, then apply it again.")
    return domain


def define(args: Args) -> None:
    with explained("define the domain"):
        connection(args["uri"]).defineXMLFlags(args["xml"], bindings().VIR_DOMAIN_DEFINE_VALIDATE)


def undefine(args: Args, _: None) -> None:
    libvirt = bindings()
    stop(args)  # It may have been started by hand.
    domain = find(args["uri"], args["uuid"])
    if domain is not None:
        with explained("undefine the domain"):
            domain.undefineFlags(
                libvirt.VIR_DOMAIN_UNDEFINE_NVRAM
                | libvirt.VIR_DOMAIN_UNDEFINE_MANAGED_SAVE
                | libvirt.VIR_DOMAIN_UNDEFINE_SNAPSHOTS_METADATA
            )


def start(args: Args) -> None:
    domain = require(args["uri"], args["uuid"])
    with explained(f"start '{domain.name()}'"):
        if args["start"] and not domain.isActive():
            domain.create()


def stop(args: Args, _: None = None) -> None:
    domain = find(args["uri"], args["uuid"])
    with explained("stop the domain"):
        try:
            if domain is not None:
                domain.destroy()  # Asked even if it seems off: this also waits for a start under way.
        except bindings().libvirtError:
            if domain.isActive():
                raise


def shut_down(uri: str, uuid: str) -> None:
    with explained("shut the VM down"):
        require(uri, uuid).shutdown()


def xml_of(uri: str, uuid: str, inactive: bool) -> str:
    with explained("read the domain"):
        return str(require(uri, uuid).XMLDesc(bindings().VIR_DOMAIN_XML_INACTIVE if inactive else 0))
