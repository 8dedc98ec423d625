"""The managed host's `vnpu` command, and the options that say how to reach it."""

import contextlib
import json
import re
import tempfile
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ansible.module_utils.basic import AnsibleModule

NOT_FOUND, NOT_READY = 3, 5
COMMON_OPTIONS = {
    "executable": {"type": "path", "default": "vnpu"},
    "state_dir": {"type": "path"},
    "uri": {"type": "str"},
    "settings": {"type": "path"},
    "sysfs_root": {"type": "path"},
}
STATE = {"type": "str", "choices": ["present", "absent"], "default": "present"}
_FLAGS = {"state_dir": "--state-dir", "uri": "--connect", "settings": "--settings", "sysfs_root": "--sysfs-root"}
# A line of generated JSON means nothing to whoever wrote the task.
_PLACE_IN_GENERATED_SPEC = re.compile(r"^/dev/(stdin|fd/\d+), line \d+: ")
_FOLDER_OF_STDIN = re.compile(r"/proc/\d+/fd/")
# To YAML, 0000:03:00.0 is a number in base 60, and reaches the module as 180.0.
_ADDRESS_AS_NUMBER = re.compile(r"no card '\d+\.[0-7]'")


def given(values: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: values[key] for key in keys if values[key] is not None}


class Vnpu:
    """Each method fails the task with vnpu's message, unless the exit status is among those `tolerated`."""

    def __init__(self, module: AnsibleModule) -> None:
        self._module = module
        # sudo's PATH lacks /usr/local/bin on some systems.
        program = module.params["executable"]
        self._command = [program if "/" in program else module.get_bin_path(program, opt_dirs=["/usr/local/bin"])]
        if self._command == [None]:
            module.fail_json(msg=f"There is no '{program}' here. Apply the role vnpu_host, or set `executable`.")
        self._command += [f"{_FLAGS[key]}={value}" for key, value in given(module.params, *_FLAGS).items()]

    def version(self) -> str:
        return self._run(["--version"]).split()[-1]

    def ask(self, command: str, *options: str, subject: str | Sequence[str] = (), **how: Any) -> Any:
        """What the command prints as JSON, or None if it failed in a tolerated way and printed nothing."""
        subjects = [subject] if isinstance(subject, str) else subject
        printed = self._run([command, "--json", *options, *["--"] * bool(subjects), *subjects], **how)
        try:
            return json.loads(printed) if printed or not how.get("tolerated") else None
        except ValueError:
            return self._module.fail_json(msg=f"{self._command[0]} printed no JSON. Is it vnpu?", stdout=printed)

    def change(self, command: str, *options: str, **how: Any) -> Any:
        return self.ask(command, *options, *["--dry-run"] * self._module.check_mode, **how)

    def change_by_spec(self, command: str, spec: Mapping[str, Any], *options: str, folder: str | None = None) -> Any:
        """The spec may hold secrets, so it never has a name on disk. Its relative paths start from `folder`."""
        text = json.dumps(spec, default=str)
        if folder is None:
            return self.change(command, *options, subject="/dev/stdin", data=text)
        with contextlib.ExitStack() as stack:
            try:
                # The kernel still says which folder a nameless file is in, and vnpu starts from that.
                file = stack.enter_context(tempfile.TemporaryFile(dir=folder, buffering=0))
                file.write(text.encode())
            except OSError as error:
                self._module.fail_json(msg=f"Cannot use {folder} as `chdir`: {error.strerror}. Name a writable folder.")
            return self.change(command, *options, subject=f"/dev/fd/{file.fileno()}", pass_fds=[file.fileno()])

    def _run(self, arguments: list[str], tolerated: Collection[int] = (), **how: Any) -> str:
        command = [*self._command, *arguments]
        try:
            status, printed, errors = self._module.run_command(
                command, expand_user_and_vars=False, handle_exceptions=False, **how
            )
        except OSError as error:
            self._module.fail_json(msg=f"Cannot run {command[0]}: {error.strerror}. Check `executable`.")
        for warning in re.findall(r"^warning: (.*)", errors, re.MULTILINE):
            self._module.warn(warning)
        if status != 0 and not (status in tolerated and (printed or status == NOT_FOUND)):
            self._module.fail_json(msg=_message(errors) or f"{command[0]} ended with status {status}.", rc=status)
        return str(printed)


def _message(errors: str) -> str:
    message = re.split(r"^[Ee]rror: ", errors, maxsplit=1, flags=re.MULTILINE)[-1].strip()
    message, relative = _FOLDER_OF_STDIN.subn("./", _PLACE_IN_GENERATED_SPEC.sub("", message))
    if relative:
        return f"{message} A task has no folder: give an absolute path, or the spec module's `chdir`."
    if _ADDRESS_AS_NUMBER.search(message):
        return f"{message} If you wrote a PCI address, put it in quotes."
    return message
