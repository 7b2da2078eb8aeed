"""Opens and closes a `Run` around each of the Runner's three methods."""

from __future__ import annotations

import asyncio
import dataclasses
import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, suppress
from typing import Any

from agents import RunConfig, RunState

from hopguard import Guard, Violation
from hopguard.adapters import Run, user_turns
from hopguard.adapters.openai_agents._watch import Watch

_WORDS = "_hopguard_words"


def is_watched(kwargs: dict[str, Any]) -> bool:
    return isinstance(kwargs.get("hooks"), Watch)


def start(
    guard: Guard,
    method: str,
    original: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs)
    options = {**given.kwargs, **dict(zip(given.arguments, given.args, strict=False))}
    run, watch = _prepare(guard, options)
    if method == "run_streamed":
        return _stream(run, watch, original, options)
    if method == "run_sync":
        return run.call(lambda: _note_pause(run, watch, original(**options)))

    async def call() -> Any:
        return _note_pause(run, watch, await original(**options))

    return run.call(call)


def _prepare(guard: Guard, options: dict[str, Any]) -> tuple[Run, Watch]:
    """Put our hooks and input filter into ``options``, around the app's own."""
    given, resume = options["input"], None
    if isinstance(given, RunState):
        resume = _pause_key(given.get_interruptions())
        # A handoff's filter rewrites the state's input, and the SDK has no public way to read it.
        words = getattr(given, _WORDS, None) or user_turns(given._original_input)
    else:
        words = user_turns(given)
    *earlier, text = words = words or [""]
    session_id = getattr(options.get("session"), "session_id", None)
    conversation = session_id or options.get("conversation_id")
    run = Run(guard, text, earlier=earlier, conversation_id=conversation, resume=resume)

    config = options.get("run_config") or RunConfig()
    if isinstance(config, dict):
        their_filter = config.get("call_model_input_filter")
    else:
        their_filter = config.call_model_input_filter
    if isinstance(their_filter, Watch):  # an agent used as a tool inherits its caller's config
        their_filter = their_filter.their_filter
    on_server = ("conversation_id", "previous_response_id", "auto_previous_response_id")
    server_history = any(options.get(key) or getattr(given, f"_{key}", None) for key in on_server)
    watch = run.state = Watch(run, words, options.get("hooks"), their_filter, server_history)
    options["hooks"] = watch
    options["run_config"] = (
        {**config, "call_model_input_filter": watch}
        if isinstance(config, dict)
        else dataclasses.replace(config, call_model_input_filter=watch)
    )
    return run, watch


def _pause_key(interruptions: list[Any]) -> tuple[str, ...]:
    return tuple(sorted(str(item.call_id) for item in interruptions))


def _note_pause(run: Run, watch: Watch, result: Any) -> Any:
    if result.interruptions:
        run.pause(_pause_key(result.interruptions))
        to_state, words = result.to_state, watch.words

        def to_state_with_words() -> Any:
            state = to_state()
            setattr(state, _WORDS, words)
            return state

        result.to_state = to_state_with_words
    return result


def _stream(run: Run, watch: Watch, original: Callable[..., Any], options: dict[str, Any]) -> Any:
    """The SDK runs a stream in a task of its own, whether or not anyone reads it."""
    run.open(hold=True)
    try:
        with run.inside():
            result = original(**options)
    except BaseException as error:
        run.close(error)
        raise
    task, events, closed = result.run_loop_task, result.stream_events, False

    def close(_: object = None) -> None:
        nonlocal closed
        if task.done() and not closed:
            closed = True
            _note_pause(run, watch, result)
            with suppress(Violation):  # its reader gets it, below
                run.close(asyncio.CancelledError() if task.cancelled() else task.exception())

    async def stream_events() -> AsyncIterator[Any]:
        try:
            async with aclosing(events()) as stream:
                async for event in stream:
                    yield event
        except Violation:
            raise
        except Exception:
            run.check()  # the SDK may have wrapped it
            raise
        finally:
            close()
        run.check()

    task.add_done_callback(close)
    result.stream_events = stream_events
    return result
