"""The last stage of a plan, once all of it is placed."""

from vnpu.allocation import cards
from vnpu.planner._draft import Draft
from vnpu.sched.allowances import Node, broken_promises
from vnpu.types.errors import BadInput
from vnpu.types.records import Setup, Vm


def check_vnpus(draft: Draft) -> None:
    """Whether their slices fit, and can work under their policies. A user's own policy is judged by its card."""
    cards.check_vnpus(draft)
    chosen = {setup.name: setup.value for setup in draft.records(Setup)}
    for card in (card for card in draft.cards() if not card.offers):
        nodes = map(Node.of, draft.slices_on(card))
        for problem in broken_promises(nodes, chosen.get(card.policy_switch, str(card.policy))).values():
            raise BadInput(problem)


def finish(draft: Draft) -> None:
    check_vnpus(draft)
    if draft.records(Vm):
        from vnpu.planner.domain_config import configure_vms

        configure_vms(draft)
