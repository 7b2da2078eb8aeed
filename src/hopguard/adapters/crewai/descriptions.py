"""Keeps a task's description apart from the plan and the chat history that CrewAI appends to it."""

from __future__ import annotations

from typing import Any

from hopguard.adapters import PatchedCall

CHAT_HISTORY = "crew_chat_messages"  # the input by which CrewAI gives a crew its conversation
_NOTE = "_hopguard_description"


def interpolate(call: PatchedCall, _: object) -> Any:
    """Note the description with its inputs filled in. A chat history takes a second pass."""
    task, inputs = call.instance, call["inputs"]
    if not inputs:
        return call.proceed()
    has_history = inputs.get(CHAT_HISTORY)
    result = call.proceed(inputs={**inputs, CHAT_HISTORY: ""}) if has_history else call.proceed()
    note_description(task, task.description)
    return call.proceed() if has_history else result


def note_description(task: Any, text: str) -> None:
    task.__pydantic_private__[_NOTE] = text


def description_of(task: Any) -> str:
    """Return the description as the app wrote it, with its inputs filled in."""
    # A copy or a restored task has no note of ours. Newer versions of CrewAI keep one of their own.
    noted = task.__pydantic_private__.get(_NOTE) or getattr(task, "_input_description", None)
    return str(noted if noted and task.description.startswith(noted) else task.description)
