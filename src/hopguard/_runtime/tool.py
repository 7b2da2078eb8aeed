"""One tool call on its way through the gate: rules, approvals and its span."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

from opentelemetry.context import Context, create_key
from opentelemetry.trace import Span

from hopguard._runtime.callbacks import ask, ask_async
from hopguard._runtime.context import owner
from hopguard._runtime.request import REQUEST_PROBES, Clearance, OpenRequest, report_no_request
from hopguard.core import gate
from hopguard.core.budget import Activity
from hopguard.core.conditions import Undecidable
from hopguard.core.constraints import Rule
from hopguard.core.errors import Violation
from hopguard.core.ledger import Ledger
from hopguard.core.paths import Repeats
from hopguard.core.records import ApprovalRequest
from hopguard.core.turns import AgentTurn
from hopguard.core.witness import Note
from hopguard.telemetry import _names as names
from hopguard.telemetry._control_flow import is_failure
from hopguard.telemetry._failures import log_failure

# In the trace context of a decorated tool's body, if the guard `follows_tools`: its `GatedCall`,
# and the agent that is running there.
RUNNING_TOOL = create_key("hopguard.tool")

Arguments = Callable[[], dict[str, Any]]
_ASKINGS = 3  # the most times that the approver is asked about a call whose arguments keep changing


class Repeat(NamedTuple):
    """What is needed to tell whether a call repeats another."""

    branch: Repeats
    arguments: Callable[[], Any]  # as the model gave them; called only if calls are compared
    made_at: int | None = None
    picker: AgentTurn | None = None  # the agent that would own the call, if it had `tools`


def count_call(
    ledger: Ledger,
    turn: AgentTurn | None,
    names: tuple[str, ...],
    repeat: Repeat,
    activity: Activity | None = None,
) -> list[Violation]:
    arguments = repeat.arguments() if ledger.compares_calls else None
    return ledger.ask_tool(
        turn, repeat.branch, names, arguments, repeat.made_at, activity, repeat.picker
    )


class GatedCall:
    __slots__ = (
        "_activity",
        "_note",
        "_started",
        "args",
        "earlier",
        "failed",
        "handle",
        "is_first",
        "names",
        "passed_on",
        "request",
        "tool",
        "turn",
        "verdict",
    )

    def __init__(
        self,
        request: OpenRequest,
        turn: AgentTurn | None,
        tool: str,
        parent: Context | None,
        span: Span | None = None,
        aliases: tuple[str, ...] = (),
    ) -> None:
        request.check()
        self.request = request
        self.turn = turn
        self.tool = tool
        self.names = (tool, *aliases)
        self._started = False
        self._activity: Activity | None = None
        self._note: Note | None = None  # the witness's note, if an earlier gate counted the call
        self.args: dict[str, Any] | None = None  # as the rules saw them, if any looked
        self.verdict: gate.Verdict | None = None  # stays None if there was nothing to judge
        self.is_first = tool not in request.ledger.tool_log.started
        self.earlier: gate.EarlierGate | None = None  # set it if another gate has counted the call
        self.passed_on = False  # the tool wraps an MCP call, and its body has now made that call
        self.failed = False  # that MCP call failed, even if the tool's body hides the failure
        self.handle = request.recorder.tool(tool, turn, parent, span)

    @property
    def is_running(self) -> bool:
        return self._started

    def start_free(self) -> bool:
        """Start the call if there is nothing to judge or record. On False, call `clear`."""
        request = self.request
        if len(self.names) == 1 and not request.recorder.captures and self.earlier is None:
            self._started = request.ledger.start_free_tool(self.turn, self.tool)
        return self._started

    def clear(self, arguments: Arguments, repeat: Repeat) -> None:
        """Return if the call may run. Otherwise end its span and raise."""
        if self.start_free():
            return
        try:
            for asking in self._askings(arguments, repeat):
                with asking, self._waiting():
                    asking.answer(ask(*asking.question))
        except BaseException as error:
            self.end(error)
            raise

    async def clear_async(self, arguments: Arguments, repeat: Repeat) -> None:
        if self.start_free():
            return
        try:
            for asking in self._askings(arguments, repeat):
                with asking, self._waiting():
                    asking.answer(await ask_async(*asking.question))
        except BaseException as error:
            self.end(error)
            raise

    def clearance(self) -> Clearance:
        return Clearance(self.turn, self.names, self.args, self.handle)

    def passed_control(self) -> None:
        """Note that the tool only hands work to an agent, so it resets no count of repeats."""
        if self._activity is not None:
            self.request.ledger.settle_tool(self._activity, progress=False)

    def end(self, error: BaseException | None = None, *, succeeded: bool = True) -> None:
        ledger = self.request.ledger
        started, handle, self._started, self.handle = self._started, self.handle, False, None
        if ran := started and succeeded and error is None and not self.failed:
            ledger.finish_tool(self.names)
        if self._activity is not None:
            ledger.settle_tool(self._activity, progress=True)
            if ledger.purse is not None:
                ledger.purse.stop(self._activity)
        if handle is not None:
            note = self._activity.note if self._activity else self._note
            # An unknown tool's alias is a name that a model made up, which stays out of spans.
            aliases = () if self.tool == names.UNKNOWN else self.names[1:]
            self.request.recorder.tool_ending(handle, aliases, note, ran)
            handle.end(error)

    def take_back(self) -> None:
        """Call after `end`, for a call that has been paused and will come to the gate again."""
        self.request.ledger.take_back_tool(self.turn, self._activity)

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        purse, wait = self.request.ledger.purse, Activity("approval", self.turn, id(owner()))
        if purse is not None:
            purse.start(wait)
        try:
            yield
        finally:
            if purse is not None:
                purse.stop(wait)

    def _askings(self, arguments: Arguments, repeat: Repeat) -> Iterator[_Asking]:
        """Judge the call, yielding each question that the approver must first answer."""
        request, ledger = self.request, self.request.ledger
        if self.handle is not None and request.recorder.captures:
            with suppress(Undecidable):
                self.handle.set(names.TOOL_ARGUMENTS, json.dumps(arguments(), ensure_ascii=False))
        if self.earlier is not None:  # it is judged again, but not counted again
            self._note = ledger.note_again(self.earlier.names, self.earlier.first_start)
        elif ledger.counts_tools:
            self._activity = Activity("tool", self.turn, id(owner()))
            found = count_call(ledger, self.turn, self.names, repeat, self._activity)
            request.report(found, self.handle)
        elif len(self.names) == 1 and ledger.start_free_tool(self.turn, self.tool):
            self._started = True
            return
        approved: dict[str, Any] = {}  # the arguments that each rule was approved for
        asked: list[str] = []
        # After each answer the call is judged again: the wait may have been long.
        while True:
            # If a condition reads `ran` or `started`, lock so that two calls can't both be first.
            with ledger.lock if ledger.constraints.reads_tool_log else nullcontext():
                verdict = self._judge(arguments)
                rule = next(
                    (r for r in verdict.approvals if approved.get(r.key) != verdict.args), None
                )
                if rule is None:
                    violations = self._conclude(verdict)
                    break
            asked.append(rule.key)
            outcome = yield from self._approval(verdict, rule, asked.count(rule.key))
            if outcome != "approved":
                verdict.refuse(rule, outcome)
                violations = self._conclude(verdict)
                break
            request.check()
            if request.ended:
                report_no_request(request, "tool", self.tool, self.handle)
            approved[rule.key] = verdict.args
        request.report(violations, self.handle)

    def _approval(
        self, verdict: gate.Verdict, rule: Rule, attempt: int
    ) -> Generator[_Asking, None, str]:
        config = self.request.config
        if config.approver is None:
            outcome = "no_approver"
        elif attempt > _ASKINGS:
            outcome = "changed"
        else:
            question = self._question(verdict, rule)
            yield (asking := _Asking(config.approver, question, config.approval_timeout))
            outcome = asking.outcome
        if self.handle is not None:
            self.handle.set(names.APPROVAL, outcome)
        return outcome

    def _conclude(self, verdict: gate.Verdict) -> list[Violation]:
        """Record the verdict, and start the call unless that blocks it."""
        self.verdict, self.args = verdict, verdict.args
        agent, node = (self.turn.agent, self.turn.node) if self.turn else (None, None)
        violations = self.request.ledger.record(verdict.violations, agent, None, node)
        blocked = any(violation.mode == "enforce" for violation in violations)
        return violations if blocked else [*violations, *self._start()]

    def _start(self) -> list[Violation]:
        ledger, self._started = self.request.ledger, True
        if self.earlier is not None:
            ledger.start_counted_tool(self.names)
            return []
        if ledger.purse is not None and self._activity is not None:
            ledger.purse.start(self._activity)
        return ledger.start_tool(self.turn, self.names)

    def _judge(self, arguments: Arguments) -> gate.Verdict:
        ledger, aliases = self.request.ledger, self.names[1:]
        verdict = gate.judge(ledger, self.turn, self.tool, arguments, aliases, self.earlier)
        for probe in REQUEST_PROBES:
            probe.judged(self.request, verdict)
        return verdict

    def _question(self, verdict: gate.Verdict, rule: Rule) -> ApprovalRequest:
        return ApprovalRequest(
            tool=self.tool,
            args=copy.deepcopy(verdict.args or {}),
            agent=self.turn.agent if self.turn else None,
            constraint=rule.constraint.model_copy(),
            request=self.request.ledger.asked(self.turn),
        )


class _Asking:
    """One question to the approver. As a context manager, it turns a failure into a refusal."""

    def __init__(
        self, approver: Callable[[Any], Any], question: ApprovalRequest, timeout: float
    ) -> None:
        self.question = approver, question, timeout
        self.outcome = "error"

    def answer(self, answer: object) -> None:
        self.outcome = "approved" if answer is True else "refused"

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> bool:
        if isinstance(error, TimeoutError):
            self.outcome = "timeout"
        elif error is not None and is_failure(error):
            log_failure("approver", error)
        return error is not None and is_failure(error)
