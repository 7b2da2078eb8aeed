"""Checks the calls of one model turn that never come to the gate: handoffs, and faulty calls."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from agent_framework import ChatResponse, Content, FunctionTool

# This class is private, but the function that we wrap must be given one back.
from agent_framework._tools import _FunctionExecutionBatch

from hopguard import Violation
from hopguard.adapters import PatchedCall, result_for
from hopguard.adapters.agent_framework.frames import AgentFrameworkFrame, AgentFrameworkVisit

_HANDOFF = "handoff_to_"
_ASK_AGAIN = "The tool did not run, because another call of this turn was refused. Call it again."


async def process(call: PatchedCall, frame: AgentFrameworkFrame) -> Any:
    if (visit := frame.own_visit) is None:
        return await call.proceed()
    options = call["options"] or {}
    turn = _TurnOfCalls(visit, call["response"], options, call["execute_function_calls"])
    changes: dict[str, Any] = {"execute_function_calls": turn.execute}
    if turn.refuse_unknown_receivers() and not options.get("tools"):
        # With no tool at all, the framework would leave the calls without a result.
        changes["options"] = {**options, "tools": [FunctionTool(name="none", description="")]}
    return await call.proceed(**changes)


class _TurnOfCalls:
    def __init__(
        self,
        visit: AgentFrameworkVisit,
        response: ChatResponse[Any],
        options: Mapping[str, Any],
        run_calls: Callable[..., Awaitable[_FunctionExecutionBatch]],
    ) -> None:
        self._visit = visit
        self._run = visit.agent.run
        self._response = response
        self._options = options
        self._run_calls = run_calls
        self._refused: dict[int, str] = {}  # results, by identity: a call may have no ID yet

    def refuse_unknown_receivers(self) -> bool:
        """Refuse handoffs to unknown agents before any tool runs. Return whether there were any."""
        receivers = self._visit.receivers
        if receivers is None:
            return False
        for one in (c for message in self._response.messages for c in message.contents):
            name = one.name or "" if one.type == "function_call" else ""
            if name.startswith(_HANDOFF) and self._tool(name) is None:
                try:
                    self._visit.agent.failed_call(
                        name,
                        one.arguments,
                        receivers=receivers,
                        text=self._response.text,
                        prefixes=(_HANDOFF,),
                    )
                except Violation as error:
                    self._refused[id(one)] = result_for(error)
        return bool(self._refused)

    async def execute(self, *, function_calls: Sequence[Content], **_: Any) -> Any:
        if (stop := self._run.stopped) is not None:
            return _FunctionExecutionBatch(
                [[_result(one, result_for(stop))] for one in function_calls]
            )
        refused = self._refused
        if refused:  # the framework drops the results that come beside a pause
            refused.update({id(one): _ASK_AGAIN for one in function_calls if self._pauses(one)})
        allowed = [one for one in function_calls if id(one) not in refused]
        self._visit.gated.clear()
        batch = await self._run_calls(function_calls=allowed, options=self._options)
        by_id = {one.call_id: one for one in allowed}
        results = [
            (by_id[group[0].call_id], group)
            for group in batch.result_groups
            if len(group) == 1 and group[0].type == "function_result" and group[0].call_id in by_id
        ]
        self._count_failures(results)
        if batch.should_terminate and not self._may_end(results):
            batch.should_terminate = False
        for place, one in enumerate(function_calls):
            if id(one) in refused:
                batch.result_groups.insert(place, [_result(one, refused[id(one)])])
        return batch

    def _count_failures(self, results: list[tuple[Content, list[Content]]]) -> None:
        """Count calls that were made up, malformed or failed by middleware: they may loop too."""
        for one, group in results:
            if group[0].exception is not None and one.call_id not in self._visit.gated:
                name = one.name or ""
                receivers = () if self._tool(name) is None else None
                try:
                    self._visit.agent.failed_call(
                        name, one.arguments, receivers=receivers, prefixes=()
                    )
                except Violation as error:
                    group[0] = _result(one, result_for(error))

    def _may_end(self, results: list[tuple[Content, list[Content]]]) -> bool:
        """Whether a handoff or middleware may end the agent's run here. Not after a refusal."""
        handoffs = [
            (one, group, receiver)
            for one, group in results
            if (receiver := self._receiver_in(one, group[0])) is not None
        ]
        try:
            self._run.check()
            # Otherwise it is checked as its receiver starts, which the workflow may never do.
            if handoffs and self._run.recovers:
                self._visit.agent.hand_off(
                    handoffs[0][2],  # of several, the framework makes the first
                    reachable=self._visit.receivers or (),
                    task=self._response.text,
                    picked=True,
                )
            elif handoffs:
                self._visit.agent.would_be_told()
        except Violation as error:
            for one, group, _ in handoffs:
                group[0] = _result(one, result_for(error))
            return False
        return True

    def _receiver_in(self, call: Content, result: Content) -> str | None:
        """Read the receiver from the result, as the framework does: middleware may replace it."""
        if (call.name or "").startswith(_HANDOFF) and call.call_id not in self._visit.gated:
            with suppress(TypeError, ValueError, KeyError):
                receiver: str = json.loads(result.result)["handoff_to"]
                if receiver in (self._visit.receivers or ()):
                    return receiver
        return None

    def _pauses(self, call: Content) -> bool:
        tool = self._tool(call.name)
        return tool is not None and (
            tool.approval_mode == "always_require" or tool.declaration_only
        )

    def _tool(self, name: str | None) -> FunctionTool | None:
        tools = self._options.get("tools") or ()
        return next((t for t in tools if isinstance(t, FunctionTool) and t.name == name), None)


def _result(call: Content, text: str) -> Content:
    return Content.from_function_result(call.call_id or "", id=call.id, result=text)
