"""A card on a simulated clock: the real policies and turns, with workers that are only numbers."""

from vnpu.sched.allowances import Node, allowances
from vnpu.sched.turns import Turns


def node(name, percent, parent=None, **more):
    return Node(name, parent, round(percent * 10), 1, **more)


class SimulatedCard:
    """`work` is the seconds that each worker still has to compute. Those in `silent` claim to be idle."""

    def __init__(self, policy, nodes, places=20, lateness=0.0, call=None):
        """With `call`, work comes in calls of that length, which cannot be interrupted. `stretch` lengthens some."""
        self.now, self.turns, self.lateness, self.call, self.places = 0.0, Turns(0.0), lateness, call, places
        self.work, self.silent, self.asleep, self.in_the_way = {}, set(), set(), set()
        self._launched, self.stretch = {}, {}
        self.configure(policy, nodes)
        self._running = set(self.leaves)

    def configure(self, policy, nodes):
        self.leaves = [item.name for item in nodes if not any(other.parent == item.name for other in nodes)]
        found = allowances(nodes, policy, self.places)
        for node in nodes:
            self.turns.put(node.name, node.parent, found[node.name])

    def keep_busy(self, names):
        self.work = dict.fromkeys(names, float("inf"))
        return self

    def run(self, seconds=20.0, until_done=None):
        """Each worker's percentage of the time."""
        started, total = self.now, dict.fromkeys(self.leaves, 0.0)
        while self.now < started + seconds - 1e-9 and (until_done is None or self.work[until_done] > 1e-9):
            for name, spent in self._step(started + seconds - self.now).items():
                total[name] += spent
        return {name: 100 * spent / (self.now - started) for name, spent in total.items()}

    def latency(self, name, seconds):
        """How long a call of that length takes from now."""
        started, self.work[name] = self.now, seconds
        self.run(100, until_done=name)
        return self.now - started

    def _step(self, longest):
        busy = {name for name, left in self.work.items() if left > 1e-9}
        self._launched = {name: left for name, left in self._launched.items() if name in busy}
        for name in self._running:  # A worker that is stopped can say nothing.
            self.turns.report(name, name in busy - self.silent, name in self._launched)
        decision = self.turns.decide()
        self.in_the_way |= decision.in_the_way
        self._running, unheard = decision.running, decision.running - self._running
        if any(self.turns.accounts[name].has_work != (name in busy - self.silent) for name in unheard):
            return {}
        working = decision.running & busy - self.asleep
        if self.call:
            assert set(self._launched) <= decision.running, "a launched call was stopped"
            self._launched = {name: self._launched.get(name, self.call * self.stretch.get(name, 1)) for name in working}
            for name in working:
                self.turns.report(name, name not in self.silent, launched=True)
        ends = [left * len(working) for name in working for left in (self.work[name], self._launched.get(name, 1e9))]
        pause = min(max(decision.pause, 1e-4) + self.lateness, longest, *ends)
        used = {name: pause / len(working) for name in working}
        self.work = {name: left - used.get(name, 0) for name, left in self.work.items()}
        self._launched = {name: left - used[name] for name, left in self._launched.items() if left - used[name] > 1e-9}
        self.now += pause
        self.turns.settle(self.now, used)
        return used
