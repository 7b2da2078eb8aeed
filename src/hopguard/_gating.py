"""One tool call on its way through the gate: rules, approvals and its span."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from opentelemetry.context import Context
from opentelemetry.trace import Span

from hopguard._ask import ask, ask_async
from hopguard._probes import PROBES
from hopguard._session import Session, report_no_request
from hopguard.core import gate
from hopguard.core.conditions import Undecidable
from hopguard.core.constraints import Rule
from hopguard.core.records import ApprovalRequest
from hopguard.core.turns import Turn
from hopguard.telemetry import _names as names
from hopguard.telemetry._failures import log_failure

Arguments = Callable[[], dict[str, Any]]
_ASKINGS = 3  # for one call whose arguments change while the approver is being asked


class ToolUse:
    __slots__ = ("aliases", "args", "record", "session", "tool", "turn")

    def __init__(
        self,
        session: Session,
        turn: Turn | None,
        tool: str,
        parent: Context | None,
        span: Span | None = None,
        aliases: tuple[str, ...] = (),
    ) -> None:
        session.check()
        self.session = session
        self.turn = turn
        self.tool = tool
        self.aliases = aliases
        self.args: dict[str, Any] | None = None  # as the rules saw them, if any looked
        self.record = session.recorder.tool(tool, turn, parent, span)

    def clear(self, arguments: Arguments) -> None:
        """Return if the call may run. Otherwise end its span and raise."""
        try:
            if not self._is_free(arguments):
                for asking in self._askings(arguments):
                    with asking:
                        asking.answer(ask(*asking.question))
        except BaseException as error:
            self.end(error)
            raise

    async def clear_async(self, arguments: Arguments) -> None:
        try:
            if not self._is_free(arguments):
                for asking in self._askings(arguments):
                    with asking:
                        asking.answer(await ask_async(*asking.question))
        except BaseException as error:
            self.end(error)
            raise

    def end(self, error: BaseException | None = None) -> None:
        record, self.record = self.record, None
        if record is not None:
            record.end(error)

    def _is_free(self, arguments: Arguments) -> bool:
        if self.record is not None and self.session.recorder.captures:
            with suppress(Undecidable):
                self.record.set(names.TOOL_ARGUMENTS, json.dumps(arguments(), ensure_ascii=False))
        return not self.aliases and gate.is_free(self.session.ledger, self.turn, self.tool)

    def _askings(self, arguments: Arguments) -> Iterator[_Asking]:
        """Judge the call, yielding each question that the approver must first answer."""
        session, engine = self.session, self.session.engine
        verdict = self._judge(arguments)
        approved: dict[str, Any] = {}  # the arguments that each rule was approved for
        asked: list[str] = []
        # After each answer the call is judged again: the wait may have been long.
        while rule := next(
            (r for r in verdict.approvals if approved.get(r.key) != verdict.args), None
        ):
            asked.append(rule.key)
            if engine.approver is None:
                outcome = "no_approver"
            elif asked.count(rule.key) > _ASKINGS:
                outcome = "changed"
            else:
                question = self._question(verdict, rule)
                yield (asking := _Asking(engine.approver, question, engine.approval_timeout))
                outcome = asking.outcome
            if self.record is not None:
                self.record.set(names.APPROVAL, outcome)
            if outcome != "approved":
                verdict.refuse(rule, outcome)
                break
            session.check()
            if session.ended:
                report_no_request(session, "tool", self.tool, self.record)
            approved[rule.key] = verdict.args
            verdict = self._judge(arguments)
        self.args = verdict.args
        agent, step = (self.turn.agent, self.turn.step) if self.turn else (None, None)
        session.report(session.ledger.enter(verdict.faults, agent, None, step), self.record)

    def _judge(self, arguments: Arguments) -> gate.Verdict:
        verdict = gate.judge(self.session.ledger, self.turn, self.tool, arguments, self.aliases)
        for probe in PROBES:
            probe.judged(self.session, verdict)
        return verdict

    def _question(self, verdict: gate.Verdict, rule: Rule) -> ApprovalRequest:
        return ApprovalRequest(
            tool=self.tool,
            args=copy.deepcopy(verdict.args or {}),
            agent=self.turn.agent if self.turn else None,
            constraint=rule.constraint.model_copy(),
            request=self.session.ledger.asked(self.turn),
        )


class _Asking:
    """One question. As a context manager, it turns the approver's failure into a refusal."""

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
        elif isinstance(error, Exception):
            log_failure("approver", error)
        return isinstance(error, Exception)
