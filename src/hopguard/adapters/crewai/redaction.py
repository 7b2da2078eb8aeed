"""Follows the user's words through the app's ``before_llm_call`` hooks, which may redact them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hopguard.adapters import PatchedCall
from hopguard.adapters.crewai.descriptions import description_of
from hopguard.adapters.crewai.messages import PLAIN
from hopguard.adapters.crewai.rewrites import Rewrite
from hopguard.adapters.crewai.state import FRAMES, CrewAgentState, CrewRunState, where


def executor_hooks(call: PatchedCall, _: object) -> Any:
    """Watch the executor's hooks. They edit the agent's own list in place, before we restore."""
    here, executor = where(), call["executor_context"]
    if here is None or (seat := here.seat) is None or executor is not seat.executor:
        return call.proceed()
    before = _said(executor.messages)
    hooks = seat.handle.before_hooks(executor.messages, PLAIN)
    executor.messages[:] = hooks.messages
    try:
        with FRAMES.at(replace(here, in_model=True)):  # a model that a hook calls isn't the agent's
            return call.proceed()
    finally:
        executor.messages[:] = hooks.finish(executor.messages)
        _report_edits(here.state, seat, Rewrite(before, _said(executor.messages)))


def provider_hooks(call: PatchedCall, _: object) -> Any:
    """Watch the hooks that the model's client runs for a planned step, after we have restored."""
    here, messages = where(), call["messages"]
    if here is None or (seat := here.seat) is None or here.tool or not isinstance(messages, list):
        return call.proceed()
    before = _said(messages)
    result = call.proceed()
    if (after := _said(messages)) != before:
        _report_edits(here.state, seat, Rewrite(before, after))
    return result


def _said(messages: Sequence[Any]) -> str:
    return "\n".join(one.text for one in map(PLAIN.read, messages) if one and one.is_users)


def _report_edits(state: CrewRunState, seat: CrewAgentState, rewrite: Rewrite) -> None:
    """Report what the hooks did to each user turn, which CrewAI pastes into one long message."""
    agent, task = seat.handle, seat.executor.task
    in_place: dict[str, str] = {}
    # The guard's own copies may be redacted, and then they aren't what was pasted.
    pasted = [agent.package.request, *agent.package.earlier, *state.given]
    for text in dict.fromkeys([*pasted, description_of(task)] if task else pasted):
        if text.strip() and (now := rewrite.of(text.strip())):
            agent.before_hooks([PLAIN.user(text)], PLAIN).finish([PLAIN.user(now.text)])
            if now.in_place:
                in_place[text] = now.text
    agent.screen(lambda text: in_place.get(text, text))
