"""Finds the user's words: in a prompt, or after a pause in what Strands has stored."""

from __future__ import annotations

from inspect import isawaitable
from typing import Any

from strands import Agent
from strands.hooks import BeforeMultiAgentInvocationEvent

from hopguard.adapters import user_turns

# Strands records a direct call as a user's turn.
_DIRECT_CALL = " direct tool call.\nInput parameters: "


def read_prompt(prompt: Any) -> tuple[list[Any], list[str]]:
    """Return a prompt's messages, or else the IDs of the pauses that it answers."""
    if isinstance(prompt, dict) and "checkpointResume" in prompt:
        return [], ["checkpoint"]
    items: Any = [{"text": prompt}] if isinstance(prompt, str) else prompt
    if not (items and isinstance(items, list) and all(isinstance(i, dict) for i in items)):
        return [], []  # there is none, or Strands will refuse it
    if "interruptResponse" in items[0]:
        return [], [items[0]["interruptResponse"]["interruptId"]]
    return (items if "role" in items[0] else [{"role": "user", "content": items}]), []


def stored_messages(app: Any) -> list[Any]:
    return app.messages if isinstance(app, Agent) else read_prompt(app.state.task)[0]


def turns_in(messages: list[Any]) -> list[str]:
    return [turn for turn in user_turns(messages) if _DIRECT_CALL not in turn] or [""]


def pause_key(app: Any, pause: str) -> tuple[str, Any]:
    """Key a pause by its conversation too: some interrupts have the same ID in all of them."""
    if isinstance(app, Agent):
        return pause, app.messages[-1].get("tracking_id") if app.messages else None
    return pause, getattr(app.session_manager, "session_id", None)


def awaits_its_session(app: Any, prompt: Any) -> bool:
    """Whether a team is being resumed, and has yet to load the task that it paused in."""
    resumes = not isinstance(app, Agent) and read_prompt(prompt)[1]
    return bool(resumes and app.session_manager and not app.state.task)


async def load_session(team: Any) -> None:
    """Load a team's session early. A SnapshotSessionManager loads in this hook, and only once."""
    event = BeforeMultiAgentInvocationEvent(team)
    for hook in team.hooks.get_callbacks_for(event):
        is_its_own = getattr(hook, "__self__", None) is team.session_manager
        if is_its_own and isawaitable(loading := hook(event)):
            await loading
