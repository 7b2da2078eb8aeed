"""Plays one recorded request to the ledger, step by step, until the run would go another way."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from hopguard import Guard
from hopguard.cli._replay import gaps
from hopguard.cli._replay.gaps import Decidable, Gap
from hopguard.cli._replay.ledger import ReplayLedger
from hopguard.cli._replay.notes import CallPlace, StepNote, read_arguments
from hopguard.cli._replay.recording import RecordedStep, Recording
from hopguard.core import gate
from hopguard.core.budget import Activity, Usage
from hopguard.core.errors import ConfigurationError, Violation
from hopguard.core.paths import Repeats
from hopguard.core.tool_log import now
from hopguard.core.turns import AgentTurn, ModelTurn

_Event = tuple[int, Callable[[], object]]


class Decision(NamedTuple):
    """One step that the policy refuses, or that an observed constraint marks."""

    rule: str
    outcome: str  # stopped, corrected, blocked or observed
    agent: str
    target: str  # the receiver or the tool
    constraints: tuple[str, ...]
    already: bool  # the recording went on past the same refusal, so nothing would change
    message: str

    @property
    def changes_the_run(self) -> bool:
        return self.outcome != "observed" and not self.already


class Replayed(NamedTuple):
    decisions: list[Decision]
    gaps: set[Gap]

    @property
    def changes_the_run(self) -> bool:
        return any(decision.changes_the_run for decision in self.decisions)


class Player:
    """Replays requests under the policy of one enforcing guard."""

    def __init__(self, guard: Guard) -> None:
        self.policy = guard._config.policy
        self.require_request = guard._config.require_request
        self.decidable = Decidable(self.policy)

    def replay(self, recording: Recording) -> Replayed:
        return _Playback(self, recording).run()


class _Playback:
    def __init__(self, player: Player, recording: Recording) -> None:
        self._player = player
        self._recording = recording
        self._ledger = ReplayLedger(player.policy)
        self._no_history = gaps.lacking(recording)
        ending = recording.ending if gaps.has_clock(recording) else None
        self._last_check = ending.milliseconds / 1000 if ending else 0
        self._result = Replayed([], set())
        self._over = False
        self._blocked = 0  # calls that ran in the recording, but that this policy blocks
        self._turns: dict[RecordedStep, AgentTurn] = {}  # of each agent's span
        self._waiting: dict[tuple[int, str], deque[AgentTurn]] = defaultdict(deque)
        self._latest: dict[tuple[int, str, str], AgentTurn] = {}  # by hop, agent and path
        self._branches: dict[int, Repeats] = {}
        self._model_turns: dict[int, ModelTurn] = defaultdict(lambda: ModelTurn(None))
        self._made: dict[RecordedStep, int] = {}
        self._running: dict[RecordedStep, Activity] = {}

    def run(self) -> Replayed:
        self._lay_out()
        for _, event in sorted(self._events(), key=lambda event: event[0]):
            event()
            if self._over:
                return self._result
        self._finish()
        if not self._over:
            policy, blocked = self._player.policy, self._blocked > 0
            self._result.gaps.update(gaps.gaps_in(self._recording, policy, blocked=blocked))
        return self._result

    def _lay_out(self) -> None:
        """Rebuild the branches, and the list of tools that each model turn asked for."""
        asked: dict[int, dict[int, str]] = defaultdict(dict)
        for one in self._recording.steps:
            for place in filter(None, [one.note, one.note and one.note.picker]):
                above = None
                for label in reversed(place.branch):
                    if label not in self._branches:
                        self._branches[label] = Repeats(above)
                    above = self._branches[label]
                if place.rank:
                    asked[place.turn][place.rank] = one.step.name
        for label, names in asked.items():
            self._model_turns[label].asked = [names[rank] for rank in sorted(names)]

    def _events(self) -> Iterator[_Event]:
        for number, one in enumerate(self._recording.steps):
            if (note := one.note) is None:
                yield number, partial(self._step, one)
                continue
            yield note.at, partial(self._step, one)
            if note.made is not None:
                yield note.made, partial(self._call_made, one)
            if note.passed is not None:
                yield note.passed, partial(self._call_passed_control, one)
            if note.ran is not None:
                yield note.ran, partial(self._call_ran, one)

    def _step(self, one: RecordedStep) -> None:
        step = one.step
        if self._recording.outside:  # each such call has a ledger of its own
            self._ledger = ReplayLedger(self._player.policy)
        if step.violation == "no_request" and self._player.require_request:
            message = "It was called outside any request. Open one, or set require_request = false."
            return self._stop("no_request", one, step.name, message)
        if one.note is not None:
            self._stand_at(one.note, min(one.seconds, self._last_check))
        if self._over:
            return
        if step.kind == "handoff":
            self._hand_off(one)
        elif step.kind == "tool":
            self._call(one)
        elif step.hop is not None:
            self._start(one, step.hop)

    def _stand_at(self, note: StepNote, seconds: float) -> None:
        hops, tool_calls, model_calls, tokens = note.used
        spent = Usage(model_calls, tool_calls - self._blocked, tokens)
        self._take(self._ledger.stand_at(hops, spent, seconds))

    def _start(self, one: RecordedStep, hop: int) -> None:
        step, note = one.step, one.note
        known = self._latest.get((hop, step.name, step.path))
        if waiting := self._waiting.get((hop, step.path)):
            turn = waiting.popleft()
        elif note.entry if note else hop == 0 and not self._ledger.started:
            unknown = note.unknown if note else step.violation == "unknown_receiver"
            turn, violations = self._ledger.enter(step.name, exists=not unknown)
            self._take(violations, one)
        else:  # the same agent again, or one that was started before a pause
            path = [*step.path.split(" > ")[:-1], step.name]
            turn = known or self._ledger.find(path, hop, note.depth if note else 0)
        self._turns[one] = turn
        self._remember(turn, step.name, step.path)
        if self._recording.hides_calls(one):
            self._ledger.judge_by(self._player.policy.constraints)
            if self._ledger.binds_tools_of(turn):
                self._result.gaps.add(Gap("tools", gaps.UNREAD_STREAM))
        for tool, offered in ((note and note.hosted) or {}).items():
            try:
                self._ledger.judge_by(self._player.policy.constraints)
                gate.check_ungated(self._ledger, turn, tool, offered.aliases, acts=offered.acts)
            except ConfigurationError as error:
                return self._stop("hosted_tool", one, tool, str(error))

    def _hand_off(self, one: RecordedStep) -> None:
        step, hop = one.step, one.step.hop or 1
        before = step.path.removesuffix(f" > {step.name}")
        sender = self._turn_of(one, step.agent, hop - 1, before)
        self._ledger.asked_by(sender, self._model_turn(one.note, None))
        turn, violations = self._ledger.retake(sender, step, one.note, one.took_place)
        self._take(violations, one)
        if one.took_place:
            self._waiting[hop, step.path].append(turn)
            self._remember(turn, step.name, step.path)

    def _call(self, one: RecordedStep) -> None:
        step, note, ledger, names = one.step, one.note, self._ledger, one.names
        turn = self._turn_of(one, step.agent, step.hop or 0) if step.agent else None
        place: CallPlace | None = note
        if note is not None and note.picker is not None:
            picker = self._turn_of(one, note.picker.agent, note.picker.hop)
            ledger.judge_by(self._player.policy.constraints)
            if ledger.binds_tools_of(picker):
                turn, place = picker, note.picker
        branch = self._branches[place.branch[0]] if place and place.branch else ledger.root.repeats
        activity = None if one.spanless else Activity("tool", turn)
        # A call's number stands for its arguments. A call with no number matches no other.
        same = note.call if note and note.call else object()
        ledger.asked_by(turn, self._model_turn(place, branch))
        earlier = gate.EarlierGate(*note.again) if note and note.again else None
        made_at = self._made.get(one)
        refusals = [] if earlier else ledger.ask_tool(turn, branch, names, same, made_at, activity)
        self._take(refusals, one)
        if refusals or activity is None:
            return
        refusals = self._judge(one, turn, earlier)
        self._take(refusals, one)
        if any(violation.mode == "enforce" for violation in refusals):
            ledger.settle_tool(activity, progress=True)
            self._blocked += one.took_place and earlier is None
            self._over |= one.leads_on
        elif one.took_place:
            self._running[one] = activity
            if earlier is None:
                self._take(ledger.start_tool(turn, names), one)
            else:
                ledger.start_counted_tool(names)

    def _judge(
        self, one: RecordedStep, turn: AgentTurn | None, earlier: gate.EarlierGate | None
    ) -> list[Violation]:
        ledger, (tool, *aliases) = self._ledger, one.names
        naming = self._player.policy.constraints.naming
        rules = [rule for name in (tool, *aliases) for rule in naming(name)]
        arguments = read_arguments(one.step.arguments) if rules else None
        known = arguments is not None, "" if self._recording.outside else self._no_history
        for rule in rules:
            if reason := gaps.why_not(rule, *known):
                self._result.gaps.add(Gap(f"constraint {rule.constraint.id}", reason))
        ledger.judge_by(self._player.decidable.among(*known))
        verdict = gate.judge(ledger, turn, tool, lambda: arguments or {}, aliases, earlier)
        for rule in verdict.approvals:
            if one.step.approval in ("refused", "timeout"):
                verdict.refuse(rule, one.step.approval)
            elif one.step.approval != "approved":
                self._result.gaps.add(Gap(f"constraint {rule.constraint.id}", gaps.NO_ANSWER))
        agent, node = (turn.agent, turn.node) if turn else (None, None)
        return ledger.record(verdict.violations, agent, None, node)

    def _call_made(self, one: RecordedStep) -> None:
        self._made[one] = now()

    def _call_passed_control(self, one: RecordedStep) -> None:
        if one in self._running:
            self._ledger.settle_tool(self._running[one], progress=False)

    def _call_ran(self, one: RecordedStep) -> None:
        if one in self._running:
            self._ledger.finish_tool(one.names)

    def _finish(self) -> None:
        """Check the request's own totals, for what came after its last step or has no span."""
        recording, ledger = self._recording, self._ledger
        if (request := recording.chain.request) is None:
            return
        if recording.ending is not None:
            self._stand_at(recording.ending, self._last_check)
        if not self._over:
            self._take(ledger.check_totals(request))
        if request.spent is not None and self._no_history and not self._over:
            calls = request.spent.tool_calls - self._blocked
            self._take(ledger.check_calls(request.spent.model_calls, calls))

    def _turn_of(self, one: RecordedStep, agent: str, hop: int, path: str = "") -> AgentTurn:
        """Return the turn of the agent span around this step, or else the latest at that hop."""
        if (inside := one.inside) in self._turns and inside.step.name == agent:
            return self._turns[inside]
        turn = self._latest.get((hop, agent, path)) or self._latest.get((hop, agent, ""))
        if turn is None:
            turn = self._ledger.find([agent], hop, 0)
            self._remember(turn, agent, path)
        return turn

    def _remember(self, turn: AgentTurn, agent: str, path: str) -> None:
        self._latest[turn.node.hop, agent, path] = self._latest[turn.node.hop, agent, ""] = turn

    def _model_turn(self, place: CallPlace | None, branch: Repeats | None) -> ModelTurn | None:
        if place is None or not place.turn:
            return None
        model_turn = self._model_turns[place.turn]
        model_turn.branch = branch  # the note has already said where its calls count
        return model_turn

    def _take(self, violations: Iterable[Violation], one: RecordedStep | None = None) -> None:
        """Keep the decisions. End the replay at a new stop or correction: the run would differ."""
        for found in violations:
            goes_on = found.outcome in ("blocked", "corrected")
            already = goes_on and one is not None and one.step.refused
            target = found.tool or found.receiver or ""
            where = found.sender or "", target, found.constraint_ids
            decision = Decision(found.rule, found.outcome, *where, already, found.summary)
            self._result.decisions.append(decision)
            self._over |= found.outcome in ("stopped", "corrected") and not already

    def _stop(self, rule: str, one: RecordedStep, target: str, message: str) -> None:
        agent = "" if rule == "no_request" else one.step.agent
        self._result.decisions.append(Decision(rule, "stopped", agent, target, (), False, message))
        self._over = not self._recording.outside
