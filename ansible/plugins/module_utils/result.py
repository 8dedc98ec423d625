"""vnpu's reports of what changed, as the result of a task."""

from collections.abc import Mapping
from typing import Any

from ansible.module_utils.basic import AnsibleModule

Report = Mapping[str, Any]


def finish(module: AnsibleModule, *reports: Report | None) -> None:
    """None stands for a step that had nothing to do."""
    made = [report for report in reports if report is not None]
    changes = [change for report in made for change in report["changes"]]
    result = {"changed": any(report["changed"] for report in made), "changes": changes}
    if module._diff:
        edits = [{"prepared": report["diff"]} for report in made if report["diff"]]
        result["diff"] = [*map(_diff, changes), *edits]
    module.exit_json(**result)


def _diff(change: Report) -> dict[str, Any]:
    subject = f"{change['kind']} {change['name']}"
    if change["before"] == change["after"]:
        return {"prepared": f"{subject}: {change['action']}, with its main settings as they were"}
    sides = {side: change[side] or "" for side in ("before", "after")}
    return sides | {"before_header": subject, "after_header": subject}
