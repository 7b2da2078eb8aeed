"""An MCP server's door: runs a tool call in its envelope's request, and makes the reply."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from mcp import MCPError

from hopguard import Guard, Violation
from hopguard._remote import calls
from hopguard._remote.continuing import scopes_without
from hopguard._remote.tasks import IncomingTask
from hopguard._runtime.context import apart, enter, leave, open_scope
from hopguard._runtime.request import OpenRequest
from hopguard.adapters import holding, result_for, violation_in
from hopguard.adapters._kit.transport import Admission, TurnedAway, claim
from hopguard.adapters.mcp.messages import GATE
from hopguard.core.gate import EarlierGate


@dataclass
class Visit:
    """What the door and the gate tell each other of a call that has an envelope."""

    request: OpenRequest
    earlier: EarlierGate | None  # what the caller's gate decided; only our first gate uses it
    refusal: Violation | None = None  # the violation that the error result reports


VISIT: ContextVar[Visit | None] = ContextVar("hopguard.mcp.visit", default=None)


class DoorOutcome(NamedTuple):
    result: Any
    error: str | None  # the text of an error result that is to be sent in its place
    meta: dict[str, str]  # to add to whichever is sent


class McpDoor:
    def __init__(
        self, server: object, guard: Guard, require_envelope: bool, max_age: float
    ) -> None:
        self._admission = Admission(guard, require_envelope=require_envelope, max_age=max_age)
        self.config = claim(server, guard, sends=False)
        self.config.follows_tools = True

    async def serve(self, envelope: Any, proceed: Callable[[], Awaitable[Any]]) -> DoorOutcome:
        try:
            incoming = self._admission.admit_task(envelope)
        except TurnedAway as refusal:
            return DoorOutcome(None, refusal.violation.summary, {calls.REJECTED: refusal.cause})
        if incoming is None:
            with self._no_envelope():
                return DoorOutcome(await proceed(), None, {})
        saved = incoming.field(GATE)
        visit = Visit(incoming.request, saved and EarlierGate(*map(saved.get, EarlierGate._fields)))
        try:
            with apart(), holding(VISIT, visit), incoming.inside():
                result = await proceed()
        except Exception as error:
            if (violation := violation_in(error)) is not None:
                return DoorOutcome(None, explain(violation), self._reply(incoming, violation))
            if isinstance(error, MCPError) and isinstance(data := error.data or {}, dict):
                data = {**data, **self._reply(incoming, None)}
                error.error = error.error.model_copy(update={"data": data})
            raise
        return DoorOutcome(result, None, self._reply(incoming, visit.refusal))

    @contextmanager
    def _no_envelope(self) -> Iterator[None]:
        """Run a call with no envelope in the open request, if any, but never in an ended one.

        The SDK runs a handler in its sender's context, so an open request is this call's. It may
        have come in an HTTP header. An ended request is left over from another call.
        """
        entered = None if open_scope(self.config) else enter(scopes_without(self.config), None)
        try:
            yield
        finally:
            if entered is not None:
                leave(entered)

    def _reply(self, incoming: IncomingTask, raised: Violation | None) -> dict[str, str]:
        ledger = incoming.ledger
        # The reply carries the tool-call counts of the last agent's thread. That thread may have
        # started before the root branch counted a call, so copy the root's counts over.
        counts = ledger.ending().repeats.calls
        for call, count in ledger.root.repeats.calls.said().items():
            counts.raise_to(call, count)
        with calls.carried(self.config):
            return {calls.REPLY: incoming.reply_so_far(raised)}
        return {}


def explain(violation: Violation) -> str:
    """Return a violation's text that is safe for any caller: it has nothing that a user wrote."""
    return result_for(violation) if violation.outcome == "corrected" else violation.summary
