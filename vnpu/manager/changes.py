"""A plan as people and programs are told of it. The keys are public JSON fields."""

import difflib
from typing import Any

from vnpu.model.plan import Plan, Preview
from vnpu.model.records import Card, Container, Record, Setup, Slice, Vm
from vnpu.model.units import percent

Row = dict[str, Any]


def report(plan: Plan) -> Row:
    old = {resource.key: resource.record for resource in (*plan.replaced, *plan.delete)}
    changes = [
        {"action": verb, "kind": one.record.kind, "name": one.record.name}
        | {"before": _facts(old.get(one.key)), "after": None if verb == "delete" else _facts(one.record)}
        for verb, one in plan.changes
    ]
    edits = [preview for preview in plan.previews if preview.before not in (None, preview.after)]
    planned = {change["name"] for change in changes if change["kind"] == "vm"}
    unplanned = [edit.name for edit in edits if edit.name not in planned]
    changes += [{"action": "update", "kind": "vm", "name": name, "before": None, "after": None} for name in unplanned]
    for change in changes:
        # Its record is new, but the domain was there before.
        if change["kind"] == "vm" and change["name"] in [edit.name for edit in edits]:
            change["action"] = "update"
    found = {"changed": bool(changes), "changes": changes, "warnings": list(plan.warnings)}
    found |= {"kept": list(plan.keeps), "removed": list(plan.loses)}
    lapses = [lapse.problem for own in plan.lapses.values() for lapse in own]
    return found | {"explanation": [*lapses, *plan.explanation], "diff": "\n".join(map(diff_of, edits))}


def diff_of(preview: Preview) -> str:
    lines = (preview.before or "").splitlines(), preview.after.splitlines()
    return "\n".join(difflib.unified_diff(*lines, preview.name, f"{preview.name} (new)", lineterm=""))


def _facts(record: Record | None) -> Row | None:
    """Its main settings. Never a container's environment or a VM's user data, which may hold secrets."""
    match record:
        case Card():
            sizes = {"cpus": list(record.cpus), "memory": record.memory, "max_instances": record.max_instances}
            return sizes | {"policy": record.policy, "engine": record.engine.name}
        case Slice(grant=grant):
            place = {"card": record.card, "parent": record.parent, "owner": record.owner, "via": grant.via}
            size = {"share": percent(grant.share), "memory": grant.memory or None, "template": grant.template}
            terms = {"priority": grant.priority, "ceiling": grant.ceiling and percent(grant.ceiling)}
            return place | size | terms | {"policy": grant.policy}
        case Setup():
            return {"card": record.card, "value": record.value}
        case Vm(spec=spec):
            held = {"slices": [one.name for one in spec.slices], "containers": [one.name for one in spec.containers]}
            return {"vcpus": spec.vcpus, "memory": spec.memory, "image": spec.image} | held
        case Container(spec=spec):
            return {"image": spec.image.source, "slice": spec.slice and spec.slice.name}
    return None if record is None else {}
