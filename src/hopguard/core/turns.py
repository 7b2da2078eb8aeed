"""What the ledger keeps track of: branches, the positions of calls on them, turns and hops."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from hopguard.core.constraints import ConstraintSet
from hopguard.core.errors import Violation
from hopguard.core.options import NO_RULES, AgentRules
from hopguard.core.paths import PathNode, Repeats
from hopguard.core.records import HandoffPackage

Kind = Literal["transfer", "delegation"]
_order = itertools.count()


class HandoffMessage(NamedTuple):
    """What a sender says to its receiver."""

    reason: str = ""
    task: str = ""
    context: Any = None
    input: Any = None
    violation: Violation | None = None
    stand_in: str = ""  # stands for the user's words, in a request that has none


NO_MESSAGE = HandoffMessage()


class BranchTip:
    """Where a branch stood: after ``turn``. ``next`` is where it moved from there."""

    __slots__ = ("next", "turn")

    def __init__(self, turn: AgentTurn | None) -> None:
        self.turn = turn
        self.next: BranchTip | None = None


_NOWHERE = BranchTip(None)


class BranchWork(Protocol):
    def done(self) -> bool: ...


class Branch:
    """One line of calls: the user's loop, a task, a pool submission or an agent's body."""

    __slots__ = ("lead", "parent", "repeats", "tip", "within", "work")

    def __init__(
        self,
        repeats: Repeats,
        within: AgentTurn | None = None,
        after: AgentTurn | None = None,
        parent: Branch | None = None,
    ) -> None:
        self.repeats = repeats
        self.within = within  # the agent whose calls these are; None in the user's own loop
        self.parent = parent
        self.tip = BranchTip(after)
        self.lead: CallPosition | None = None  # the earliest of the calls now running on it
        self.work: BranchWork | None = None  # the task or pool job that runs it, if known

    def fork(self, after: AgentTurn | None) -> Branch:
        return Branch(Repeats(self.repeats), self.within, after, self)

    def lineage(self) -> Iterator[Branch]:
        """This branch, and then each one that it was forked from."""
        branch: Branch | None = self
        while branch is not None:
            yield branch
            branch = branch.parent

    def move(self, turn: AgentTurn) -> None:
        self.tip.next = self.tip = BranchTip(turn)
        self.repeats = turn.repeats
        self.lead = None


class CallPosition:
    """Where a call was made. It is taken at the call, which for a coroutine is before it runs."""

    __slots__ = ("branch", "explicit", "order", "tip")

    def __init__(self, branch: Branch, tip: BranchTip | None = None) -> None:
        self.branch = branch
        self.tip = tip or branch.tip
        self.explicit = tip is not None  # the caller knows just which turn this one follows
        self.order = next(_order)

    def is_first(self) -> bool:
        """Whether this is the earliest of the calls that overlap on its branch."""
        lead = self.branch.lead
        return self.tip is self.branch.tip and (lead is None or self.order <= lead.order)


class AgentStart:
    """What a caller knows of an agent's start. The texts are worked out only if they are needed."""

    own = NO_RULES
    task = ""
    stand_in = ""  # stands for the user's words, in a request that has none
    exists = False  # a framework vouches for the name
    receivers: Collection[str] = ()  # the other agents that its sender could have picked
    fixed = False  # the app's author wired this step in; no agent chose it
    picked: bool | None = None  # whether a model asked for it; None means only if a delegation
    resumes = False  # it follows a pause, so it may be a receiver even as this run's first agent

    def told(self) -> Sequence[str]:
        """The texts that it was called with, to tell waiting handoffs apart."""
        return ()

    def said(self) -> Any:
        """What the call says, for the repeat count. ``None`` if that isn't known."""


class Hop:
    """Control passing from ``sender`` to an agent. Until that agent starts, it waits."""

    __slots__ = (
        "fixed",
        "kind",
        "known",
        "message",
        "node",
        "note",
        "ping_pong",
        "repeats",
        "said",
        "sender",
        "violations",
    )

    def __init__(
        self,
        sender: AgentTurn,
        node: PathNode,
        kind: Kind,
        message: HandoffMessage,
        repeats: Repeats,
        fixed: bool,
    ) -> None:
        self.sender = sender
        self.node = node
        self.kind = kind
        self.message = message
        self.repeats = repeats
        self.fixed = fixed
        self.known = True
        self.ping_pong = False
        self.said: Hashable | None = None  # the key that this hop counted in `repeats`
        self.violations: list[Violation] = []
        self.note: dict[str, Any] | None = None  # the witness's note on this hop


