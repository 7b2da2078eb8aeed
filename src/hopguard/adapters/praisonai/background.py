"""Agents that PraisonAI starts in a thread or a task of their own, and doesn't wait for."""

from __future__ import annotations

import contextvars
import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from hopguard import Guard, Violation
from hopguard.adapters import PatchedCall, Run, mark, warn_once
from hopguard.adapters.praisonai.agents import FRAMES, PraisonFrame, PraisonJob, PraisonSteps
from hopguard.adapters.praisonai.apps import guard_here, require_guardable
from hopguard.adapters.praisonai.failures import failure_in


class _Job:
    """Joins the request where the work is ordered, and keeps it open until the work has ended."""

    def __init__(self, guard: Guard, text: str, sender: str | None = None) -> None:
        run = Run(guard, text)
        run.open(hold=True)
        # PraisonAI drops a job that is cancelled while it waits for its turn.
        weakref.finalize(self, _abandon, run)
        try:
            under = run.start_agent(sender, fixed=True) if sender else None
        except BaseException as error:
            run.close(error)
            raise
        self._frame = PraisonJob(run, under)
        self._context = contextvars.copy_context()

    def call(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def inside() -> Any:
            with self.running():
                return work(*args, **kwargs)

        return self._context.run(inside)

    @contextmanager
    def running(self) -> Iterator[None]:
        run = self._frame.run
        try:
            with run.inside(), self._frame.here():
                yield
        except BaseException as error:
            run.close(error)
            raise
        run.close(failure_in(run))


def _abandon(run: Run) -> None:
    with suppress(Violation):
        run.close(GeneratorExit())


class _StandIn:
    """Takes an agent's place on the way to the thread or the task that starts it."""

    def __init__(self, agent: Any, job: _Job) -> None:
        self._agent, self._job = agent, job

    def __getattr__(self, name: str) -> Any:
        return getattr(self._agent, name)

    def start(self, prompt: Any) -> Any:
        return self._job.call(self._agent.start, prompt)

    async def astart(self, prompt: Any) -> Any:
        with self._job.running():
            return await self._agent.astart(prompt)


def spawn(call: PatchedCall) -> Any:
    """A team's sub-agent. Its sender is the agent whose tool spawns it, or else the team."""
    team, agent, task = call.instance, call["agent"], call["task"]
    guard = guard_here(team) or guard_here(agent)
    if guard is None or not hasattr(agent, "start"):
        return call.proceed()
    require_guardable(agent, guard)
    here = FRAMES.get()
    sender = team.name or "team" if here is None or isinstance(here, PraisonSteps) else None
    job = _Job(guard, str(getattr(task, "description", task)), sender)
    spawned = call.proceed(agent=_StandIn(agent, job))

    def with_agent(record: Any) -> Any:
        record.agent = agent
        return record

    async def awaited() -> Any:
        return with_agent(await spawned)

    return awaited() if inspect.isawaitable(spawned) else with_agent(spawned)


def submit(call: PatchedCall) -> Any:
    """An agent that is given to a ``BackgroundRunner``."""
    agent = call["agent"]
    guard = None if isinstance(agent, _StandIn) else guard_here(agent)
    if guard is None or not hasattr(agent, "start"):
        return call.proceed()
    require_guardable(agent, guard)
    return call.proceed(agent=_StandIn(agent, _Job(guard, str(call["prompt"]))))


def start_job(call: PatchedCall, frame: PraisonFrame) -> Any:
    """Guard only the jobs of ``spawn_subagent``. Any other may be a worker for other users."""
    work = call["func"]
    if getattr(work, "__module__", None) != "praisonaiagents.tools.subagent_tool":
        return call.proceed()
    job = _Job(frame.run.guard, "")
    return call.proceed(func=lambda: job.call(work))


def launch(call: PatchedCall) -> Any:
    """Guard each of a team's agents, since its server calls them and never starts the team."""
    team = call.instance
    if (guard := guard_here(team)) is not None:
        for agent in team.agents:
            mark(agent, guard)
        warn_once(
            guard,
            f"launch() runs each agent of the team {team.name or 'team'!r} as a request of its "
            "own, so they share no limits and later agents don't get the user's words. Serve "
            "team.astart(text) from your own web app instead.",
        )
    return call.proceed()


def memory_flush(call: PatchedCall, frame: PraisonFrame) -> Any:
    result = call.proceed()
    if result.attempted:
        warn_once(
            frame.run.guard,
            f"PraisonAI saves the memory of {call['parent_agent'].name!r} with an agent in a "
            "thread of its own, where no rule or budget applies. Use an async run, or turn off "
            "pre_compaction_memory_flush.",
        )
    return result
