"""Declares on an agent's card that it takes envelopes."""

from __future__ import annotations

from typing import Any

from a2a.extensions.common import find_extension_by_uri
from a2a.types import AgentCard

from hopguard import Guard
from hopguard._remote.sealing import has_keys
from hopguard._remote.tasks import A2A_EXTENSION
from hopguard.adapters import PatchedCall, marks_of, warn_once


def attach(card: AgentCard, guard: Guard) -> None:
    """Add the extension as optional, so a caller without hopguard can still use the agent."""
    if find_extension_by_uri(card, A2A_EXTENSION) or not has_keys(guard._config):
        return
    if card.signatures:
        warn_once(
            guard,
            f"the card of {card.name!r} is signed, so it can't be changed to say that the agent "
            "takes envelopes. Call hopguard.instrument(card, guard) before you sign it.",
        )
        return
    card.capabilities.extensions.add(
        uri=A2A_EXTENSION,
        description="Continues a caller's request, with its limits, from a sealed envelope.",
    )


def new_handler(call: PatchedCall) -> Any:
    for mark in marks_of(call.get("agent_executor")):
        for card in (call.get("agent_card"), call.get("extended_agent_card")):
            if card is not None:
                attach(card, mark.guard)
    return call.proceed()
