"""Bringing a stored resource from each earlier format to the next. Format 2 only added kinds of record to format 1.

These work on JSON, and never on today's classes, which will change again.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any

Body = dict[str, Any]
Row = tuple[str, str, str | None]  # A key, its body, and the body that an unfinished update replaces.


def migrated(rows: Sequence[Row], version: int) -> Iterator[Row]:
    uuids = {key: json.loads(body)["record"]["uuid"] for key, body, _ in rows if key.startswith("vm/")}

    def brought(key: str, text: str) -> str:
        body = json.loads(text)
        if version < 3:
            _to_format_3(key, body, uuids)
        if version < 4:
            _to_format_4(body)
        return json.dumps(body)

    return ((key, brought(key, body), previous and brought(key, previous)) for key, body, previous in rows)


def _to_format_3(key: str, body: Body, uuids: dict[str, str]) -> None:
    """A port knows its domain, and an engine that cannot cap memory has been accepted as such."""
    record, engine = body["record"], body["record"].get("engine", {})
    for step in body["steps"]:
        if step["action"] == "emulated.port" and "qemu_user" in step["args"]:
            record["domain"] = step["args"]["domain"] = uuids.get(record["owner"])
    if key.startswith("card/") and engine.get("device") and engine["name"] != "cuda":
        engine["memory_cap"] = False


def _to_format_4(body: Body) -> None:
    """Each step's arguments are the fields of its class."""
    record = body["record"]
    if "grant" in record:
        record["grant"]["instance"] = record["grant"].pop("seat", None)
    for step in body["steps"]:
        args = step["args"]
        if "identity" in args:
            args["card"] = {"sysfs": args.pop("sysfs"), "address": args["card"], "identity": args.pop("identity")}
        match step["action"]:
            case "vfio.tenancy":
                step["action"] = "vfio.assign"
            case "passthrough.cdi" | "ascend.cdi" | "nvidia.cdi":
                args["target"] = {name: args.pop(name) for name in ("path", "folder", "required")}
                args["target"]["name"] = args.pop("cdi_name")
            case "emulated.card":
                own = {name: record[name] for name in ("max_instances", "engine") if name in record}
                args["settings"] |= own | {"cgroup_prefix": args.pop("cgroup_prefix")}
                args.setdefault("sysfs", "/sys")
            case "emulated.port":
                step["args"] = {"folder": args.pop("folder"), "port": args or None}
            case "vm.disk":
                args |= {"uri": record["uri"], "uuid": record["uuid"]}
            case "vm.payload":
                args |= {"items": args.pop("cargo"), "for_vfio_user": bool(args.pop("transport", None))}
                if seed := args.get("seed"):
                    seed["cloud_init"] = {name: seed.pop(name) for name in ("user_data", "ssh_keys")}
                    seed.setdefault("macs", [])
            case "vm.define" | "vm.edit":
                args["config"] = args.pop("fitting")
