"""Picking the waiting handoff that a starting agent takes."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator

from hopguard.core.crowds import ALL, ANYWHERE, FREE, Crowd, Group, Place
from hopguard.core.turns import AgentStart, Branch, CallPosition, PendingHandoff, Waiting
from hopguard.core.verbatim import find


def choose(
    waiting: Waiting, agent: str, position: CallPosition, start: AgentStart
) -> PendingHandoff | None:
    """Pick the handoff that ``agent`` takes, among those that name it or name nobody."""
    handoffs = waiting.get(agent, ())
    if None in waiting:
        # If some name the agent and some name nobody, skip the shortcut for a single handoff.
        handoffs = () if handoffs else waiting[None]
    elif not handoffs:
        return None
    if len(handoffs) == 1:
        (only,) = handoffs
        if only.sender.position.branch is position.branch and only.receiver is not None:
            return only  # as in any plain loop
        if position.explicit:
            return only if only.sender is position.tip.turn else None
        return None if _spoken_for(only, position.branch, start) else only
    crowds = [_crowd(waiting, receiver) for receiver in (agent, None) if receiver in waiting]
    if position.explicit:
        groups = _groups(crowds, ANYWHERE, [position.tip.turn])
        return groups[0].oldest() if groups else None
    groups = _best(crowds, position.branch, start)
    return _take_from(groups) if groups else None


def _spoken_for(pending: PendingHandoff, branch: Branch, start: AgentStart) -> bool:
    """Whether a handoff is reserved for another branch, and its task isn't in this call's text."""
    if not pending.is_reserved() or pending.sender.position.branch in branch.lineage():
        return False
    texts = start.told()
    return any(texts) and not any(_holds(text, pending.message.task) for text in texts)


def _best(crowds: list[Crowd], branch: Branch, start: AgentStart) -> list[Group]:
    """Return the nearest handoffs that this call may take.

    At each distance, prefer a task that equals the call's text, then a task that the text contains,
    and then any handoff that isn't reserved for another branch.
    """
    texts = {text for text in start.told() if text and isinstance(text, str)}
    held: set[str] | None = None
    for place in _places(crowds, branch):
        if not _groups(crowds, place, [ALL]):
            continue
        if groups := _groups(crowds, place, texts):
            return groups
        held = _tasks_in(texts, crowds) if held is None else held
        if groups := _groups(crowds, place, held):
            return groups
        if not texts or (place is not ANYWHERE and place[1] == 0):  # reservations don't apply
            return _groups(crowds, place, [ALL])
        for crowd in crowds:
            crowd.release(place)
        if groups := _groups(crowds, place, [FREE]):
            return groups
    return []


def _places(crowds: list[Crowd], branch: Branch) -> Iterator[Place]:
    """Yield places, nearest first: by forks up to a common branch, then down to the sender."""
    yield branch, 0
    for crowd in crowds:
        crowd.file_above()
    for above in branch.lineage():
        for down in sorted({down for crowd in crowds for down in crowd.below.get(above, ())}):
            yield above, down
    yield ANYWHERE


def _take_from(groups: list[Group]) -> PendingHandoff:
    """Take the oldest handoff, preferring one that names its receiver.

    If the candidates' messages differ, the choice is a guess, so all are marked as unclear.
    """
    first = min((group.oldest() for group in groups), key=lambda p: (p.receiver is None, p.number))
    count = sum(len(group.members) for group in groups)
    alike = sum(group.contents[first.content] for group in groups) if first.content else 1
    if alike < count:
        for group in groups:
            group.mark_unclear()
    return first


def _crowd(waiting: Waiting, receiver: str | None) -> Crowd:
    handoffs = waiting[receiver]
    if not isinstance(handoffs, Crowd):
        handoffs = waiting[receiver] = Crowd(handoffs)
    return handoffs


def _groups(crowds: list[Crowd], place: Place, names: Iterable[Hashable]) -> list[Group]:
    found = (crowd.groups.get((place, name)) for name in names for crowd in crowds)
    return [group for group in found if group]


def _tasks_in(texts: Iterable[str], crowds: list[Crowd]) -> set[str]:
    pairs = ((text, task) for text in texts for c in crowds for task in c.tasks.candidates(text))
    return {task for text, task in pairs if _holds(text, task)}


def _holds(text: str, task: str) -> bool:
    return task in text and find(task, text) >= 0
