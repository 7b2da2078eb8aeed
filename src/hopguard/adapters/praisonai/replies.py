"""What an agent's model answers: its text, its tool calls and its tokens, whole or streamed."""

from __future__ import annotations

import inspect
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
)
from contextlib import aclosing, closing, contextmanager
from typing import Any

from hopguard.adapters import PatchedCall, arelay, relay
from hopguard.adapters.praisonai.agents import FRAMES, PraisonFrame, PraisonTurn
from hopguard.adapters.praisonai.asked import AskedCall


def _field(item: Any, name: str) -> Any:
    """Read a field from an object or a dict, since LiteLLM gives both."""
    return item.get(name) if isinstance(item, Mapping) else getattr(item, name, None)


class _Reply:
    """Collects one answer, and reports it when it is complete."""

    def __init__(self, turn: PraisonTurn, *, hides_usage: bool = False) -> None:
        self._turn = turn
        self._hides_usage = hides_usage  # we asked for the usage chunk, and PraisonAI can't read it
        self._text: list[str] = []
        self._calls: dict[int, AskedCall] = {}
        self._tokens: int | None = None

    def read(self, answer: Any) -> None:
        """Take in a chat completion, one chunk of one, or an answer of the Responses API."""
        self._tokens = _field(_field(answer, "usage"), "total_tokens") or self._tokens
        for choice in (_field(answer, "choices") or ())[:1]:
            delta = _field(choice, "delta")
            message = delta or _field(choice, "message")
            self._say(_field(message, "content"))
            for place, call in enumerate(_field(message, "tool_calls") or ()):
                index = _field(call, "index") if delta else None
                self._ask(place if index is None else index, call, _field(call, "function"))
        for place, item in enumerate(_field(answer, "output") or ()):
            if _field(item, "type") == "function_call":
                self._ask(place, item, item)
            elif _field(item, "type") == "message":
                for part in _field(item, "content") or ():
                    self._say(_field(part, "text"))

    def report(self) -> None:
        turn, calls = self._turn, list(self._calls.values())
        turn.asked.expect(calls)
        turn.model_error, turn.tool_rounds = None, (turn.tool_rounds or 0) + bool(calls)
        # Where the app may still redact or reject this text, only the agent's result is kept.
        may_change = turn.agent._guardrail_fn or turn.agent._get_model_middleware_manager()
        text = "" if may_change else "".join(self._text)
        turn.running.after_model(text, [call.name for call in calls], self._tokens)

    def watch(self, answer: Any, *, streamed: bool) -> Any:
        """Return what the framework is to get in place of ``answer``."""
        if inspect.isawaitable(answer):
            return self._awaited(answer, streamed=streamed)
        if not streamed:
            self.read(answer)
            self.report()
            return answer
        return self._chunks(answer)

    async def _awaited(self, pending: Awaitable[Any], *, streamed: bool) -> Any:
        with _noting_errors(self._turn):
            answer = await pending
        return self._chunks_async(answer) if streamed else self.watch(answer, streamed=False)

    def _chunks(self, stream: Iterable[Any]) -> Iterator[Any]:
        with _noting_errors(self._turn), closing(relay(stream, each=self.read)) as chunks:
            yield from filter(self._shows, chunks)
        self.report()

    async def _chunks_async(self, stream: AsyncIterable[Any]) -> AsyncIterator[Any]:
        with _noting_errors(self._turn):
            async with aclosing(arelay(stream, each=self.read)) as chunks:
                async for chunk in chunks:
                    if self._shows(chunk):
                        yield chunk
        self.report()

    def _shows(self, chunk: Any) -> bool:
        return not self._hides_usage or bool(_field(chunk, "choices"))

    def _say(self, text: Any) -> None:
        if isinstance(text, str):
            self._text.append(text)

    def _ask(self, index: int, call: Any, function: Any) -> None:
        asked = self._calls.setdefault(index, AskedCall())
        asked.id = _field(call, "call_id") or _field(call, "id") or asked.id
        asked.name = _field(function, "name") or asked.name
        asked.arguments += str(_field(function, "arguments") or "")


@contextmanager
def _noting_errors(turn: PraisonTurn | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if turn is not None:
            turn.model_error = error
        raise


def _awaiting() -> PraisonTurn | None:
    """Return the turn whose own model is being called, and not a judge or a summariser."""
    turn = FRAMES.get()
    return turn if isinstance(turn, PraisonTurn) and turn.calls_its_model else None


def send(create: Callable[..., Any], params: Mapping[str, Any]) -> Any:
    """Call a model, and report its answer. ``create`` may be async."""
    if (turn := _awaiting()) is None:
        return create(**params)
    streamed = bool(params.get("stream"))
    # A server may refuse this option, so ask for usage only if a budget needs it.
    asks_usage = streamed and turn.run.counts_tokens and "stream_options" not in params
    if asks_usage:
        params = {**params, "stream_options": {"include_usage": True}}
    with _noting_errors(turn):
        answer = create(**params)
    return _Reply(turn, hides_usage=asks_usage).watch(answer, streamed=streamed)


def sent_by_litellm(call: PatchedCall, _: PraisonFrame) -> Any:
    return send(call.proceed, call.kwargs)


def responses_stream(call: PatchedCall, _: PraisonFrame) -> Any:
    with _noting_errors(_awaiting()):
        return _report_gathered(call.proceed())


async def responses_stream_async(call: PatchedCall, _: PraisonFrame) -> Any:
    with _noting_errors(_awaiting()):
        return _report_gathered(await call.proceed())


def _report_gathered(gathered: tuple[Any, ...]) -> tuple[Any, ...]:
    """Report a stream that PraisonAI has read itself. Older versions drop the usage."""
    if (turn := _awaiting()) is not None:
        text, calls, response = (*gathered, None)[:3]
        message = {"content": text, "tool_calls": calls}
        whole = {"choices": [{"message": message}], "usage": _field(response, "usage")}
        _Reply(turn).watch(whole, streamed=False)
    return gathered