class PendingHandoff:
    """A returned handoff that waits for its receiver.

    It has no ``hop`` if it names nobody: the hop then counts when the next agent starts.
    """

    __slots__ = (
        "content",
        "hop",
        "message",
        "number",
        "receiver",
        "said",
        "sender",
        "unclear",
        "violations",
    )

    # Set when it joins a `Crowd`: its order of arrival there, and a hash of its message.
    number: int
    content: bytes | None

    def __init__(
        self, sender: AgentTurn, message: HandoffMessage, said: Hashable | None, hop: Hop | None
    ) -> None:
        self.sender = sender
        self.message = message
        self.said = said
        self.hop = hop
        self.receiver = hop.node.agent if hop else None
        # An agent had to guess among different handoffs, so this message may be the wrong one.
        self.unclear = False
        self.violations: Sequence[
            Violation
        ] = ()  # this side's findings, if it came from another process

    def is_reserved(self) -> bool:
        """Whether it names a task, and its sender's branch is still running and may take it."""
        work = self.sender.position.branch.work
        return work is not None and bool(self.message.task) and not work.done()


class Queue(Collection[PendingHandoff], Protocol):
    """The handoffs for one receiver, oldest first: a list, until `choose` needs an index."""

    def append(self, pending: PendingHandoff, /) -> None: ...

    def remove(self, pending: PendingHandoff, /) -> None: ...


Waiting = dict[str | None, Queue]


class ModelTurn:
    """One call of an agent's model, with all the tool calls and handoffs that it asks for."""

    __slots__ = ("asked", "branch", "calls", "corrected", "label", "number", "tokens")

    def __init__(self, before: ModelTurn | None, branch: Repeats | None = None) -> None:
        # Where the app called the model; None under an adapter, which uses the agent's branch.
        self.branch = branch
        self.number: int = before.number + 1 if before else 1
        self.tokens: int = before.tokens if before else 0  # the agent's running total
        self.asked: Sequence[str] = ()  # the tools that it named, in order
        self.calls: set[bytes] = set()  # the hashes of its tool calls counted so far
        self.corrected = False
        self.label = 0  # its number in the witness's notes


class AgentTurn:
    """One run of one agent."""

    __slots__ = (
        "__weakref__",
        "_body",
        "_onward",
        "agent",
        "can_be_told",
        "constraints",
        "ended",
        "first",
        "hop",
        "known",
        "made",
        "message",
        "model_turn",
        "node",
        "note",
        "own",
        "package",
        "picks",
        "position",
        "repeats",
        "sender",
        "tool_calls",
        "waiting",
    )

    def __init__(
        self,
        node: PathNode,
        position: CallPosition,
        constraints: ConstraintSet,
        repeats: Repeats,
        own: AgentRules,
    ) -> None:
        self.agent = node.agent
        self.node = node
        self.position = position
        self.constraints = constraints  # the constraints that it was given
        self.repeats = repeats
        self.own = own  # its decorator's options, which apply beside those declared for its name
        self.sender: str | None = None
        self.message = NO_MESSAGE
        self.hop: Hop | None = None
        self.first = False  # the request's first agent, which got the user's words directly
        self.known = True
        self.model_turn: ModelTurn | None = None  # the latest, where its model calls are reported
        self.tool_calls = 0
        self.picks: set[str] | None = None  # the tools that its result asks for, if that matters
        self.ended = False
        self.waiting: Waiting = {}  # handoffs returned by the agents that it calls
        self.made: list[Hop] | None = None  # its delegations that were counted towards repeats
        self.package: HandoffPackage | None = None  # made when it is first asked for
        self.note: dict[str, Any] | None = None  # the witness's note on this turn
        self.can_be_told = False  # enforcing would tell its model of a refused handoff
        self._body: Branch | None = None
        self._onward: tuple[Branch, BranchTip] | None = None

    @property
    def body(self) -> Branch:
        """The branch of the calls that this agent makes."""
        if self._body is None:
            self._body = Branch(self.repeats, self)
        return self._body

    def onward(self) -> CallPosition:
        """A position straight after this turn, for a caller that knows what follows what."""
        if self._onward is None:
            branch = Branch(self.repeats, self.position.branch.within, self)
            self._onward = branch, branch.tip
        return CallPosition(*self._onward)

    def forget(self) -> None:
        """Let go of what an ended turn no longer needs, or it would keep its whole chain alive."""
        self.hop = self.made = self.package = self._body = None
        self.position.tip = _NOWHERE

    def running(self) -> bool:
        """Whether this agent, or one that called it, has yet to end."""
        turn: AgentTurn | None = self
        while turn is not None and turn.ended:
            turn = turn.position.branch.within
        return turn is not None
