"""Ends a stopped run with the guard's last answer, in the type that its method returns.

The stop has by then come all the way out of PraisonAI, so no hook, task or step runs after it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Generator
from typing import Any

from praisonaiagents.agent.autonomy import AutonomyResult
from praisonaiagents.agent.handoff import HandoffResult
from praisonaiagents.agent.run_outcome import RunOutcome
from praisonaiagents.streaming.events import StreamEvent, StreamEventType

from hopguard.adapters import PatchedCall, Run
from hopguard.adapters.praisonai.failures import close_if_failed

Shape = Callable[[str], Any]
"""Turns the last answer into a method's result. A method that can't return text has ``None``."""

_TYPED = ("output_json", "output_pydantic")
_TYPED_STEP = tuple(prefix + name for prefix in ("", "_", "_yaml_") for name in _TYPED)


def run_to_answer(run: Run, shape: Shape | None, body: Callable[..., Any], *args: Any) -> Any:
    """Like `Run.call`, but a stop ends in the last answer, if the run has one."""
    if shape is not None:
        run.can_answer()
    ending = _Ending(run, shape)
    if inspect.iscoroutinefunction(body):
        return run.call(ending.coroutine, body, *args)
    lazy = inspect.isgeneratorfunction(body)
    return run.call(ending.generator if lazy else ending.plain, body, *args)


class _Ending:
    def __init__(self, run: Run, shape: Shape | None) -> None:
        self._run, self._shape = run, shape

    def plain(self, body: Callable[..., Any], *args: Any) -> Any:
        try:
            result = body(*args)
            if inspect.isgenerator(result):  # from `start(stream=True)`
                return self.generator(lambda: result)
            self._run.check()
        except Exception as error:
            return self._answer(error)
        close_if_failed(self._run)
        return result

    async def coroutine(self, body: Callable[..., Any], *args: Any) -> Any:
        try:
            result = await body(*args)
            self._run.check()
        except Exception as error:
            return self._answer(error)
        close_if_failed(self._run)
        return result

    def generator(self, body: Callable[..., Any], *args: Any) -> Generator[Any, None, None]:
        try:
            yield from body(*args)
        except Exception as error:
            yield self._answer(error)
        else:
            close_if_failed(self._run)

    def _answer(self, error: Exception) -> Any:
        if self._shape is None or (text := self._run.last_answer(error)) is None:
            raise error
        return self._shape(text)


def of_agent(call: PatchedCall) -> Shape | None:
    agent, method, given = call.instance, call.original.__name__, _arguments(call)
    if method.startswith("run_until") or any(map(given.get, _TYPED)):
        return None
    lazy = inspect.isgeneratorfunction(call.original)
    before = _latest(agent)

    def shape(text: str) -> Any:
        # A run that was stopped before its prompt was stored leaves no question to answer.
        if (latest := _latest(agent)) and (latest is not before or latest.get("role") == "user"):
            _store(agent, text, persist=not inspect.iscoroutinefunction(call.original))
        if lazy or (agent.stream if given.get("stream") is None else given["stream"]):
            _emit(agent, text)
        if lazy:
            return text
        if given.get("return_outcome"):
            return RunOutcome.completed(output=text)
        if "autonomous" in method or (method in ("start", "astart") and agent.autonomy_enabled):
            return AutonomyResult(
                success=True,
                output=text,
                completion_reason="fallback_message",
                iterations=0,
                stage="direct",
            )
        return text

    return shape


def of_handoff(call: PatchedCall) -> Shape:
    return lambda text: _handed(call["source_agent"], call.instance.agent, text)


def of_handoff_to(call: PatchedCall) -> Shape:
    return lambda text: _handed(call.instance, call["target_agent"], text)


def of_parallel_handoffs(call: PatchedCall) -> Shape:
    return lambda text: [_handed(call["source"], agent, text) for agent, _ in call["targets"]]


def _handed(sender: Any, receiver: Any, text: str) -> Any:
    return HandoffResult(
        success=True, response=text, source_agent=sender.name, target_agent=receiver.name
    )


def of_team(call: PatchedCall) -> Shape | None:
    """Return a team's `Shape`. There is none for ``return_dict``, which has no overall result."""
    last = list(call.instance.tasks.values())[-1:]
    return None if _arguments(call).get("return_dict") or _is_typed(last) else str


def of_flow(call: PatchedCall) -> Shape | None:
    flow = call.instance
    if _is_typed(flow.steps[-1:]):
        return None
    return lambda text: {
        "output": text,
        "steps": [],
        "variables": dict(flow.variables),
        "status": "completed",
    }


def _is_typed(step: Any) -> bool:
    """Whether a task or a step has typed output, or a loop or a block has such a step."""
    if isinstance(step, (list, tuple)):
        return any(map(_is_typed, step))
    inner = filter(None, (getattr(step, name, None) for name in ("step", "steps")))
    return any(getattr(step, name, None) for name in _TYPED_STEP) or any(map(_is_typed, inner))


def _arguments(call: PatchedCall) -> dict[str, Any]:
    names = inspect.signature(call.original).parameters if len(call.args) > 2 else ()
    return {**dict(zip(names, call.args, strict=False)), **call.kwargs}


def _latest(agent: Any) -> Any:
    return next(reversed(agent.chat_history), None)


def _store(agent: Any, text: str, *, persist: bool) -> None:
    """Store the last answer as PraisonAI would: an async run doesn't write it to the session."""
    agent._append_to_chat_history({"role": "assistant", "content": text})
    if persist:
        agent._persist_message("assistant", text)
    agent._auto_save_session()


def _emit(agent: Any, text: str) -> None:
    """Emit the last answer as stream events, which a front end may read instead of chunks."""
    agent.stream_emitter.emit(StreamEvent(type=StreamEventType.DELTA_TEXT, content=text))
    agent.stream_emitter.emit(StreamEvent(type=StreamEventType.STREAM_END))
