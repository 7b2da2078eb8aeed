"""Sends the open request along with an httpx or httpx2 client's calls to the hosts listed.

The client runs its event hooks for each redirect too, so each destination is judged on its own.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from hopguard._api.guard import Guard
from hopguard._remote import calls
from hopguard._remote.calls import OutgoingCall
from hopguard._runtime.config import GuardConfig
from hopguard.adapters._kit.spec import Adapter, made_by
from hopguard.adapters._kit.transport import claim
from hopguard.core.errors import ConfigurationError
from hopguard.core.options import names, require

_PORTS = {"http": 80, "https": 443}


def attach(client: Any, guard: Guard, *, hosts: Iterable[str]) -> Any:
    if isinstance(client, type) or not hasattr(client, "event_hooks"):
        raise ConfigurationError("Instrument an httpx Client or AsyncClient that you have made.")
    listed = parse_hosts(hosts)
    hooks = _ClientHooks(claim(client, guard), listed)
    is_async = inspect.iscoroutinefunction(client.send)
    # Our hooks go nearest the network. The app's own hooks may log headers or raise for a status,
    # so they must not see the envelope or run before a violation is raised.
    client.event_hooks["request"].append(hooks.leave_async if is_async else hooks.leave)
    client.event_hooks["response"].insert(0, hooks.back_async if is_async else hooks.back)
    return client


def parse_hosts(hosts: Iterable[str]) -> list[_Host]:
    listed = [_Host.parse(entry) for entry in names("hosts", hosts)]
    require(bool(listed), "hosts", "the services that share this guard's keys", [])
    return listed


class _Host(NamedTuple):
    scheme: str
    name: str
    port: int | None

    @classmethod
    def parse(cls, entry: str) -> _Host:
        try:
            url = urlsplit(entry.strip() if "://" in entry else f"//{entry.strip()}")
            name, port = url.hostname or "", url.port or _PORTS.get(url.scheme)
            plain = url.path in ("", "/") and not url.query and not set(url.netloc) & set("*@, ")
        except ValueError:
            name, port, plain = "", None, False
        if not (name and plain):
            raise ConfigurationError(
                f"`hosts` has {entry!r}. Each is one name, with no path or wildcard, such as "
                "'billing', 'billing:8000' or 'https://billing.example.com'."
            )
        return cls(url.scheme, name, port)

    def serves(self, url: Any) -> bool:
        return (
            self.name in (url.host.lower(), url.raw_host.decode().lower())
            and self.scheme in ("", url.scheme)
            and self.port in (None, url.port or _PORTS.get(url.scheme))
        )


class _SentCall(NamedTuple):
    outgoing: OutgoingCall
    headers: list[str]  # those that were added to the request


class _ClientHooks:
    def __init__(self, config: GuardConfig, hosts: list[_Host]) -> None:
        self._config = config
        self._hosts = hosts

    def leave(self, request: Any) -> None:
        with calls.carried(self._config):
            if outgoing := self._depart(request):
                _attach(request, outgoing, outgoing.header(calls.HTTP_KEEP).value())

    async def leave_async(self, request: Any) -> None:
        with calls.carried(self._config):
            if outgoing := self._depart(request):
                _attach(request, outgoing, await outgoing.header(calls.HTTP_KEEP).value_async())

    def back(self, response: Any) -> None:
        if (outgoing := _returned(response)) and (reply := response.headers.get(calls.REPLY)):
            outgoing.answered(reply)

    async def back_async(self, response: Any) -> None:
        if (outgoing := _returned(response)) and (reply := response.headers.get(calls.REPLY)):
            await outgoing.answered_async(reply)

    def _depart(self, request: Any) -> OutgoingCall | None:
        _detach(request)  # it may have failed to connect, and be sent again
        if any(host.serves(request.url) for host in self._hosts):
            if outgoing := OutgoingCall.here(self._config):
                outgoing.expect_reply()
            return outgoing
        request.headers.pop(calls.ENVELOPE, None)  # an endpoint may pass on the headers it got
        return None


def _attach(request: Any, outgoing: OutgoingCall, value: str) -> None:
    outgoing.sent = value
    # The far side's own HTTP spans join the trace by these.
    trace = {} if "traceparent" in request.headers else outgoing.data["trace"]
    added = {calls.ENVELOPE: value, **trace}
    request.headers.update(added)
    request._hopguard = _SentCall(outgoing, list(added))


def _detach(request: Any) -> OutgoingCall | None:
    """Take the envelope off again, before a redirect copies the headers."""
    call: _SentCall | None = vars(request).pop("_hopguard", None)
    for name in call.headers if call else ():
        request.headers.pop(name, None)
    return call.outgoing if call else None


def _returned(response: Any) -> OutgoingCall | None:
    outgoing = _detach(response.request)
    if outgoing and response.status_code == 400 and calls.REJECTED in response.headers:
        outgoing.turned_away(response.headers[calls.REJECTED], response.request.url.host)
    return outgoing


ADAPTER = Adapter(distribution="httpx", accepts=made_by("httpx", "httpx2"), attach=attach)
instrument = ADAPTER.instrument
