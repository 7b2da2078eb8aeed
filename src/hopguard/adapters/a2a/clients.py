"""Sends the open request with a client's messages, and takes in the replies to it."""

from __future__ import annotations

import copy
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from types import SimpleNamespace
from typing import Any

from a2a.client import Client, ClientCallContext
from a2a.client.service_parameters import ServiceParametersFactory, with_a2a_extensions
from a2a.types import SendMessageRequest, StreamResponse
from a2a.utils.errors import A2AError

from hopguard import Guard
from hopguard._remote import calls
from hopguard._remote.tasks import A2A_EXTENSION, OutgoingTask
from hopguard._runtime.config import GuardConfig
from hopguard._runtime.context import SCOPES
from hopguard.adapters import arelay
from hopguard.adapters._kit.transport import claim
from hopguard.core.options import require

_METHODS = ("send_message", "subscribe", "get_task", "cancel_task", "list_tasks")


def attach(client: Client, guard: Guard, *, proxy: bool = False) -> None:
    require(isinstance(proxy, bool), "proxy", "True or False", proxy)
    caller = _A2aCaller(client, claim(client, guard), proxy)
    vars(client).update({name: getattr(caller, name) for name in _METHODS})


class _A2aCaller:
    """Stands in for a client's methods. It keeps nothing of a call, so requests can share it."""

    def __init__(self, client: Client, config: GuardConfig, proxy: bool) -> None:
        self._sdk = SimpleNamespace(**{name: getattr(client, name) for name in _METHODS})
        self._config = config
        self._proxy = proxy

    async def send_message(
        self, request: SendMessageRequest, *, context: Any = None, **options: Any
    ) -> AsyncIterator[StreamResponse]:
        outgoing, request, context = self._prepare(request, context)
        events = self._sdk.send_message(request, context=context, **options)
        async with aclosing(self._relay(events, outgoing)) as relayed:
            try:
                async for event in relayed:
                    if outgoing and not outgoing.has_reply and _is_news(event, request):
                        self._warn_of_no_reply()
                    yield event
            except A2AError as error:
                self._take(error.data or {}, outgoing)
                raise

    def subscribe(self, *args: Any, **options: Any) -> AsyncIterator[StreamResponse]:
        return self._relay(self._sdk.subscribe(*args, **options), None)

    async def get_task(self, *args: Any, **options: Any) -> Any:
        task = await self._sdk.get_task(*args, **options)
        self._take(task.metadata)
        return task

    async def cancel_task(self, *args: Any, **options: Any) -> Any:
        task = await self._sdk.cancel_task(*args, **options)
        self._take(task.metadata)
        return task

    async def list_tasks(self, *args: Any, **options: Any) -> Any:
        page = await self._sdk.list_tasks(*args, **options)
        for task in page.tasks:
            self._take(task.metadata)
        return page

    def _prepare(
        self, request: SendMessageRequest, context: ClientCallContext | None
    ) -> tuple[OutgoingTask | None, SendMessageRequest, ClientCallContext | None]:
        """Put the envelope on a copy, as the app may send the same request for another user."""
        with calls.carried(self._config):
            if outgoing := OutgoingTask.here(self._config):
                sealed = copy.deepcopy(request)
                sealed.metadata[calls.ENVELOPE] = outgoing.seal(proxy=self._proxy)
                return outgoing, sealed, _with_extension(context or ClientCallContext())
            if self._config in SCOPES.get():
                self._config.warn_once(
                    "an A2A message was sent after its request had ended, so it has no envelope "
                    "and no limit follows it. Await the call before the agent returns. With "
                    "return_immediately, that doesn't wait for the far agent's work."
                )
        return None, request, context

    def _warn_of_no_reply(self) -> None:
        self._config.warn_once(
            "an A2A agent has answered without opening its envelope, so this request's limits and "
            "constraints don't hold there. If the service is yours, call hopguard.instrument on "
            "its AgentExecutor; to instrument its ASGI app is not enough. If it is not, call it "
            "with a client that is not instrumented."
        )

    def _relay(
        self, events: AsyncIterator[StreamResponse], sent: OutgoingTask | None
    ) -> AsyncGenerator[StreamResponse, None]:
        def take(event: StreamResponse) -> None:
            if kind := event.WhichOneof("payload"):
                self._take(getattr(event, kind).metadata, sent)

        return arelay(events, each=take)

    def _take(self, metadata: Any, sent: OutgoingTask | None = None) -> None:
        """Remove hopguard's keys from a response, and raise any violation that they report.

        ``sent`` is the call that this is the direct response to. A poll has none.
        """
        reply, cause = _pop(metadata, calls.REPLY), _pop(metadata, calls.REJECTED)
        if reply and sent and sent.is_answered_by(reply):
            sent.answered(reply)
        elif cause and sent:
            sent.turned_away(cause, "The A2A agent")
        elif reply and (earlier := OutgoingTask.awaiting(self._config, reply)):
            earlier.answered(reply)


def _is_news(event: StreamResponse, request: SendMessageRequest) -> bool:
    """Whether the far executor has published something by now, and so should have replied."""
    if event.HasField("task"):
        return not request.message.task_id  # a task that is resumed may come back as it was stored
    return not event.HasField("artifact_update")


def _pop(metadata: Any, key: str) -> str | None:
    if key not in metadata:
        return None
    value = metadata[key]
    del metadata[key]
    return value if isinstance(value, str) else None


def _with_extension(context: ClientCallContext) -> ClientCallContext:
    asked = ServiceParametersFactory.create_from(
        context.service_parameters, [with_a2a_extensions([A2A_EXTENSION])]
    )
    return context.model_copy(update={"service_parameters": asked})
