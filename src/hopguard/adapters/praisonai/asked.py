"""Tool calls that PraisonAI answers before they come to the gate. They can be a loop too.

It does that when their arguments aren't JSON, and when a hook or an approver refuses them.
"""

from __future__ import annotations

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from hopguard import Violation
from hopguard.adapters import AgentRun, result_for

_BRIDGE = "tool_call"  # PraisonAI's tool search: the call inside it is the one that is gated


@dataclass
class AskedCall:
    id: str = ""
    name: str = ""
    arguments: str = ""

    def has(self, arguments: Any) -> bool:
        with suppress(ValueError):
            return bool(json.loads(self.arguments) == arguments)
        return False


class AskedCalls:
    """The calls in the latest answer of one agent's model that the gate has yet to see."""

    def __init__(self, running: AgentRun) -> None:
        self._running = running
        self._waiting: dict[int, AskedCall] = {}
        self._corrections: dict[str, str] = {}  # by call ID

    def expect(self, calls: list[AskedCall]) -> None:
        self._waiting = {n: call for n, call in enumerate(calls) if call.name != _BRIDGE}

    def reached_gate(self, name: str, arguments: Any) -> None:
        """Tick off a call. If a hook has changed its arguments, any call of that tool will do."""
        named = [(n, call) for n, call in self._waiting.copy().items() if call.name == name]
        for n, _ in sorted(named, key=lambda found: not found[1].has(arguments)):
            if self._waiting.pop(n, None):  # unless a parallel call has just taken it
                return

    def settle(self, messages: list[Any], offered: Collection[str]) -> list[Any]:
        """Report the calls that are left, and return ``messages`` with any corrections in them."""
        waiting, self._waiting = self._waiting, {}
        answered = set(map(_answers, messages)) if waiting else set()
        for call in waiting.values():
            if call.id in answered:  # PraisonAI drops some calls, and never tells the model
                self._report(call, exists=call.name in offered)
        return [self._corrected(item) for item in messages] if self._corrections else messages

    def _report(self, call: AskedCall, *, exists: bool) -> None:
        try:
            self._running.failed_call(call.name, call.arguments, receivers=None if exists else ())
        except Violation as violation:
            if violation.outcome != "corrected":
                raise
            self._corrections[call.id] = result_for(violation)

    def _corrected(self, message: Any) -> Any:
        if (text := self._corrections.get(_answers(message) or "")) is None:
            return message
        return {**message, "output" if "output" in message else "content": text}


def _answers(message: Any) -> str | None:
    """Return the ID of the call whose result this is, in either API."""
    if not isinstance(message, dict):
        return None
    return message.get("call_id" if "output" in message else "tool_call_id")
