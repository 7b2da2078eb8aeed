"""Sends the open request with a client's tool calls, and takes in the replies."""

from __future__ import annotations

from typing import Any

from mcp import Client, ClientSession, MCPError

from hopguard import Guard, Violation
from hopguard._remote import calls
from hopguard._remote.tasks import OutgoingTask
from hopguard._runtime.config import GuardConfig
from hopguard._runtime.context import SCOPES, open_scope
from hopguard.adapters import result_for, violation_in
from hopguard.adapters._kit.transport import claim, extend
from hopguard.adapters._kit.wrapping import WrappingTool
from hopguard.adapters.mcp.messages import CALL_TOOL, GATE, Message, continues, text_content
from hopguard.adapters.mcp.spec import CLIENTS
from hopguard.core.gate import EarlierGate


def attach(client: Client | ClientSession, guard: Guard) -> Client | ClientSession:
    session = _session_of(client)
    if session is not None:
        CLIENTS.require(session, "_layers")
    sender = _EnvelopeSender(claim(client, guard))
    guard._config.follows_tools = True
    if session is not None:
        # The public list of middleware is read only when a client connects.
        session._layers.append((sender, session))
    if isinstance(client, Client):
        client.middleware = [*(client.middleware or ()), sender]
        extend(client, _PlainExit)
    return client


def _session_of(client: Client | ClientSession) -> ClientSession | None:
    try:
        return client.session if isinstance(client, Client) else client
    except RuntimeError:  # it has yet to connect
        return None


class _PlainExit:
    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> Any:
        """Exit without showing a violation to the client's task groups, which would wrap it."""
        leaving = (None, None, None) if violation_in(error) else (kind, error, trace)
        return await super().__aexit__(*leaving)  # type: ignore[misc]


class _EnvelopeSender:
    """Client middleware. It runs in its caller's task and keeps nothing of a call."""

    def __init__(self, config: GuardConfig) -> None:
        self._config = config

    async def __call__(self, message: Any, call_next: Any) -> Any:
        call = self._depart(message.params) if message.method == CALL_TOOL else None
        if call is None:
            return await call_next(message)
        try:
            result = await call_next(message.with_meta({calls.ENVELOPE: call.envelope}))
        except MCPError as error:
            call.failed(error.data)
            raise
        return call.returned(result)

    def _depart(self, params: Message) -> _SentToolCall | None:
        with calls.carried(self._config):
            if (scope := open_scope(self._config)) and (task := OutgoingTask.here(self._config)):
                return _SentToolCall(task, WrappingTool.here(scope), params)
            if self._config in SCOPES.get():
                self._config.warn_once(
                    "an MCP tool was called after its request had ended, so the call has no "
                    "envelope and no limit follows it. Await the call inside the request."
                )
        return None


class _SentToolCall:
    def __init__(self, task: OutgoingTask, wrapper: WrappingTool | None, params: Message) -> None:
        self._task = task
        self._wrapper = wrapper
        self._tool = tool = params["name"]
        again = continues(params)
        if wrapper is not None:
            earlier = wrapper.pass_on(tool, again=again)
        else:
            earlier = EarlierGate(first_start=[tool]) if again else None
        if earlier is not None:
            task.data[GATE] = earlier._asdict()
        self.envelope = task.seal(proxy=False, polled=False)

    def returned(self, result: Message) -> Message:
        """Return the result without our keys, or raise the violation that stopped the request."""
        meta = result.get("_meta")
        meta = dict(meta) if isinstance(meta, dict) else {}
        failed = bool(result.get("isError"))
        self._settle(failed=failed)
        if not meta.keys() & {calls.REPLY, calls.REJECTED}:
            self._warn_of_no_reply()
            return result
        refusal = self._take(meta)
        result = {**result, "_meta": meta}
        if not meta:
            del result["_meta"]
        if refusal is not None and failed:
            # Use our fuller text. The server's is for any caller, so it omits a constraint's
            # description.
            result["content"] = text_content(result_for(refusal))
        return result

    def failed(self, data: object) -> None:
        self._settle(failed=True)
        if isinstance(data, dict):
            self._take(data)

    def _take(self, meta: Message) -> Violation | None:
        """Remove our keys from ``meta``. Return a refusal that doesn't stop the request, if any."""
        reply, cause = meta.pop(calls.REPLY, None), meta.pop(calls.REJECTED, None)
        request = self._task.request
        hops = request.ledger.total
        try:
            if reply is not None:
                self._task.answered(str(reply))
            elif cause is not None:
                self._task.turned_away(str(cause), "The MCP server")
        except Violation as violation:
            if request.ledger.tripped is not None:
                raise
            return violation
        finally:
            if self._wrapper is not None and request.ledger.total > hops:
                self._wrapper.passed_control()
        return None

    def _settle(self, *, failed: bool) -> None:
        if self._wrapper is not None:
            self._wrapper.settle(self._tool, failed=failed)

    def _warn_of_no_reply(self) -> None:
        self._task.request.config.warn_once(
            "an MCP server sent no reply to an envelope, so it applies no constraint and counts "
            "nothing. Instrument that server, or call it with a client that isn't instrumented."
        )
