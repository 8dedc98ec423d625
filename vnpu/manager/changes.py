"""A plan as people and programs are told of it."""

import difflib

from vnpu.types.plan import Plan, Preview
from vnpu.types.records import Card, Container, Record, Setup, Slice, Vm, key_of, name_of
from vnpu.types.reports import Change, Outcome
from vnpu.types.units import percent


def report(plan: Plan) -> Outcome:
    old = {resource.key: resource.record for resource in (*plan.replaced, *plan.delete)}
    edits = [preview for preview in plan.previews if preview.before not in (None, preview.after)]
    edited, changes = dict.fromkeys(key_of("vm", edit.name) for edit in edits), []
    for verb, resource in plan.changes:
        record, before = resource.record, _settings(old.get(resource.key))
        action = "update" if resource.key in edited else verb  # Its record may be new, but its domain is not.
        changes.append(
            Change(action, record.kind, record.name, before, None if verb == "delete" else _settings(record))
        )
        edited.pop(resource.key, None)
    changes += [Change("update", "vm", name_of(key)) for key in edited]
    explanation = (*(drift.problem for own in plan.drifts.values() for drift in own), *plan.explanation)
    diff = "\n".join(map(diff_of, edits))
    return Outcome(bool(changes), tuple(changes), plan.warnings, explanation, diff, plan.keeps, plan.loses)


def diff_of(preview: Preview) -> str:
    lines = (preview.before or "").splitlines(), preview.after.splitlines()
    return "\n".join(difflib.unified_diff(*lines, preview.name, f"{preview.name} (new)", lineterm=""))


def _settings(record: Record | None) -> dict[str, object] | None:
    """Its main settings. Never a container's environment or a VM's user data, which may hold secrets."""
    match record:
        case Card():
            sizes = {"cpus": list(record.cpus), "memory": record.memory, "max_instances": record.max_instances}
            kind = {"platform": str(record.platform)} if record.platform else {"engine": record.engine.name}
            return sizes | {"policy": record.policy} | kind
        case Slice(grant=grant):
            place = {"card": record.card, "parent": record.parent, "owner": record.owner, "via": grant.via}
            size = {"share": percent(grant.share), "memory": grant.memory or None, "template": grant.template}
            terms = {"priority": grant.priority, "ceiling": grant.ceiling and percent(grant.ceiling)}
            return place | size | terms | {"policy": grant.policy}
        case Setup():
            return {"card": record.card, "value": record.value}
        case Vm(spec=spec):
            held = {"slices": [own.name for own in spec.slices], "containers": [own.name for own in spec.containers]}
            return {"vcpus": spec.vcpus, "memory": spec.memory, "image": spec.image, **held}
        case Container(spec=spec):
            return {"image": spec.image.source, "slice": spec.slice and spec.slice.name}
    return None if record is None else {}
