"""How a stopped run ends: with the guard's last answer or its violation, and a valid history."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from pydantic_ai import AgentRun as GraphRun
from pydantic_ai import ModelRequestNode, UsageLimits
from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelResponse,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
)

from hopguard import Violation
from hopguard.adapters import Run, result_for


class PydanticEnding:
    """Ends a stopped run, by giving the last answer in place of the model's next response.

    All of the run's guards share one instance.
    """

    def __init__(self) -> None:
        self.runs: list[Run] = []
        self.graph: GraphRun[Any, Any] | None = None
        self.answer: str | None = None
        self.delivered = False

    @property
    def stop(self) -> Violation | None:
        return next((run.stopped for run in self.runs if run.stopped is not None), None)

    def check(self) -> None:
        for run in self.runs:
            run.check()

    def take_answer(self, error: BaseException | None = None) -> bool:
        """Say whether the run has been stopped, and is to end with a last answer."""
        if self.answer is None:
            answers = (run.last_answer(error) for run in self.runs)
            self.answer = next((text for text in answers if text is not None), None)
        if self.answer is not None and self.graph is not None:
            # The answer calls no model, but Pydantic AI checks its limits as if it did.
            self.graph.ctx.deps.usage_limits = UsageLimits(request_limit=sys.maxsize)
        return self.answer is not None

    def response(self) -> ModelResponse:
        assert self.answer is not None
        self.delivered = True
        return ModelResponse([TextPart(self.answer)], finish_reason="stop")

    def one_more_step(self, history: Sequence[ModelMessage]) -> ModelRequestNode[Any, Any]:
        """Return the step that gives the answer, for a run that was about to end without it."""
        return ModelRequestNode(ModelRequest(self._missing_results(history)))

    def close_calls(self) -> None:
        """Give a result to each call that the stop has left without one."""
        if (graph := self.graph) and (results := self._missing_results(graph.all_messages())):
            request = ModelRequest(
                results, run_id=graph.run_id, conversation_id=graph.conversation_id
            )
            graph.all_messages().append(request)

    def _missing_results(self, history: Sequence[ModelMessage]) -> list[ToolReturnPart]:
        stop = self.stop
        return [] if stop is None else [failed(call, stop) for call in open_calls(history)]


def failed(call: ToolCallPart, violation: Violation) -> ToolReturnPart:
    """Return the result for a refused call. It doesn't use up any of the tool's retries."""
    return ToolReturnPart(
        call.tool_name,
        result_for(violation),
        call.tool_call_id,
        tool_kind=call.tool_kind,
        outcome="failed",
    )


def open_calls(history: Sequence[ModelMessage]) -> list[ToolCallPart]:
    """Return the calls of the last response that have no result."""
    answered: set[str | None] = set()
    for message in reversed(history):
        if isinstance(message, ModelResponse):
            return [call for call in message.tool_calls if call.tool_call_id not in answered]
        answered.update(getattr(part, "tool_call_id", None) for part in message.parts)
    return []
