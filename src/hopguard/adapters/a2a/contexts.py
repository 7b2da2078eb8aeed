"""Reads a call's ``RequestContext``, and makes the copy of it that the executor gets."""

from __future__ import annotations

import copy
from typing import Any

from a2a.helpers import get_message_text
from a2a.server.agent_execution import RequestContext
from a2a.types import Message, Role
from google.protobuf.json_format import MessageToDict

from hopguard._remote.calls import ENVELOPE
from hopguard.adapters.a2a.spec import ADAPTER


def envelope_in(context: RequestContext) -> str | None:
    """Return the call's envelope, if any. One that isn't a string becomes "", and is rejected."""
    metadata = context.metadata
    if ENVELOPE not in metadata:
        return None
    return token if isinstance(token := metadata[ENVELOPE], str) else ""


def earlier_turns(context: RequestContext) -> list[str]:
    history = context.current_task.history if context.current_task else ()
    own_id = context.message and context.message.message_id
    theirs = (m for m in history if m.role == Role.ROLE_USER and m.message_id != own_id)
    return [text for message in theirs if (text := get_message_text(message))]


def said_in(context: RequestContext) -> list[Any]:
    """Return all that the message says, as plain data."""
    return [MessageToDict(part) for part in context.message.parts] if context.message else []


def for_executor(context: RequestContext, text: str) -> RequestContext:
    """Return a copy with no envelope, since an executor may store or pass on its metadata.

    Its message reads ``text``. The SDK stores the original's message, which stays as it came.
    """
    if context.message is None or (
        text == context.get_user_input() and envelope_in(context) is None
    ):
        return context
    ADAPTER.require(context, "_request", "_params")  # a context's request has no setter
    duplicate: Any = copy.copy(context)
    request = duplicate._request = duplicate._params = copy.deepcopy(duplicate._params)
    request.metadata.fields.pop(ENVELOPE, None)
    if text != context.get_user_input():
        _reword(request.message, text)
    changed: RequestContext = duplicate
    return changed


def _reword(message: Message, text: str) -> None:
    """Make the text parts add up to ``text``. Each part keeps its place, where that can be."""
    parts, sent = message.parts, get_message_text(message)
    texts = [index for index, part in enumerate(parts) if part.HasField("text")]
    if not texts:
        parts.add(text=text)
    elif (at := text.rfind(sent)) >= 0:
        parts[texts[0]].text = text[:at] + parts[texts[0]].text
        parts[texts[-1]].text += text[at + len(sent) :]
    else:  # something was put in the middle
        parts[texts[0]].text = text
        for index in reversed(texts[1:]):
            del parts[index]
