"""The path of agents that have held control, as a linked list that branches share."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

SHOWN = 20  # the most names of a path that a message or a span shows


class PathNode:
    """One agent on a path, with a link to the one before it."""

    __slots__ = ("_shown", "_tail", "agent", "depth", "edges", "hop", "previous")

    def __init__(
        self, agent: str, previous: PathNode | None = None, edge: int = 0, fixed: bool = False
    ) -> None:
        self.agent = agent
        self.previous = previous
        self._tail: tuple[str, ...] = ()
        self._shown = ""
        self.hop: int = previous.hop + 1 if previous else 0
        # What counts against max_hops: the hops that the app's author did not fix.
        self.depth: int = previous.depth + (not fixed) if previous else 0
        # One bit for each sender-to-receiver edge so far, so that finding a repeat takes no walk.
        self.edges: int = previous.edges | edge if previous else 0

    def names(self, last: int | None = None) -> tuple[str, ...]:
        found: list[str] = []
        node: PathNode | None = self
        while node is not None and len(found) != last:
            found.append(node.agent)
            node = node.previous
        return tuple(reversed(found))

    def find(self, agent: str) -> PathNode | None:
        node: PathNode | None = self
        while node is not None and node.agent != agent:
            node = node.previous
        return node

    def show(self) -> str:
        if not self._shown:
            before = self.previous._tail if self.previous else ()
            self._tail = (*before[1 - SHOWN :], self.agent) if before else self.names(SHOWN)
            self._shown = " > ".join(self._tail)
        return self._shown


class Repeats:
    """How often each message has been repeated on a branch since progress, such as a tool call.

    Progress on this branch, an ancestor or a descendant resets the counts. A sibling's doesn't.
    """

    __slots__ = ("_below", "_calls", "_counts", "_here", "_parent", "_seen", "label")

    def __init__(self, parent: Repeats | None = None) -> None:
        self._parent = parent
        self._counts: dict[Hashable, int] = {}
        self._here = self._below = self._seen = 0
        self._calls: Repeats | None = None
        self.label = 0  # its number in the witness's notes

    @property
    def calls(self) -> Repeats:
        """The same count for this branch's tool calls, where only a new call is progress."""
        if self._calls is None:
            self._calls = Repeats(self._parent and self._parent.calls)
        return self._calls

    def lineage(self) -> Iterator[Repeats]:
        """This branch, and then each one that it was started from."""
        node: Repeats | None = self
        while node is not None:
            yield node
            node = node._parent

    def is_under(self, other: Repeats) -> bool:
        """Whether this branch is ``other``, or descends from it."""
        return other in self.lineage()

    def progressed(self) -> None:
        self._here += 1
        above = self._parent
        while above is not None:
            above._below += 1
            above = above._parent

    def count(self, key: Hashable) -> int:
        progress = self._below
        node: Repeats | None = self
        while node is not None:
            progress += node._here
            node = node._parent
        if progress != self._seen:
            self._seen = progress
            self._counts.clear()
        return self._counts.get(key, 0)

    def said(self) -> dict[Hashable, int]:
        return {key: count for key in list(self._counts) if (count := self.count(key))}

    @property
    def progress(self) -> int:
        """How often there has been progress on this branch or below it."""
        return self._here + self._below

    def raise_to(self, key: Hashable, count: int) -> None:
        self._counts[key] = max(self.count(key), count)

    def add(self, key: Hashable, amount: int) -> None:
        self._counts[key] = max(self.count(key) + amount, 0)
