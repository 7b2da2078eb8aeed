"""A request's tool calls and model calls: counting them, and refusing one too many."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from hopguard.core.budget import Activity, Budget, Purse, Usage
from hopguard.core.errors import Violation
from hopguard.core.paths import Repeats
from hopguard.core.policy import Policy
from hopguard.core.rulings import Rulings
from hopguard.core.tool_log import ToolLog, ToolRules, hash_of
from hopguard.core.turns import AgentTurn, ModelTurn
from hopguard.core.witness import Note, Witness


class Spending(Rulings):
    """The part of a ledger that holds calls to the budget and to ``max_tool_repeats``."""

    _loop_turn: ModelTurn | None = None  # the latest model call that was made in no agent
    witness: Witness | None = None  # takes the notes that `hopguard replay` reads
    total = 0  # hops so far, over all branches

    def __init__(self, policy: Policy) -> None:
        Rulings.__init__(self, policy)
        self.usage = Usage()
        self.tool_log = ToolLog()
        self._bind(policy.tool_rules, None if policy.budget is None else Purse(policy.budget))

    def _bind(self, rules: ToolRules, purse: Purse | None) -> None:
        self.tool_rules, self.purse = rules, purse
        self.watches_tools = bool(purse or rules.max_repeats or rules.inherited)
        self.counts_tools = self.watches_tools or self.witness is not None

    @property
    def compares_calls(self) -> bool:
        return self.witness is not None or self.tool_rules.max_repeats is not None

    @property
    def checks_budget(self) -> bool:
        return self.witness is not None or self.purse is not None

    def restrict(self, rules: ToolRules, budget: Budget | None) -> None:
        """Take on another process's options, where they are stricter."""
        purse = self.purse
        if budget is not None:
            purse = purse or Purse(budget)
            purse.tighten(budget)
        self._bind(self.tool_rules.stricter(rules), purse)

    def ask_tool(
        self,
        turn: AgentTurn | None,
        branch: Repeats,
        names: Sequence[str],
        arguments: Any,
        made_at: int | None,
        activity: Activity | None,
        picker: AgentTurn | None = None,
    ) -> list[Violation]:
        """Count a call towards a tool loop, even if it is then blocked, and check the budget.

        ``picker`` is the agent that would own this call, if any rule depended on its caller.
        """
        call = hash_of(names[0], arguments) if self.compares_calls else b""
        with self.lock:
            log, model_turn = self.tool_log, self._model_turn(turn)
            if (witness := self.witness) is not None:
                self._meter(check=True)
                note = witness.call(self.total, names, call, made_at, activity)
                note.update(witness.place(turn, model_turn, branch, names))
                if activity is None and turn is not None:
                    note.update(agent=turn.agent if turn.known else "", hop=turn.node.hop)
                if picker is not None and picker.known:
                    place = witness.place(picker, picker.model_turn, branch, names)
                    note["picker"] = {"agent": picker.agent, "hop": picker.node.hop, **place}
            loop = log.count(
                self.tool_rules, turn, model_turn, branch, names, call, made_at, activity
            )
            spent = self.purse.refusal("tool_calls") if self.purse else None
            return self._refuse([spent, loop], turn, names[0])

    def settle_tool(self, activity: Activity, *, progress: bool) -> None:
        """Note that a call has ended or, if ``progress`` is false, only passed work to an agent."""
        with self.lock:
            if self.witness is not None:
                self.witness.settled(activity, progress=progress)
            if (new := self.tool_log.unsettled) is not None and new.activity is activity:
                self.tool_log.settle(progress=progress)

    def delegated(self, caller: AgentTurn, runs_in: int) -> None:
        """Note that an agent started in task or thread ``runs_in``, so inside any tool there."""
        if self.witness is not None:
            with self.lock:
                self.witness.delegated(caller, runs_in)
        tool = new.activity if (new := self.tool_log.unsettled) else None
        if tool is not None and tool.turn is caller and tool.runs_in == runs_in:
            self.settle_tool(tool, progress=False)

    def start_tool(self, turn: AgentTurn | None, names: Sequence[str]) -> list[Violation]:
        """Start a call that the gate has allowed, unless the budget has run out meanwhile."""
        observing, violations = self.policy.mode == "observe", []
        if self.purse is not None and (spent := self.purse.spend("tool_calls", anyway=observing)):
            violations = self._refuse([spent], turn, names[0])
            if not observing:
                return violations
        self.tool_log.started.update(names)
        self.usage.tool_calls += 1
        self._meter()
        if turn is not None:
            turn.tool_calls += 1
        return violations

    def note_again(self, names: Sequence[str], first_start: Sequence[str]) -> Note | None:
        """Return the witness's note on a call that an earlier gate has already counted."""
        if self.witness is None:
            return None
        with self.lock:
            self._meter()
            return {**self.witness.step(self.total), "again": [list(names), list(first_start)]}

    def start_counted_tool(self, names: Sequence[str]) -> None:
        """The gate has let a call through that an earlier gate has counted."""
        self.tool_log.started.update(names)

    def finish_tool(self, names: Sequence[str]) -> None:
        """A call has ended with no error."""
        self.tool_log.ran.update(names)

    def take_back_tool(self, turn: AgentTurn | None, activity: Activity | None) -> None:
        """Uncount a paused call, which will be counted again when it starts over."""
        self.add_usage(Usage(tool_calls=-1))
        with self.lock:
            if turn is not None:
                turn.tool_calls -= 1
            if activity is not None and activity.counted is not None:
                counts, key = activity.counted
                counts.add(key, -min(counts.count(key), 1))

    def has_started(self, name: str) -> bool:
        return name in self.tool_log.started

    def start_model(self, turn: AgentTurn | None) -> list[Violation]:
        """Count a model call that is about to start, unless the budget refuses it."""
        self._meter(check=True, model=True)
        observing, violations = self.policy.mode == "observe", []
        if self.purse is not None and (spent := self.purse.spend("model_calls", anyway=observing)):
            violations = self._refuse([spent], turn)
            if not observing:
                return violations
        with self.lock:
            self.usage.model_calls += 1
            self._meter()
            if turn is not None:
                turn.model_turn = ModelTurn(turn.model_turn)
        return violations

    def skip_model(self, turn: AgentTurn) -> None:
        """Start a model turn but count no call: something has answered in the model's place."""
        with self.lock:
            turn.model_turn = ModelTurn(turn.model_turn)
            turn.model_turn.number -= 1

    def model_called(self, turn: AgentTurn | None, branch: Repeats) -> None:
        """Count a model call that the app has already made, on ``branch``."""
        self.add_usage(Usage(model_calls=1))
        with self.lock:
            if turn is None:
                self._loop_turn = ModelTurn(None, branch)
            else:
                turn.model_turn = ModelTurn(turn.model_turn, branch)

    def finish_model(self, turn: AgentTurn | None, tokens: int, asked: Sequence[str] = ()) -> None:
        self.add_usage(Usage(tokens=tokens))
        if turn is not None and turn.model_turn is not None:
            turn.model_turn.tokens += tokens
            turn.model_turn.asked = asked

    def add_usage(self, usage: Usage) -> None:
        with self.lock:
            self.usage.add(usage)
            self._meter()
        if self.purse is not None:
            self.purse.add(usage)

    def check_budget(self, turn: AgentTurn | None) -> list[Violation]:
        """Refuse to go on once the time, the tokens or the model calls are over their budget."""
        self._meter(check=True)
        return self._refuse([self.purse.refusal(None) if self.purse else None], turn)

    def _meter(self, *, check: bool = False, model: bool = False) -> None:
        """Show the witness what has been spent, and that a budget would be checked here."""
        if self.witness is not None:
            with self.lock:
                self.witness.count(self.usage)
                if check:
                    self.witness.meter.check(model=model)

    def _model_turn(self, turn: AgentTurn | None) -> ModelTurn | None:
        return self._loop_turn if turn is None else turn.model_turn

    def _refuse(
        self, found: Iterable[Violation | None], turn: AgentTurn | None, tool: str | None = None
    ) -> list[Violation]:
        violations = [violation for violation in found if violation is not None]
        if not violations:
            return violations
        for violation in violations:
            violation.tool = tool
        self._correct(violations, self._model_turn(turn))
        agent, node = (turn.agent, turn.node) if turn else (None, None)
        return self.record(violations, agent, None, node)
