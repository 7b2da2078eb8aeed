"""Handoffs that the app's code makes. Each is a turn of the sender, which calls the receiver."""

from __future__ import annotations

import asyncio
from typing import Any

from hopguard.adapters import PatchedCall, user_turns, warn_once
from hopguard.adapters.praisonai import answers
from hopguard.adapters.praisonai.agents import FRAMES, PraisonTurn, turn_of
from hopguard.adapters.praisonai.apps import guard_here
from hopguard.adapters.praisonai.hooks import may_edit_history
from hopguard.adapters.praisonai.models import recall
from hopguard.adapters.praisonai.runs import as_turn, text_of


def in_code(call: PatchedCall) -> Any:
    return _send(call, call["source_agent"], call["prompt"], answers.of_handoff(call))


def typed_in_code(call: PatchedCall) -> Any:
    return _send(call, call["source_agent"], call["payload"], answers.of_handoff(call))


def from_agent(call: PatchedCall) -> Any:
    sender = call.instance
    if FRAMES.get() is None and (guard := guard_here(sender)) and _in_parallel_handoffs():
        warn_once(
            guard,
            f"parallel_handoffs was called for {sender.name!r} through a reference that hopguard "
            "can't wrap, so each handoff is a request of its own. Import it at the top of a "
            "module, under its own name.",
        )
    return _send(call, sender, call["prompt"], answers.of_handoff_to(call))


def in_parallel(call: PatchedCall) -> Any:
    """Run the handoffs with no user's words, since the prompts are the workers' tasks."""
    return _send(call, call["source"], "", answers.of_parallel_handoffs(call))


def _send(call: PatchedCall, sender: Any, words: Any, shape: answers.Shape) -> Any:
    if guard_here(sender) is None or ((held := turn_of(sender)) and not held.ended):
        return call.proceed()

    def hand_off() -> Any:
        # The sender's model isn't called, so we can't see what its hooks would redact. Use its
        # history only if it has no such hooks.
        if isinstance(turn := FRAMES.get(), PraisonTurn) and not may_edit_history(sender):
            recall(turn, user_turns(sender.chat_history))
        return call.proceed()

    return as_turn(sender, text_of(words), call.original, hand_off, shape)


def _in_parallel_handoffs() -> bool:
    try:
        task = asyncio.current_task()
    except RuntimeError:  # the coroutine is made before its loop runs
        return False
    return getattr(task and task.get_coro(), "__qualname__", "").startswith("parallel_handoffs.")
