"""Whether a vNPU's slices fit it."""

from vnpu.model.errors import DoesNotFit
from vnpu.model.records import Grant, Slice, describe, key_of
from vnpu.model.units import format_size
from vnpu.planner.draft import Draft
from vnpu.planner.free import Free


def check_capacity(draft: Draft) -> None:
    """Every card and slice must hold its children. Judging them last lets two slices swap shares."""
    slices = {granted.name: granted for granted in draft.records(Slice)}
    families: dict[tuple[str, str | None], list[Slice]] = {}
    for granted in slices.values():
        families.setdefault((granted.card, granted.parent), []).append(granted)
    for (name, parent), children in families.items():
        card = draft.card(name)
        if card is None or card.offers or (parent and parent not in slices):
            continue  # Gone from the bus or being deleted, which is reported elsewhere; or real, and judged already.
        source = describe(key_of("slice", parent) if parent else key_of("card", name))
        _check_family(draft, source, slices[parent].grant.memory if parent else card.memory, children)
        if draft.count_on(card) > card.max_instances:
            raise DoesNotFit(
                f"The card '{name}' would have {draft.count_on(card)} slices, and allows {card.max_instances}. "
                "Delete a slice, or on an emulated card raise --max-instances."
            )


def refusal(name: str, grant: Grant, source: str, free: Free) -> DoesNotFit:
    needed, left = free.against(grant)
    return DoesNotFit(
        f"The slice '{name}' needs {needed}, and the {source} has {left} free. Ask for less, or delete a slice."
    )


def _check_family(draft: Draft, source: str, memory: int, children: list[Slice]) -> None:
    def is_kept(child: Slice) -> bool:
        old = draft.host.resources.get(key_of("slice", child.name))
        return old is not None and isinstance(old.record, Slice) and old.record.grant == child.grant

    kept = [child.grant for child in children if is_kept(child)]
    if (held := sum(grant.memory for grant in kept)) > memory:
        raise DoesNotFit(
            f"The slices of the {source} hold {format_size(held)}, which is more than {format_size(memory)}. "
            "Delete a slice first."
        )
    free = Free.left_of(memory, kept)
    for child in children:
        if not is_kept(child):
            if not free.covers(child.grant):
                raise refusal(child.name, child.grant, source, free)
            free = free.less(child.grant)
