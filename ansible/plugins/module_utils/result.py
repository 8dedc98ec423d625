"""vnpu's reports of what changed, as the result of a task."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from ansible.module_utils.basic import AnsibleModule

Report = Mapping[str, Any]


def finish(module: AnsibleModule, *reports: Report | None, **lookups: Callable[[], object]) -> NoReturn:
    """None stands for a step that had nothing to do. Each of the `lookups` gives one more key of the result."""
    made = [report for report in reports if report is not None]
    changes = [change for report in made for change in report.get("changes", ())]
    result = {"changed": any(report["changed"] for report in made), "changes": changes}
    # A change that is only planned has left nothing true to look up.
    if not (module.check_mode and result["changed"]):
        result |= {key: look_up() for key, look_up in lookups.items()}
    if module._diff:
        edits = [{"prepared": report["diff"]} for report in made if report.get("diff")]
        result["diff"] = [*map(_diff, changes), *edits]
    module.exit_json(**result)


def _diff(change: Report) -> dict[str, Any]:
    subject = f"{change['kind']} {change['name']}"
    if change["before"] == change["after"]:
        return {"prepared": f"{subject}: {change['action']}, with its main settings as they were"}
    sides = {side: change[side] or "" for side in ("before", "after")}
    return sides | {"before_header": subject, "after_header": subject}
