"""Whether each slice of a vNPU can work under the policy that it is under."""

from vnpu.model.errors import BadInput
from vnpu.model.records import Card, Setup, Slice
from vnpu.planner.draft import Draft
from vnpu.sched.allowances import Node, broken_promises


def check_policies(draft: Draft) -> None:
    """A user's own policy is judged by its card, which is what runs it."""
    nodes: dict[str, list[Node]] = {}
    for granted in draft.records(Slice):
        nodes.setdefault(granted.card, []).append(Node.of(granted))
    for card in filter(None, map(draft.card, nodes)):
        for problem in broken_promises(nodes[card.name], _policy_of(draft, card)).values():
            raise BadInput(problem)


def _policy_of(draft: Draft, card: Card) -> str:
    """Empty for a real card."""
    chosen = [setup.value for setup in draft.records(Setup) if setup.name == card.policy_switch]
    return next(iter(chosen), card.policy or "")
