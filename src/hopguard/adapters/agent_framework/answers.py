"""Puts the guard's last answer in the type that a workflow, an agent or a model gives."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, NamedTuple

from agent_framework import (
    AgentExecutor,
    AgentResponse,
    AgentResponseUpdate,
    ChatResponse,
    ChatResponseUpdate,
    Executor,
    Message,
    ResponseStream,
    Workflow,
    WorkflowAgent,
    WorkflowExecutor,
)

from hopguard.adapters.agent_framework.frames import is_a

Shape = Callable[[Message, bool], Any]
"""Makes an output from the answer, given whether the run streams."""


class TextOutput(NamedTuple):
    executor_id: str
    shape: Shape


def as_agent_output(answer: Message, streaming: bool) -> Any:
    if not streaming:
        return AgentResponse(messages=[answer], finish_reason="stop")
    return AgentResponseUpdate(
        role="assistant",
        contents=answer.contents,
        message_id=answer.message_id,
        finish_reason="stop",
    )


_SHAPES: dict[Any, Shape] = {
    AgentResponse: lambda answer, _: as_agent_output(answer, False),
    AgentResponseUpdate: lambda answer, _: as_agent_output(answer, True),
    str: lambda answer, _: answer.text,
    Message: lambda answer, _: answer,
    list[Message]: lambda answer, _: [answer],
    Any: lambda answer, _: answer.text,
}


def text_output(workflow: Workflow) -> TextOutput | None:
    """Find where the workflow's final output comes from, unless that can't be text."""
    outputs = [one for one in workflow.get_output_executors() if one.workflow_output_types]
    senders = {name for group in workflow.edge_groups for name in group.source_executor_ids}
    final = [one for one in outputs if one.id not in senders] or outputs
    return next((TextOutput(one.id, shape) for one in final for shape in _shapes(one)), None)


def _shapes(executor: Executor) -> Iterator[Shape]:
    if isinstance(executor, WorkflowExecutor):
        if executor.allow_direct_output and (inner := text_output(executor.workflow)):
            yield lambda answer, _: inner.shape(answer, False)  # a sub-workflow never streams
    elif isinstance(executor, AgentExecutor):
        if answers_in_text(executor.agent):
            yield as_agent_output
    elif is_a(executor, "BaseGroupChatOrchestrator"):  # it declares another type than it yields
        yield as_agent_output
    else:
        kinds = executor.workflow_output_types
        if AgentResponse in kinds and AgentResponseUpdate in kinds:
            yield as_agent_output
        yield from (shape for kind, shape in _SHAPES.items() if kind in kinds)


def answers_in_text(agent: object, options: Any = None) -> bool:
    if isinstance(agent, WorkflowAgent):
        return text_output(agent.workflow) is not None
    settings = {**getattr(agent, "default_options", {}), **(options or {})}
    return settings.get("response_format") in (None, {"type": "text"})


def as_model_response(answer: Message | None, *, stream: bool, conversation_id: Any) -> Any:
    """Return what a chat client would, for a model that gives ``answer`` or says nothing."""
    said = [] if answer is None else [answer]

    async def whole() -> ChatResponse[Any]:
        return ChatResponse(messages=said, conversation_id=conversation_id, finish_reason="stop")

    async def pieces() -> AsyncIterator[ChatResponseUpdate]:
        for one in said:
            yield ChatResponseUpdate(
                role="assistant",
                contents=one.contents,
                message_id=one.message_id,
                finish_reason="stop",
            )

    return ResponseStream(pieces(), finalizer=lambda _: whole()) if stream else whole()
