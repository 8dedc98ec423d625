"""Whether each slice of a vNPU can work under the policy that it is under."""

from vnpu.model.errors import BadInput
from vnpu.model.records import Card, Setup, Slice
from vnpu.planner.draft import Draft
from vnpu.sched.allowances import Node, families, terms_of
from vnpu.sched.policies import POLICIES


def check_policies(draft: Draft) -> None:
    """A user's own policy is judged by its card, which is what runs it."""
    nodes: dict[str, list[Node]] = {}
    for granted in draft.records(Slice):
        nodes.setdefault(granted.card, []).append(Node.of(granted))
    for card in filter(None, map(draft.card, nodes)):
        for _, policy, siblings in families(nodes[card.name], _policy_of(draft, card)):
            if policy in POLICIES:
                for node, terms in zip(siblings, terms_of(policy, siblings, None), strict=True):
                    _check(node, policy, is_starved=terms is not None and not terms.weight)


def _policy_of(draft: Draft, card: Card) -> str:
    """Empty for a real card."""
    chosen = [setup.value for setup in draft.records(Setup) if setup.name == card.policy_switch]
    return next(iter(chosen), card.policy or "")


def _check(node: Node, policy: str, is_starved: bool) -> None:
    if is_starved:
        raise BadInput(
            f"Under the {policy} policy, the slice '{node.name}' would never run, since its share is 0. "
            "Give it a share, or use the hybrid policy."
        )
    if policy == "hybrid" and node.priority == "high":
        raise BadInput(
            f"The hybrid policy has no high priority, and the slice '{node.name}' asks for it. "
            "Make its priority normal, or use another policy."
        )
