"""Ends a stopped run with the guard's last answer, by standing in for its next model call."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator
from typing import Any

from agents import GuardrailFunctionOutput, ModelResponse, OutputGuardrailResult, Usage
from agents.models.fake_id import FAKE_RESPONSES_ID
from openai.types import responses

from hopguard.adapters import PatchedCall
from hopguard.adapters.openai_agents.agents import OpenAIFrame, OpenAIRunState


async def respond(call: PatchedCall, frame: OpenAIFrame) -> Any:
    if (text := frame.state.answer_here()) is None:
        return await call.proceed()
    return ModelResponse([_message(text)], Usage(), None)


def stream(call: PatchedCall, frame: OpenAIFrame) -> Any:
    text = frame.state.answer_here()
    return call.proceed() if text is None else _events(text)


async def skip_guardrail(call: PatchedCall, frame: OpenAIFrame) -> Any:
    """Skip an output guardrail if the output is the guard's last answer.

    The app wrote that answer itself, and a guardrail's agent isn't allowed to run after a stop.
    """
    if frame.state.answer is None:
        return await call.proceed()
    passed = GuardrailFunctionOutput(None, tripwire_triggered=False)
    return OutputGuardrailResult(call.instance, call["agent_output"], call["agent"], passed)


def with_last_turn(state: OpenAIRunState, handlers: Any) -> dict[str, Any]:
    """Return the app's ``error_handlers``, changed to give the last answer past ``max_turns``."""
    theirs = (handlers or {}).get("max_turns")

    async def max_turns(data: Any) -> Any:
        if state.take_answer() or theirs is None:
            return state.answer
        result = theirs(data)
        return await result if inspect.isawaitable(result) else result

    return {**(handlers or {}), "max_turns": max_turns}


def _message(text: str) -> responses.ResponseOutputMessage:
    part = responses.ResponseOutputText(type="output_text", text=text, annotations=[])
    return responses.ResponseOutputMessage(
        id=FAKE_RESPONSES_ID, type="message", role="assistant", status="completed", content=[part]
    )


async def _events(text: str) -> AsyncIterator[Any]:
    """Stream ``text`` both as deltas and as a whole item, since front ends may read only one."""
    item = _message(text)
    (part,) = item.content
    empty, no_text = item.model_copy(update={"content": []}), part.model_copy(update={"text": ""})
    place = {"item_id": item.id, "output_index": 0, "content_index": 0}
    done = responses.Response.model_construct(id=item.id, output=[item], status="completed")
    started = done.model_copy(update={"output": [], "status": "in_progress"})
    events: list[tuple[Any, str, dict[str, Any]]] = [
        (responses.ResponseCreatedEvent, "created", {"response": started}),
        (responses.ResponseOutputItemAddedEvent, "output_item.added", {"item": empty}),
        (responses.ResponseContentPartAddedEvent, "content_part.added", {"part": no_text}),
        (responses.ResponseTextDeltaEvent, "output_text.delta", {"delta": text}),
        (responses.ResponseTextDoneEvent, "output_text.done", {"text": text}),
        (responses.ResponseContentPartDoneEvent, "content_part.done", {"part": part}),
        (responses.ResponseOutputItemDoneEvent, "output_item.done", {"item": item}),
        (responses.ResponseCompletedEvent, "completed", {"response": done}),
    ]
    for number, (kind, name, own) in enumerate(events):
        known = {**place, **own, "type": f"response.{name}", "sequence_number": number}
        yield kind(**{k: v for k, v in {**known, "logprobs": []}.items() if k in kind.model_fields})
