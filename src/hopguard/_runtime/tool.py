"""One tool call on its way through the gate: rules, approvals and its span."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from opentelemetry.context import Context
from opentelemetry.trace import Span

from hopguard._runtime.callbacks import ask, ask_async
from hopguard._runtime.request import REQUEST_PROBES, Clearance, OpenRequest, report_no_request
from hopguard.core import gate
from hopguard.core.conditions import Undecidable
from hopguard.core.constraints import Rule
from hopguard.core.records import ApprovalRequest
from hopguard.core.turns import AgentTurn
from hopguard.telemetry import _names as names
from hopguard.telemetry._failures import log_failure

Arguments = Callable[[], dict[str, Any]]
_ASKINGS = 3  # for one call whose arguments change while the approver is being asked


class GatedCall:
    __slots__ = ("aliases", "args", "handle", "request", "tool", "turn")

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
        self.aliases = aliases
        self.args: dict[str, Any] | None = None  # as the rules saw them, if any looked
        self.handle = request.recorder.tool(tool, turn, parent, span)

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

    def clearance(self) -> Clearance:
        return Clearance(self.turn, (self.tool, *self.aliases), self.args, self.handle)

    def end(self, error: BaseException | None = None) -> None:
        handle, self.handle = self.handle, None
        if handle is not None:
            handle.end(error)

    def _is_free(self, arguments: Arguments) -> bool:
        if self.handle is not None and self.request.recorder.captures:
            with suppress(Undecidable):
                self.handle.set(names.TOOL_ARGUMENTS, json.dumps(arguments(), ensure_ascii=False))
        return not self.aliases and gate.is_free(self.request.ledger, self.turn, self.tool)

    def _askings(self, arguments: Arguments) -> Iterator[_Asking]:
        """Judge the call, yielding each question that the approver must first answer."""
        request, config = self.request, self.request.config
        verdict = self._judge(arguments)
        approved: dict[str, Any] = {}  # the arguments that each rule was approved for
        asked: list[str] = []
        # After each answer the call is judged again: the wait may have been long.
        while rule := next(
            (r for r in verdict.approvals if approved.get(r.key) != verdict.args), None
        ):
            asked.append(rule.key)
            if config.approver is None:
                outcome = "no_approver"
            elif asked.count(rule.key) > _ASKINGS:
                outcome = "changed"
            else:
                question = self._question(verdict, rule)
                yield (asking := _Asking(config.approver, question, config.approval_timeout))
                outcome = asking.outcome
            if self.handle is not None:
                self.handle.set(names.APPROVAL, outcome)
            if outcome != "approved":
                verdict.refuse(rule, outcome)
                break
            request.check()
            if request.ended:
                report_no_request(request, "tool", self.tool, self.handle)
            approved[rule.key] = verdict.args
            verdict = self._judge(arguments)
        self.args = verdict.args
        agent, node = (self.turn.agent, self.turn.node) if self.turn else (None, None)
        request.report(request.ledger.record(verdict.violations, agent, None, node), self.handle)

    def _judge(self, arguments: Arguments) -> gate.Verdict:
        verdict = gate.judge(self.request.ledger, self.turn, self.tool, arguments, self.aliases)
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
