"""Reads ADK's messages, and the user's words in a session."""

from __future__ import annotations

from google.adk.agents import InvocationContext
from google.adk.events import Event
from google.genai import types

try:
    from google.adk.events import get_active_events
except ImportError:  # older releases have the same function under a private name
    from google.adk.events._rewind_events import _apply_rewinds as get_active_events


def text_of(content: types.Content | None) -> str:
    parts = content.parts if content else None
    return "\n".join(part.text for part in parts or () if part.text and not part.thought)


def is_answer(content: types.Content) -> bool:
    """Whether ``content`` holds a tool's result. ADK gives such messages the user's role."""
    return any(part.function_response for part in content.parts or ())


def detached(content: types.Content) -> types.Content:
    """Copy a stored message. ADK's models set fields on the parts that they are sent."""
    return content.model_copy(update={"parts": [part.model_copy() for part in content.parts or ()]})


def stored_turns(ctx: InvocationContext) -> list[Event]:
    """Return what the user has said, up to the message that started this invocation."""
    events = [
        event
        for event in get_active_events(ctx.session.events)
        if event.author == "user" and event.content and not is_answer(event.content)
    ]
    own = [n for n, event in enumerate(events, 1) if event.invocation_id == ctx.invocation_id]
    return events[: own[-1] if own else None]
