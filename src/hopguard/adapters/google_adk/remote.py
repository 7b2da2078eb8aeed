"""ADK's two ends of an A2A call. Each is given to ``hopguard.instrument``, for the A2A adapter."""

from __future__ import annotations

from contextlib import aclosing
from typing import Any

from a2a.server.agent_execution import AgentExecutor  # type: ignore[import-not-found,unused-ignore]
from google.adk.a2a.executor.a2a_agent_executor import A2aAgentExecutor
from google.adk.agents.remote_a2a_agent import RemoteA2aAgent
from google.adk.events import Event

from hopguard import ConfigurationError, Guard, Violation
from hopguard.adapters import (
    Patch,
    PatchedCall,
    Run,
    cannot_guard,
    marks_of,
    require_same_guard,
)
from hopguard.adapters._kit.registry import instrument
from hopguard.adapters._kit.transport import claim
from hopguard.adapters._kit.versions import check_version
from hopguard.adapters.google_adk import runs
from hopguard.adapters.google_adk.frames import FRAMES, Events
from hopguard.adapters.google_adk.spec import ADAPTER


def attach(app: Any, guard: Guard, **options: Any) -> Any:
    if isinstance(app, A2aAgentExecutor):
        _serve(app, guard, options)
    elif isinstance(app, RemoteA2aAgent) and not options:
        # Check now: the client is made during a run, where ADK would turn this error into an event.
        check_version("a2a-sdk", ">=1.4.1")
        ADAPTER.patch_class(RemoteA2aAgent, *_PATCHES)
        claim(app, guard)
    else:
        raise ConfigurationError(
            "For A2A on ADK, instrument an A2aAgentExecutor, or a RemoteA2aAgent with no options."
        )
    return app


def _serve(executor: Any, guard: Guard, options: dict[str, Any]) -> None:
    ADAPTER.require(executor, "_resolve_runner")
    # The executor counts as an agent only if it is given a name. Its runner's agents count.
    served = instrument(_RunnerExecutor(executor, guard), guard, **{"name": None, **options})
    claim(executor, guard, sends=False)
    executor.execute, executor.cancel = served.execute, served.cancel


class _RunnerExecutor(AgentExecutor):  # type: ignore[misc,unused-ignore]
    """Wraps ADK's executor as a plain A2A executor, and puts its runner under the same guard."""

    def __init__(self, executor: A2aAgentExecutor, guard: Guard) -> None:
        self._guard = guard
        self._execute, self._cancel = executor.execute, executor.cancel
        self._resolve_runner = executor._resolve_runner  # the executor may hold only a factory

    async def execute(self, context: Any, event_queue: Any) -> None:
        runs.attach(await self._resolve_runner(), self._guard)
        await self._execute(context, event_queue)

    async def cancel(self, context: Any, event_queue: Any) -> None:
        await self._cancel(context, event_queue)


def _run_of(agent: RemoteA2aAgent) -> Run | None:
    """Return the guarded run that an instrumented agent is in."""
    if not (marks := marks_of(agent)):
        return None
    frame = FRAMES.get()
    if frame is None or frame.position is None:
        cannot_guard(
            marks[0].guard,
            f"{agent.name!r} is instrumented, but the Runner that runs it is not, so there is no "
            "request to send. Call hopguard.instrument(runner, guard) too.",
        )
        return None
    require_same_guard(f"The agent {agent.name!r}", marks[0].guard, frame.state.guard)
    return frame.position.line.run


async def _client(call: PatchedCall) -> Any:
    client = await call.proceed()
    if (run := _run_of(call.instance)) and not marks_of(client):
        instrument(client, run.guard, proxy=True)
    return client


def _events(call: PatchedCall) -> Any:
    run = _run_of(call.instance)
    return call.proceed() if run is None else _raising(run, call.proceed())


async def _raising(run: Run, events: Events) -> Events:
    """ADK turns the client's error into an event. Raise a stop or a correction in its place."""
    refusal = None
    async with aclosing(events):
        # Read to the end, since an agent in task mode yields while it is being closed.
        async for event in events:
            refusal = refusal or _refusal_in(event, run)
            if refusal is None:
                yield event
    if refusal is not None:
        raise refusal


def _refusal_in(event: Event, run: Run) -> Violation | None:
    if not (message := event.error_message):
        return None
    return run.stopped or next((e for e in run.corrections[::-1] if str(e) in message), None)


_PATCHES = (
    Patch(
        "_ensure_resolved",
        _client,
        entry=True,
        why="The agent makes its own client, and its interceptors don't see every response.",
    ),
    Patch(
        "_run_async_impl",
        _events,
        entry=True,
        why="No public hook sees an error of the client before ADK has made an event of it.",
    ),
)
