"""OpenStack Placement's API, as far as vnpu uses it."""

import http.client
import json
import urllib.error
import urllib.request
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

from vnpu.host import text_file
from vnpu.model.errors import NotReady, VnpuError
from vnpu.model.settings import Fleet

Amounts = dict[str, int]  # By resource class.
Allocation = dict[str, Amounts]  # By the UUID of the provider.
HOST_TRAIT = "CUSTOM_VNPU_HOST"
_VERSION = "placement 1.36"  # Train's.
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
        self._url = settings.placement
        file = settings.token_file
        # "admin" is what a Placement without Keystone expects.
        self._token = text_file.read(Path(file), _MOST_TOKEN_BYTES).strip() if file else "admin"

    def call(self, method: str, path: str, body: object = None, **query: str) -> Any:
        """None for a 404, unless it was to write something."""
        url = self._url + path + (f"?{urlencode(query)}" if query else "")
        headers = {"OpenStack-API-Version": _VERSION, "Accept": "application/json", "Content-Type": "application/json"}
        request = urllib.request.Request(
            url, None if body is None else json.dumps(body).encode(), headers, method=method
        )
        request.add_unredirected_header("X-Auth-Token", self._token)
        try:
            with urllib.request.urlopen(request, timeout=_TIMEOUT) as response:
                return json.loads(response.read() or "{}")
        except urllib.error.HTTPError as error:
            detail = _detail(error)
            if error.code == 404 and detail and method in ("GET", "DELETE") and path.count("/") > 1:
                return None
            if error.code == 409:
                raise Conflict(f"Placement refused a change: {detail}") from error
            fix = "Put an admin's token in `token_file`" if error.code in (401, 403) else "Check `placement`"
            raise NotReady(
                f"Placement at {self._url} answered {error.code}: {detail or error.reason}. {fix} in the settings."
            ) from error
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise NotReady(
                f"Cannot reach Placement at {self._url}: {getattr(error, 'reason', error)}. Start it, or use --here to "
                "do without it."
            ) from error

    def providers(self, **query: str) -> dict[str, str]:
        """Their names, by UUID."""
        return {
            one["uuid"]: one["name"] for one in self.call("GET", "/resource_providers", **query)["resource_providers"]
        }

    def hosts(self) -> dict[str, str]:
        """Their URIs, by UUID."""
        return self.providers(required=HOST_TRAIT) if self.has_trait(HOST_TRAIT) else {}

    def has_trait(self, name: str) -> bool:
        return bool(self.call("GET", "/traits", name=f"in:{name}")["traits"])

    def resource_classes(self) -> set[str]:
        return {one["name"] for one in self.call("GET", "/resource_classes")["resource_classes"]}

    def free_on(self, provider: str) -> Amounts:
        path = f"/resource_providers/{provider}"
        stocks, used = self.call("GET", f"{path}/inventories"), self.call("GET", f"{path}/usages")
        if stocks is None or used is None:
            return {}
        sizes = {name: one["total"] - one["reserved"] for name, one in stocks["inventories"].items()}
        return {name: max(size - used["usages"].get(name, 0), 0) for name, size in sizes.items()}

    def claim_of(self, consumer: str) -> Claim:
        found = self.call("GET", f"/allocations/{consumer}")
        allocation = {provider: one["resources"] for provider, one in found["allocations"].items()}
        return Claim(allocation, found.get("consumer_generation"))

    def claims_on(self, host: str) -> dict[str, Claim]:
        """By consumer: those on a host and its cards."""
        claims: dict[str, Claim] = {}
        for provider in self.providers(in_tree=host):
            found = self.call("GET", f"/resource_providers/{provider}/allocations") or {"allocations": {}}
            for consumer, one in found["allocations"].items():
                claim = claims.setdefault(consumer, Claim({}, one["consumer_generation"]))
                claim.allocation[provider] = one["resources"]
        return claims

    def write(self, claims: Mapping[str, Claim]) -> None:
        """All or none. An empty allocation gives a claim back."""
        body = {
            consumer: {"allocations": {provider: {"resources": one} for provider, one in claim.allocation.items()}}
            | {"consumer_generation": claim.generation, **_OWNER}
            for consumer, claim in claims.items()
        }
        if body:
            self.call("POST", "/allocations", body)


def _detail(error: urllib.error.HTTPError) -> str:
    try:
        return " ".join(json.loads(error.read())["errors"][0]["detail"].split()).rstrip(".")
    except (ValueError, LookupError, TypeError, OSError):
        return ""
