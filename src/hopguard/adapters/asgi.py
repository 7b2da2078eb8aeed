"""Starts each call of an ASGI app apart from the others, or in the request of its envelope."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import nullcontext
from typing import Any

from hopguard._api.guard import Guard
from hopguard._callables.signatures import signature_of
from hopguard._remote import calls
from hopguard._remote.calls import IncomingCall
from hopguard._remote.sealing import StoreUnavailable
from hopguard._runtime.context import apart
from hopguard.adapters._kit.spec import Adapter, made_by
from hopguard.adapters._kit.transport import Admission, TurnedAway, claim, extend
from hopguard.core.errors import Violation, violation_in
from hopguard.telemetry._failures import logger

Message = MutableMapping[str, Any]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Any, Send], Awaitable[None]]
Headers = list[tuple[bytes, bytes]]

_SERVED = "hopguard.served"  # in an ASGI scope: the guards whose request an outer app has opened


def attach(app: Any, guard: Guard, *, require_envelope: bool = False, max_age: float = 300) -> Any:
    door = _AsgiDoor(Admission(guard, require_envelope=require_envelope, max_age=max_age))
    lifespan = getattr(getattr(app, "router", None), "lifespan_context", None)
    if str(getattr(lifespan, "__module__", "")).startswith("google.adk.a2a."):
        guard._config.warn_once(
            "instrumenting the app from to_a2a guards none of its agents, and opens no A2A "
            "envelope. Instrument the executor: to_a2a(agent, agent_executor_factory=lambda "
            "runner: hopguard.instrument(A2aAgentExecutor(runner=runner), guard))."
        )
    if not hasattr(app, "add_middleware"):
        wrapped = _Wrapped(app, door)
        claim(wrapped, guard, sends=False)
        return wrapped

    # Starlette and FastAPI apps are changed in place, so that they still take routes. Added as
    # middleware, this would sit inside their error handler and not see the responses it sends.
    class GuardedApp:
        async def __call__(self, scope: Message, receive: Any, send: Send) -> None:
            await door.serve(super().__call__, scope, receive, send)  # type: ignore[misc]

    claim(app, guard, sends=False)
    extend(app, GuardedApp)
    return app


class _Wrapped:
    def __init__(self, app: App, door: _AsgiDoor) -> None:
        self.app = app
        self._door = door

    async def __call__(self, scope: Message, receive: Any, send: Send) -> None:
        await self._door.serve(self.app, scope, receive, send)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.app, name)


class _AsgiDoor:
    def __init__(self, admission: Admission) -> None:
        self._admission = admission

    async def serve(self, app: App, scope: Message, receive: Any, send: Send) -> None:
        config = self._admission.config
        if scope["type"] not in ("http", "websocket") or config in scope.get(_SERVED, ()):
            return await app(scope, receive, send)
        with nullcontext() if _SERVED in scope else apart():
            scope.setdefault(_SERVED, ())
            await self._admit(app, scope, receive, send)

    async def _admit(self, app: App, scope: Message, receive: Any, send: Send) -> None:
        values = [v for name, v in scope["headers"] if name.lower() == calls.ENVELOPE.encode()]
        try:
            header = b",".join(values).decode("latin-1") if values else None
            incoming = await self._admission.admit_async(header)
        except TurnedAway as refusal:
            violation, cause = (
                refusal.violation,
                [(calls.REJECTED.encode(), refusal.cause.encode())],
            )
            return await _refuse(scope, send, 400, violation.rule, violation.summary, cause)
        except StoreUnavailable as error:
            logger.error("%s", error)
            return await _refuse(scope, send, 503, "store_unavailable", str(error), [])
        if incoming is None:
            with self._admission.inside(None):
                return await app(scope, receive, send)
        scope[_SERVED] = (*scope[_SERVED], self._admission.config)
        if scope["type"] == "http":
            return await _Response(incoming, scope, send).serve(app, receive)
        with incoming.inside():
            await app(scope, receive, send)


class _Response:
    """Holds back the app's status and headers until the reply that goes with them is known."""

    def __init__(self, incoming: IncomingCall, scope: Message, send: Send) -> None:
        self._incoming = incoming
        self._scope = scope
        self._send = send
        self._held: list[Message] = []
        self._started = False

    async def serve(self, app: App, receive: Any) -> None:
        incoming = self._incoming
        try:
            with incoming.inside():
                await app(self._scope, receive, self._take)
        except Exception as error:
            violation = violation_in(error)
            if self._started or violation not in incoming.ledger.violations or violation is None:
                await self._flush()
                raise  # in mid-stream, the server breaks the connection
            # The summary holds nothing that a user or a model wrote. The rest is sealed.
            reply = await self._reply(violation)
            await _refuse(self._scope, self._send, 403, violation.rule, violation.summary, reply)
        else:
            await self._flush()

    async def _take(self, message: Message) -> None:
        request = self._incoming.request
        if self._started:
            if message["type"] == "http.response.body" and not message.get("more_body"):
                request.check()  # a stream that tripped must not end as if it were whole
            return await self._send(message)
        if not self._held and message["type"] != "http.response.start":
            return await self._send(message)
        self._held.append(message)
        # A stream's agent starts with its first chunk, after the headers have been handed over.
        if len(self._held) > 1:
            request.check()
            # For a blocked tool, a framework sends its 500 before it raises. So hold a 500 back.
            if self._held[0]["status"] != 500 or not request.ledger.violations:
                await self._flush()

    async def _flush(self) -> None:
        if self._held:
            (start, *rest), self._held = self._held, []
            # A proxying endpoint may have copied these from the answer to a call of its own.
            ours = (calls.REPLY.encode(), calls.REJECTED.encode())
            headers = [pair for pair in start.get("headers", ()) if pair[0].lower() not in ours]
            start = {**start, "headers": headers + await self._reply(None)}
            self._started = True
            for message in (start, *rest):
                await self._send(message)

    async def _reply(self, raised: Violation | None) -> Headers:
        with calls.carried(self._incoming.request.config):
            value = await self._incoming.reply(raised).value_async()
            return [(calls.REPLY.encode(), value.encode())]
        return []


async def _refuse(
    scope: Message, send: Send, status: int, rule: str, detail: str, headers: Headers
) -> None:
    if scope["type"] == "websocket":
        return await send({"type": "websocket.close", "code": 1008})  # a 403, before the handshake
    body = json.dumps({"error": rule, "detail": detail}).encode()
    headers = [
        (b"content-type", b"application/json"),
        (b"content-length", b"%d" % len(body)),
        *headers,
    ]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


def _is_asgi(app: Any) -> bool:
    if made_by("starlette")(app):
        return True
    try:
        names = list(signature_of(app).parameters)
    except TypeError:  # it can't be called
        return False
    return not isinstance(app, type) and names[1:] == ["receive", "send"]


ADAPTER = Adapter(distribution="starlette", accepts=_is_asgi, attach=attach)
instrument = ADAPTER.instrument
