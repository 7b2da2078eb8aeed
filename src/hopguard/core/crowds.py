"""An index of the handoffs that wait for one receiver, for when there is more than one."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from heapq import heappop, heappush

from hopguard.core.handoffs import fingerprint
from hopguard.core.phrases import TextIndex
from hopguard.core.turns import Branch, PendingHandoff

# A branch, and how many forks below it the sender is.
Place = tuple[Branch | None, int]
ANYWHERE: Place = (None, 0)
# At each place, handoffs are grouped by their task, and under the three names below. At `ANYWHERE`
# they are also grouped by sender.
ALL = 0
RESERVED = 1  # may be out of date until `release` checks again
FREE = 2


class Group:
    """Handoffs that share a place and a task, sender or state, keyed by their order of arrival."""

    __slots__ = ("_numbers", "_unmarked", "contents", "members")

    def __init__(self) -> None:
        self.members: dict[int, PendingHandoff] = {}
        self.contents: Counter[bytes | None] = Counter()
        self._unmarked: set[PendingHandoff] = set()
        self._numbers: list[int] = []  # a heap; removed handoffs are dropped from it lazily

    def add(self, pending: PendingHandoff) -> None:
        self.members[pending.number] = pending
        self.contents[pending.content] += 1
        self._unmarked.add(pending)
        heappush(self._numbers, pending.number)

    def remove(self, pending: PendingHandoff) -> None:
        del self.members[pending.number]
        self.contents[pending.content] -= 1
        if not self.contents[pending.content]:
            del self.contents[pending.content]
        self._unmarked.discard(pending)

    def oldest(self) -> PendingHandoff:
        while self._numbers[0] not in self.members:
            heappop(self._numbers)
        return self.members[self._numbers[0]]

    def mark_unclear(self) -> None:
        while self._unmarked:
            self._unmarked.pop().unclear = True


class Crowd:
    """Takes the place of a list of handoffs, and groups them by sender, place and task."""

    def __init__(self, handoffs: Iterable[PendingHandoff]) -> None:
        self.tasks = TextIndex()
        # The places in use: for each branch, how many forks down there are senders.
        self.below: dict[Branch | None, set[int]] = defaultdict(set)
        self.groups: dict[tuple[Place, Hashable], Group] = {}
        self._count = itertools.count()
        # Each handoff's groups, oldest handoff first.
        self._keys: dict[PendingHandoff, set[tuple[Place, Hashable]]] = {}
        self._new: set[PendingHandoff] = set()  # so far filed only on their own branch
        for pending in handoffs:
            self.append(pending)

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[PendingHandoff]:
        return iter(self._keys)

    def __contains__(self, pending: object) -> bool:
        return pending in self._keys

    def append(self, pending: PendingHandoff) -> None:
        pending.content = fingerprint([pending.sender.agent, *pending.message[:3]])
        pending.number = next(self._count)
        self._keys[pending] = set()
        self._new.add(pending)
        self.tasks.add(pending.message.task)
        self._join(pending, ANYWHERE, pending.sender)
        self._file(pending, (pending.sender.position.branch, 0))

    def remove(self, pending: PendingHandoff) -> None:
        for place, name in list(self._keys[pending]):
            self._leave(pending, place, name)
        del self._keys[pending]
        self._new.discard(pending)
        self.tasks.remove(pending.message.task)

    def file_above(self) -> None:
        """File the new handoffs under the branches above their own, so other branches find them.

        This is put off until it is needed, since most handoffs are taken on their own branch.
        """
        while self._new:
            pending = self._new.pop()
            _, *above = pending.sender.position.branch.lineage()
            for place in (*zip(above, itertools.count(1)), ANYWHERE):
                self._file(pending, place)
                self._join(pending, place, RESERVED if pending.is_reserved() else FREE)

    def release(self, place: Place) -> None:
        """Free the handoffs whose branch has ended."""
        if reserved := self.groups.get((place, RESERVED)):
            for pending in [one for one in reserved.members.values() if not one.is_reserved()]:
                self._leave(pending, place, RESERVED)
                self._join(pending, place, FREE)

    def _file(self, pending: PendingHandoff, place: Place) -> None:
        self.below[place[0]].add(place[1])
        self._join(pending, place, ALL)
        if pending.message.task:
            self._join(pending, place, pending.message.task)

    def _join(self, pending: PendingHandoff, place: Place, name: Hashable) -> None:
        if (place, name) not in self.groups:
            self.groups[place, name] = Group()
        self.groups[place, name].add(pending)
        self._keys[pending].add((place, name))

    def _leave(self, pending: PendingHandoff, place: Place, name: Hashable) -> None:
        self._keys[pending].remove((place, name))
        group = self.groups[place, name]
        group.remove(pending)
        if not group.members:
            del self.groups[place, name]
            if name == ALL:
                branch, down = place
                self.below[branch].remove(down)
                if not self.below[branch]:
                    del self.below[branch]
