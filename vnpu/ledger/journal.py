"""Carrying out plans so that a crash at any point leaves all or nothing.

1. One transaction claims every resource and stores its steps.
2. Each step is stored as started, with the state that it replaces, and then done.
3. One transaction commits: new resources become ready, and marked ones become deleting.
4. The steps of those are undone, apart from what users have written to.

Before 3 a plan rolls back, and after it rolls forward. `_finish` does both, from the ledger alone.
"""

import functools
import logging
import os
import time
from collections.abc import Callable

from vnpu.ledger import plan_locks
from vnpu.ledger.store import Ledger
from vnpu.linux import signals
from vnpu.linux.threads import as_they_end
from vnpu.logs import writing
from vnpu.logs.events import EVENT, announce
from vnpu.types.errors import NotReady, VnpuError
from vnpu.types.plan import Plan, Resource, State, Step
from vnpu.types.records import RECORD_TYPES, describe

log = logging.getLogger(__name__)
_LONGEST_WAIT, _PAUSE = 3600, 0.02  # A first boot with user data can take most of an hour.


class Journal:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._state_folder = ledger.path.parent

    def carry_out(self, make_plan: Callable[[], Plan], wait: bool = True) -> Plan:
        """Plan under the global lock and act outside it. A failure is raised after the rollback.

        Without `wait`, the steps that only wait for a guest are passed over.
        """
        number = int.from_bytes(os.urandom(6))
        with plan_locks.hold(self._ledger.path.parent, number, wait=True):
            try:
                plan = self._claim(make_plan, number)
                self._advance(plan, wait)
                self._commit(plan, number)
            finally:
                with signals.deferred():
                    problems = self._finish(number)
        if problems:
            raise VnpuError(" ".join(problems))
        return plan

    def recover(self, without_libvirt: bool = False) -> None:
        """Finish every plan whose process has died, and no other. Those with a VM in them need libvirt."""
        resources = self._ledger.resources().values() if without_libvirt else ()
        for number in set(self._ledger.unfinished_plans()) - {r.plan for r in resources if r.record.kind == "vm"}:
            self._recover(number)

    def wait_for(self, resource: Resource) -> None:
        """Return once the plan that is changing a resource is finished, by its own process or by this one."""
        assert resource.plan is not None
        log.info("%s: waiting for another command", describe(resource.key))
        deadline = time.monotonic() + _LONGEST_WAIT
        while not self._recover(resource.plan):
            if time.monotonic() > deadline:
                raise NotReady(f"Another command is still changing the {describe(resource.key)}. End it, or wait.")
            time.sleep(_PAUSE)

    def do(self, key: str, step: Step, repair: bool = False) -> None:
        log.info("%s: %s", describe(key), step.summary)
        log.debug("%s: the action is %s", describe(key), step.action)
        writing.serving.set(self._state_folder)
        step.repair() if repair else step.do()

    def repeat(self, resource: Resource) -> None:
        """Do a ready resource's steps again, after a reboot or a crash has undone them."""
        started = self._ledger.started_steps(resource.key)
        if len(started) < len(resource.steps):
            return  # A delete has begun.
        try:
            for step in resource.steps:
                self.do(resource.key, step)
        finally:
            # No lock is held, so a delete may have passed us. If so, take back what we made.
            now = self._ledger.resources().get(resource.key)
            if now is None or now.state == State.DELETING:
                for number, replaced in started:
                    resource.steps[number].undo(replaced)

    def _claim(self, make_plan: Callable[[], Plan], number: int) -> Plan:
        with self._ledger.transaction():
            plan = make_plan()
            for resource in plan.create:
                self._ledger.begin_create(resource, number)
            for resource in plan.update:
                self._ledger.begin_update(resource, number)
            for resource in (*plan.delete, *plan.forget):
                self._ledger.set_state(resource.key, State.MARKED, number, resource.problem)
        return plan

    def _advance(self, plan: Plan, wait: bool) -> None:
        updated = {resource.key for resource in plan.update}
        waits: dict[str, Callable[[], None]] = {}

        def do(key: str, step: Step, repair: bool = False) -> None:
            if isinstance(step, plan.already_done):
                return
            if step.waits:
                waits[key] = functools.partial(self.do, key, step, repair)
            else:
                self.do(key, step, repair)

        for resource in self._in_order([*plan.update, *plan.create], updated):
            if resource.key in updated:
                changed = _differing(resource, self._ledger.previous(resource.key))
                drifted = {kind for drift in plan.drifts.get(resource.key, ()) for kind in drift.steps}
                for step in resource.steps:
                    if type(step) in drifted or step in changed:
                        do(resource.key, step, repair=type(step) in drifted)
                continue
            for number, step in enumerate(resource.steps):
                self._ledger.start_step(resource.key, number, step.observe())
                do(resource.key, step)
        if wait and waits:
            for count, (key, outcome) in enumerate(as_they_end(waits), 1):
                outcome()
                log.info("%s: ready (%d of %d)", describe(key), count, len(waits))

    def _commit(self, plan: Plan, number: int) -> None:
        with self._ledger.transaction():
            for resource in (*plan.create, *plan.update):
                self._ledger.set_state(resource.key, State.READY)
            for resource in plan.delete:
                self._ledger.set_state(resource.key, State.DELETING, number)
            for resource in plan.forget:
                self._ledger.remove(resource.key)
        for verb, resource in plan.changes:
            if verb != "delete":
                self._announce(resource, f"{verb}d")

    def _announce(self, resource: Resource, verb: str, level: int = EVENT) -> None:
        record = resource.record
        subject = {key: getattr(record, key) for key in ("card", "owner") if getattr(record, key, None)}
        events, message = writing.logger_for(self._state_folder, __name__), f"The {describe(resource.key)} was {verb}."
        announce(events, f"{record.kind}-{verb}", message, level=level, **subject, **{record.kind: record.name})

    def _recover(self, number: int) -> bool:
        """False while its own process is at work on it."""
        with plan_locks.hold(self._ledger.path.parent, number, wait=False) as abandoned:
            if abandoned:
                self._finish(number)
        return abandoned

    def _finish(self, number: int) -> list[str]:
        """Leave nothing of a plan unfinished. Returns a sentence for each resource quarantined."""
        problems = []
        resources = self._ledger.resources()
        stuck = [resource for resource in resources.values() if resource.state == State.QUARANTINED]
        own = [resource for resource in resources.values() if resource.plan == number]
        for resource in reversed(self._in_order(own, {r.key for r in own if r.state == State.UPDATING})):
            try:
                self._settle(resource, stuck)
            except (VnpuError, OSError) as error:
                stuck.append(resource)
                self._ledger.set_state(resource.key, State.QUARANTINED, problem=str(error))
                self._announce(resource, "quarantined", logging.ERROR)
                log.warning("Could not undo %s: %s", describe(resource.key), error)
                problems.append(f"The {describe(resource.key)} is quarantined; mend that and {resource.retry}.")
        return problems

    def _settle(self, resource: Resource, stuck: list[Resource]) -> None:
        if resource.state == State.MARKED:
            state = State.QUARANTINED if resource.problem else State.READY
            self._ledger.set_state(resource.key, state, problem=resource.problem)
        elif resource.state == State.UPDATING:
            for step in _differing(self._ledger.previous(resource.key), resource):
                self.do(resource.key, step)
            self._ledger.revert_update(resource.key)
        else:
            for user in stuck:
                if resource.key in user.needs:
                    raise VnpuError(f"The quarantined {describe(user.key)} may still be using it.")
            log.info("%s: removing", describe(resource.key))
            for number, replaced in self._ledger.started_steps(resource.key):
                step = resource.steps[number]
                step.delete(replaced) if resource.state == State.DELETING else step.undo(replaced)
                self._ledger.forget_step(resource.key, number)
            self._ledger.remove(resource.key)
            if resource.state == State.DELETING:
                self._announce(resource, "deleted")

    def _in_order(self, resources: list[Resource], updated: set[str]) -> list[Resource]:
        """Each kind before those that may need it. What an update lets go of changes only after that update."""
        kinds = list(RECORD_TYPES)
        changed = [resource for resource in resources if resource.key in updated]
        let_go = {key for new in changed for key in self._ledger.previous(new.key).needs if key not in new.needs}
        return sorted(resources, key=lambda resource: (resource.key in let_go, kinds.index(resource.record.kind)))


def _differing(wanted: Resource, other: Resource) -> list[Step]:
    return [step for step in wanted.steps if step not in other.steps]
