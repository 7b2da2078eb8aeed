"""Opens and closes a `Run` around each of the Runner's three methods."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from agents import Agent, RunConfig, Runner, RunState
from agents.run_config import _coerce_run_config  # no public way turns a dict into a RunConfig

from hopguard import ConfigurationError, Guard, Violation
from hopguard.adapters import (
    PatchedCall,
    Run,
    arelay,
    mark,
    marks_of,
    require_same_guard,
    user_turns,
)
from hopguard.adapters.openai_agents.agents import FRAMES, OpenAIFrame, OpenAIRunState
from hopguard.adapters.openai_agents.answers import with_last_turn
from hopguard.adapters.openai_agents.spec import ADAPTER, RUNNER_METHODS

_WORDS = "_hopguard_words"
_SERVER_HISTORY = ("conversation_id", "previous_response_id", "auto_previous_response_id")


class _Forwarding(Runner):
    """Looks up the SDK's methods at each call, because a tracer may patch them after the guard."""

    @classmethod
    async def run(cls, starting_agent: Any, input: Any, **options: Any) -> Any:
        return await super().run(starting_agent, input, **options)

    @classmethod
    def run_sync(cls, starting_agent: Any, input: Any, **options: Any) -> Any:
        return super().run_sync(starting_agent, input, **options)

    @classmethod
    def run_streamed(cls, starting_agent: Any, input: Any, *args: Any, **options: Any) -> Any:
        return super().run_streamed(starting_agent, input, *args, **options)


def attach(runner: Any, guard: Guard) -> Any:
    """Return a guarded subclass. The SDK's own ``Runner`` stays unguarded."""
    if not (isinstance(runner, type) and issubclass(runner, Runner)):
        raise ConfigurationError(
            "For the OpenAI Agents SDK, instrument the Runner class and use what comes back: "
            "Runner = hopguard.instrument(Runner, guard)"
        )
    if marks := marks_of(runner):
        require_same_guard("This Runner", marks[0].guard, guard)
        return runner
    bases = (_Forwarding,) if runner is Runner else (runner, _Forwarding)
    guarded = type(runner.__name__, bases, {"hopguard": guard})
    mark(guarded, guard)
    # Each method is guarded here too. The app's own override, or another library's wrapper on
    # `Runner`, may call the SDK's Runner by name, which has no mark.
    for name, patch in RUNNER_METHODS.items():
        ADAPTER.patch_class(guarded, dataclasses.replace(patch, target=name))
    return guarded


def run_sync(call: PatchedCall) -> Any:
    if (opened := _GuardedRunnerCall.of(call)) is None:
        return call.proceed()
    return opened.run.call(opened.run_sync)


def run(call: PatchedCall) -> Any:
    """Guard ``Runner.run``. Not ``async def``, so the run joins the request it was called in."""
    if (opened := _GuardedRunnerCall.of(call)) is None:
        return call.proceed()
    return opened.run.call(opened.run_async)


def run_streamed(call: PatchedCall) -> Any:
    opened = _GuardedRunnerCall.of(call)
    return call.proceed() if opened is None else opened.stream()


