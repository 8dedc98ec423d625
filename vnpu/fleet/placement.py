"""OpenStack Placement's API, as far as vnpu uses it."""

import contextlib
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from vnpu.config.input_file import InputFile
from vnpu.types.errors import NotReady, VnpuError
from vnpu.types.settings import Fleet

if TYPE_CHECKING:
    from requests import Response

Amounts = dict[str, int]  # By resource class.
Allocation = dict[str, Amounts]  # By the UUID of the provider.
HOST_TRAIT = "CUSTOM_VNPU_HOST"
_VERSION = "1.36"  # Train's.
_OWNER = {"project_id": "vnpu", "user_id": "vnpu"}
_TIMEOUT = 30
_MOST_TOKEN_BYTES = 1 << 14


class Conflict(VnpuError):
    """Someone else was first, or there is no room."""


class Claim(NamedTuple):
    allocation: Allocation
    generation: int | None = None  # Of the claim that it replaces, if there is one.


def provider_id(name: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_URL, f"vnpu:provider:{name}"))


def consumer_id(server: str) -> str:
    """From the name alone, so that Placement itself refuses a second server of that name."""
    return str(uuid.uuid5(uuid.NAMESPACE_URL, f"vnpu:server:{server}"))


class Placement:
    def __init__(self, settings: Fleet) -> None:
        from keystoneauth1 import session, token_endpoint  # They are slow to import, and one host does without them.

        self._url, file = settings.placement, settings.token_file
        # "admin" is what a Placement without Keystone expects.
        token = InputFile.read(Path(file)).text(_MOST_TOKEN_BYTES).strip() if file else "admin"
        # A redirect would take the token along.
        self._session = session.Session(token_endpoint.Token(self._url, token), timeout=_TIMEOUT, redirect=False)

    def call(self, method: str, path: str, body: object = None, **query: str) -> Any:
        """None for a 404, unless it was to write something."""
        from keystoneauth1.exceptions import ClientException

        try:
            headers = {"Accept": "application/json", "OpenStack-API-Version": f"placement {_VERSION}"}
            response = self._session.request(
                self._url + path, method, body, params=query, raise_exc=False, headers=headers
            )
            if response.status_code < 300:
                return response.json() if response.content else {}
        except (ClientException, ValueError) as error:
            raise NotReady(
                f"Cannot reach Placement at {self._url}: {error}. Start it, or use --here to do without it."
            ) from error
        status, detail = response.status_code, _detail(response)
        if status == 404 and detail and method in ("GET", "DELETE") and path.count("/") > 1:
            return None
        if status == 409:
            raise Conflict(f"Placement refused a change: {detail}")
        fix = "Put an admin's token in `token_file`" if status in (401, 403) else "Check `placement`"
        raise NotReady(
            f"Placement at {self._url} answered {status}: {detail or response.reason}. {fix} in the settings."
        )

    def providers(self, **query: str) -> dict[str, str]:
        """Their names, by UUID."""
        providers = self.call("GET", "/resource_providers", **query)["resource_providers"]
        return {provider["uuid"]: provider["name"] for provider in providers}

    def hosts(self) -> dict[str, str]:
        """Their URIs, by UUID."""
        return self.providers(required=HOST_TRAIT) if self.has_trait(HOST_TRAIT) else {}

    def has_trait(self, name: str) -> bool:
        return bool(self.call("GET", "/traits", name=f"in:{name}")["traits"])

    def resource_classes(self) -> set[str]:
        return {kind["name"] for kind in self.call("GET", "/resource_classes")["resource_classes"]}

    def free_on(self, provider: str) -> Amounts:
        path = f"/resource_providers/{provider}"
        stocks, used = self.call("GET", f"{path}/inventories"), self.call("GET", f"{path}/usages")
        if stocks is None or used is None:
            return {}
        sizes = {name: row["total"] - row["reserved"] for name, row in stocks["inventories"].items()}
        return {name: max(size - used["usages"].get(name, 0), 0) for name, size in sizes.items()}

    def claim_of(self, consumer: str) -> Claim:
        found = self.call("GET", f"/allocations/{consumer}")
        allocation = {provider: row["resources"] for provider, row in found["allocations"].items()}
        return Claim(allocation, found.get("consumer_generation"))

    def claims_on(self, host: str) -> dict[str, Claim]:
        """By consumer: those on a host and its cards."""
        claims: dict[str, Claim] = {}
        for provider in self.providers(in_tree=host):
            found = self.call("GET", f"/resource_providers/{provider}/allocations") or {"allocations": {}}
            for consumer, row in found["allocations"].items():
                claim = claims.setdefault(consumer, Claim({}, row["consumer_generation"]))
                claim.allocation[provider] = row["resources"]
        return claims

    def write(self, claims: Mapping[str, Claim]) -> None:
        """All or none. An empty allocation gives a claim back."""
        body = {}
        for consumer, claim in claims.items():
            allocations = {provider: {"resources": amounts} for provider, amounts in claim.allocation.items()}
            body[consumer] = {"allocations": allocations, "consumer_generation": claim.generation, **_OWNER}
        if body:
            self.call("POST", "/allocations", body)


def _detail(response: "Response") -> str:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        return " ".join(response.json()["errors"][0]["detail"].split()).rstrip(".")
    return ""
