"""A ledger that is fed recorded steps. It runs the same checks as the live ledger."""

from __future__ import annotations

from hopguard.cli._replay.notes import StepNote
from hopguard.core import hops
from hopguard.core.budget import Purse, Usage
from hopguard.core.constraints import ConstraintSet
from hopguard.core.errors import Violation
from hopguard.core.ledger import Ledger
from hopguard.core.options import NO_RULES
from hopguard.core.paths import PathNode, Repeats
from hopguard.core.policy import Policy
from hopguard.core.turns import (
    NO_MESSAGE,
    AgentStart,
    AgentTurn,
    Branch,
    CallPosition,
    Hop,
    Kind,
    ModelTurn,
)
from hopguard.telemetry._chains.chain import Step

_SAID = "said"  # stands for a sender's words, of which the traces have only a count


class _StillPurse(Purse):
    """A purse whose clock shows the recorded time."""

    elapsed = 0.0

    def seconds(self) -> float:
        return self.elapsed


class ReplayLedger(Ledger):
    def __init__(self, policy: Policy) -> None:
        Ledger.__init__(self, policy, "")
        self._purse = None if policy.budget is None else _StillPurse(policy.budget)
        self._bind(policy.tool_rules, self._purse)

    def stand_at(self, total: int, spent: Usage, seconds: float) -> list[Violation]:
        """Take on what the recording had used at some point, and check the budget there."""
        self.total = total
        if self._purse is None:
            return []
        self._purse.spent, self._purse.elapsed = spent, seconds
        return self.check_budget(None)

    def judge_by(self, constraints: ConstraintSet) -> None:
        """Apply only these of the policy's constraints: the traces can't decide the others."""
        self.constraints = constraints

    def asked_by(self, turn: AgentTurn | None, model_turn: ModelTurn | None) -> None:
        """Say which call of a model asked for the next step."""
        if turn is None:
            self._loop_turn = model_turn
        else:
            turn.model_turn = model_turn

    def enter(self, agent: str, exists: bool) -> tuple[AgentTurn, list[Violation]]:
        start = AgentStart()
        start.exists = exists
        turn, _, violations = self.arrive(agent, CallPosition(Branch(Repeats())), start)
        return turn, violations

    def find(self, path: list[str], hop: int, depth: int) -> AgentTurn:
        """Make a stand-in turn for an agent, where the spans don't show how it got control."""
        node = self.retrace(path, 0)
        node.hop, node.depth = hop, depth
        return AgentTurn(node, CallPosition(self.root), self.constraints, Repeats(), NO_RULES)

    def retake(
        self, sender: AgentTurn, step: Step, note: StepNote | None, counts: bool
    ) -> tuple[AgentTurn, list[Violation]]:
        """Check a recorded hop, and return its receiver's turn."""
        kind: Kind = "delegation" if step.delegation else "transfer"
        node = self.extend(sender.node, step.name, step.fixed)
        hop = Hop(sender, node, kind, NO_MESSAGE, Repeats(), step.fixed)
        if note is None:
            unknown = "app" if step.violation == "unknown_receiver" else None
            times, picked = 0, not step.fixed
        else:
            unknown, times, picked = note.unknown, note.times, note.picked
        hop.repeats.raise_to((sender.agent, step.name, _SAID), times - 1)
        reachable = {None: (step.name,), "app": (), "guard": None}[unknown]
        violations = self._take(hop, _SAID if times else None, reachable, False, picked, counts)
        position = CallPosition(sender.body) if step.delegation else sender.onward()
        return self.receive(hop, position, NO_RULES), violations

    def check_totals(self, request: Step) -> list[Violation]:
        """Check the hops of the whole request, which may include some that have no span here."""
        if limit := self.limits.exceeded(request.depth, request.hops):
            first, *others = request.path.split(" > ")
            node = PathNode(first)
            for agent in others:
                node = self.extend(node, agent)
            sender = node.previous.agent if node.previous else None
            return self.record([hops.over_limit(sender, node, limit, False)], None, None, node)
        return []

    def check_calls(self, model_calls: int, tool_calls: int) -> list[Violation]:
        """Check the request's total calls against the budget, as its last call would have."""
        if self._purse is None:
            return []
        self._purse.spent, self._purse.elapsed = Usage(model_calls, tool_calls - 1), 0
        return self.record(filter(None, [self._purse.refusal("tool_calls")]), None, None, None)