class _GuardedRunnerCall:
    """One call of a Runner method, with the guard's hooks and input filter around the app's."""

    def __init__(self, call: PatchedCall, guard: Guard, aside: bool) -> None:
        given, options, resume = call["input"], call.kwargs, None
        if isinstance(given, RunState):
            # The SDK has no public way to read a state's input or its link to the provider.
            ADAPTER.require(given, "_original_input", *(f"_{key}" for key in _SERVER_HISTORY))
            resume = _pause_key(given.get_interruptions())
            # A handoff's filter rewrites the state's input.
            words = getattr(given, _WORDS, None) or user_turns(given._original_input)
        else:
            words = user_turns(given)
        *earlier, text = words = words or [""]
        session_id = getattr(options.get("session"), "session_id", None)
        conversation = session_id or options.get("conversation_id")
        self.run = Run(
            guard, text, earlier=earlier, conversation_id=conversation, resume=resume, aside=aside
        )

        config = options.get("run_config") or RunConfig()
        if isinstance(config, dict):
            config = _coerce_run_config(config)
        on_server = any(options.get(k) or getattr(given, f"_{k}", None) for k in _SERVER_HISTORY)
        self._state = OpenAIRunState(self.run, words, options.get("hooks"), config, on_server)
        self._call = call

    @classmethod
    def of(cls, call: PatchedCall) -> _GuardedRunnerCall | None:
        frame = FRAMES.get()
        # If a plain function has replaced the classmethod, no class is passed.
        runner = next(iter(call.args), None)
        inherited = frame.state.run.guard if frame and frame.in_tool else None
        guard = ADAPTER.guard_for(runner, inherited)
        if guard is None or isinstance(call.kwargs.get("hooks"), OpenAIRunState):
            return None
        # A guardrail or a hook may start a run on the SDK's own Runner. Only a default guard sees
        # that run, and keeps it apart from the current request.
        by_default = not (inherited or marks_of(runner))
        aside = by_default and frame is not None and frame.state.run.is_current()
        if aside and not _can_act(call["starting_agent"]):
            return None
        return cls(call, guard, aside)

    def run_sync(self) -> Any:
        with FRAMES.at(OpenAIFrame(self._state)):
            return self._note_pause(self._proceed())

    async def run_async(self) -> Any:
        with FRAMES.at(OpenAIFrame(self._state)):
            return self._note_pause(await self._proceed())

    def stream(self) -> Any:
        """Start a streamed run, and close the `Run` when the SDK's task ends.

        The SDK runs a stream in a task of its own, whether or not anyone reads the stream.
        """
        run = self.run
        run.open(hold=True)
        try:
            with run.inside(), FRAMES.at(OpenAIFrame(self._state)):
                result = self._proceed()
            ADAPTER.require(result, "_check_errors", "_stored_exception", "_cancel_mode")
        except BaseException as error:
            run.close(error)
            raise
        task, events, closed = result.run_loop_task, result.stream_events, False

        def close(_: object = None) -> None:
            nonlocal closed
            if task.done() and not closed:
                closed = True
                self._note_pause(result)
                with suppress(Violation):  # `reading` raises it to the stream's reader
                    run.close(_error_of(result, task))

        @contextmanager
        def reading() -> Iterator[None]:
            try:
                yield
            except Violation:
                raise
            except Exception:
                run.check()  # the SDK may have wrapped a violation in its own error
                raise
            finally:
                close()
            if self._state.answer is None:
                run.check()

        task.add_done_callback(close)
        result.stream_events = lambda: arelay(events, whole=reading())
        return result

    def _proceed(self) -> Any:
        state = self._state
        handlers = with_last_turn(state, self._call.kwargs.get("error_handlers"))
        return self._call.proceed(hooks=state, run_config=state.config, error_handlers=handlers)

    def _note_pause(self, result: Any) -> Any:
        if result.interruptions:
            # A state that is loaded from a string has only what the last handoff's filter left.
            left = user_turns(result.to_state()._original_input) or [""]
            self.run.pause(_pause_key(result.interruptions), stored_text=left[-1])
            to_state, words = result.to_state, self._state.words

            def to_state_with_words() -> Any:
                state = to_state()
                setattr(state, _WORDS, words)
                return state

            result.to_state = to_state_with_words
        return result


def _can_act(agent: Any) -> bool:
    # A subclass, or a prompt that is stored at the provider, can bring tools of its own.
    plain = type(agent) is Agent and agent.prompt is None
    return not plain or bool(agent.tools or agent.handoffs or agent.mcp_servers)


def _error_of(result: Any, task: asyncio.Task[Any]) -> BaseException | None:
    """Return the error that a finished stream will raise to its reader, if anyone reads it.

    This uses the SDK's private state, because the task doesn't show the error. The task ends
    normally when ``max_turns`` is exceeded, and is cancelled when a guardrail trips.
    """
    result._check_errors()
    error: BaseException | None = result._stored_exception
    cut_short = result._cancel_mode != "none" and result.final_output is None
    if error is None and (task.cancelled() or cut_short):
        return asyncio.CancelledError()
    return error or task.exception()


def _pause_key(interruptions: list[Any]) -> tuple[str, ...]:
    return tuple(sorted(str(item.call_id) for item in interruptions))
