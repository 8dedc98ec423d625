"""An Ansible callback that prints each task's outcome as a line of JSON. It runs under Ansible's own Python."""

import json

from ansible.plugins.callback import CallbackBase


class CallbackModule(CallbackBase):
    CALLBACK_VERSION, CALLBACK_TYPE, CALLBACK_NAME = 2.0, "stdout", "outcomes"

    def v2_runner_on_ok(self, result):
        self._print(result, failed=False)

    def v2_runner_on_failed(self, result, ignore_errors=False):
        self._print(result, failed=True)

    def _print(self, result, failed):
        # Not `result.result`, which ansible-core has only from 2.19 on.
        own = {"task": result.task_name, "failed": failed, "changed": result.is_changed()}
        if result._result.get("diff"):
            # A copy, since Ansible turns its sides into text in place.
            own["shown"] = self._get_diff(json.loads(json.dumps(result._result["diff"])))
        print(json.dumps(dict(result._result) | own, default=str), flush=True)
