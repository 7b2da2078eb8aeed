"""Which of the SDK's objects ``instrument`` takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from a2a.client import Client
from a2a.server.agent_execution import AgentExecutor
from a2a.types import AgentCard

from hopguard import ConfigurationError, Guard
from hopguard._callables.signatures import signature_of
from hopguard.adapters.a2a import cards, clients, executors

_KINDS: dict[type, Callable[..., None]] = {
    Client: clients.attach,
    AgentExecutor: executors.attach,
    AgentCard: cards.attach,
}


def attach(app: Any, guard: Guard, **options: Any) -> Any:
    """Guard a client, an executor or a card in place."""
    attach_it = next((fn for kind, fn in _KINDS.items() if isinstance(app, kind)), None)
    if attach_it is None:
        raise ConfigurationError(
            "For A2A, instrument a Client, an AgentExecutor or an AgentCard that you have made."
        )
    try:
        signature_of(attach_it).bind(app, guard, **options)
    except TypeError as error:
        raise ConfigurationError(f"instrument() for a {type(app).__name__}: {error}") from None
    attach_it(app, guard, **options)
    return app
