"""The ways in: the methods that set an agent, a team or a flow to work."""

from __future__ import annotations

import contextvars
import functools
import inspect
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from praisonaiagents.agent.agent import Agent
from praisonaiagents.agent.handoff import Handoff, TypedHandoff
from praisonaiagents.agents.agents import AgentTeam
from praisonaiagents.workflows.workflows import AgentFlow

from hopguard import Guard
from hopguard.adapters import Run, user_turns
from hopguard.adapters.praisonai import _marks
from hopguard.adapters.praisonai._models import recall
from hopguard.adapters.praisonai._turns import HERE, Steps, Turn, halting, turn_of, unwrapping

Method = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_CONTEXT = "_hopguard_context"


def guard_for(app: Any) -> Guard | None:
    """Whatever is called inside a guarded run is guarded with it."""
    here = HERE.get()
    return here.run.guard if here else _marks.guard_of(app)


def as_turn(agent: Any, prompt: str, like: Method, call: Callable[[], Any]) -> Any:
    """Make ``call`` part of a turn of ``agent``. It runs as ``like`` does: plain, async or lazy."""
    guard, here = guard_for(agent), HERE.get()
    if guard is None:
        return call()
    if inspect.iscoroutinefunction(like):
        runner: Method = _Entry.coroutine
    else:
        runner = _Entry.generator if inspect.isgeneratorfunction(like) else _Entry.plain
    if isinstance(here, Turn) and here.agent is agent and not here.ended:
        return runner(_Entry(here.run, agent, prompt, turn=here), call)
    _marks.check(agent, guard)
    if isinstance(here, Steps) and not here.ended:
        return runner(_Entry(here.run, agent, prompt, steps=here), call)
    run = Run(guard, prompt, conversation_id=getattr(agent, "_session_id", None))
    return run.call(runner, _Entry(run, agent, prompt), call)


class _Entry:
    """One call of an agent's method: in its running ``turn``, as one of ``steps``, or as a run."""

    def __init__(
        self,
        run: Run,
        agent: Any,
        prompt: str,
        *,
        turn: Turn | None = None,
        steps: Steps | None = None,
    ) -> None:
        self._run, self._agent, self._prompt = run, agent, prompt
        self._turn, self._steps = turn, steps
        # A Halt goes on through the framework's own frames, to the handoff or the team above.
        passes = steps is not None or (turn is not None and not turn.entry)
        self._leaving = nullcontext if passes else unwrapping

    def plain(self, call: Callable[[], Any]) -> Any:
        turn = self._start()
        with self._ending(turn), self._inside(turn):
            return call()

    async def coroutine(self, call: Callable[[], Any]) -> Any:
        turn = self._turn
        if turn is None:
            with self._leaving(), halting():
                running = await self._run.astart_agent(self._agent.name, **self._how())
            turn = Turn(self._agent, running, entry=self._steps is None)
        with self._ending(turn), self._inside(turn):
            return await call()

    def generator(self, call: Callable[[], Any]) -> Generator[Any, None, None]:
        turn, chunks, done = self._start(), call(), object()
        with self._ending(turn):
            try:
                while True:
                    with self._inside(turn):
                        chunk = next(chunks, done)
                    if chunk is done:
                        return
                    yield chunk
            finally:
                with turn.inside():
                    chunks.close()

    def _start(self) -> Turn:
        if self._turn is not None:
            return self._turn
        with self._leaving(), halting():
            running = self._run.start_agent(self._agent.name, **self._how())
        return Turn(self._agent, running, entry=self._steps is None)

    def _how(self) -> Kwargs:
        if self._steps is None:
            return {"task": self._prompt, "said": self._prompt}
        return {"task": self._prompt, "after": self._steps.last, "fixed": True}

    @contextmanager
    def _inside(self, turn: Turn) -> Iterator[None]:
        turn.prompt = self._prompt
        with self._leaving(), turn.inside():
            yield
            with halting():
                turn.check()

    @contextmanager
    def _ending(self, turn: Turn) -> Iterator[None]:
        """Only a step is ended here. Any other turn ends with its run or its handoff."""
        if self._steps is None:
            yield
            return
        try:
            yield
        except Exception as error:
            turn.running.end(error)
            raise
        turn.running.end()
        self._steps.last = turn.running


def _text(method: Method, owner: Any, args: Args, kwargs: Kwargs, *names: str) -> str:
    """Return the words in the first of the parameters ``names`` that the call fills."""
    given = inspect.signature(method).bind(owner, *args, **kwargs).arguments
    value = next((given[name] for name in names if name in given), None)
    if isinstance(value, list):  # messages, or one message's parts
        return "".join((user_turns(value) or user_turns([{"role": "user", "content": value}]))[-1:])
    return "" if value is None else str(value)


def _agent_method(method: Method, agent: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (context := kwargs.pop(_CONTEXT, None)) and HERE.get() is None:
        return context.copy().run(_in_bare_thread, method, agent, *args, **kwargs)
    if guard_for(agent) is None:
        return method(agent, *args, **kwargs)
    prompt = _text(method, agent, args, kwargs, "prompt")
    return as_turn(agent, prompt, method, functools.partial(method, agent, *args, **kwargs))


def _in_bare_thread(method: Method, agent: Any, /, *args: Any, **kwargs: Any) -> Any:
    with unwrapping():
        return _agent_method(method, agent, *args, **kwargs)


def _start(method: Method, agent: Any, /, *args: Any, **kwargs: Any) -> Any:
    """On a terminal, ``start`` calls ``chat`` in a bare thread, which only its keywords reach."""
    if guard_for(agent) is None:
        return method(agent, *args, **kwargs)

    def call() -> Any:
        carried = {_CONTEXT: contextvars.copy_context()} if sys.stdout.isatty() else {}
        return method(agent, *args, **kwargs, **carried)

    return as_turn(agent, _text(method, agent, args, kwargs, "prompt"), method, call)


def _handoff_in_code(method: Method, handoff: Any, /, *args: Any, **kwargs: Any) -> Any:
    """``handoff_to`` and the like: a turn of the sender, in which the receiver is then called."""
    sender: Any = args[0] if args else kwargs.get("source_agent")
    if guard_for(sender) is None or ((held := turn_of(sender)) and not held.ended):
        return method(handoff, *args, **kwargs)

    def call() -> Any:
        if isinstance(turn := HERE.get(), Turn):
            recall(turn, user_turns(sender.chat_history))
        return method(handoff, *args, **kwargs)

    return as_turn(sender, _text(method, handoff, args, kwargs, "prompt", "payload"), method, call)


def _team_method(method: Method, team: Any, /, *args: Any, **kwargs: Any) -> Any:
    guard, here = guard_for(team), HERE.get()
    if guard is None or (isinstance(here, Steps) and not here.ended):
        return method(team, *args, **kwargs)
    _marks.check(team, guard)
    steps = Steps(Run(guard, _text(method, team, args, kwargs, "content", "input")))

    @contextmanager
    def running() -> Iterator[None]:
        try:
            with unwrapping(), steps.here():
                yield
        finally:
            steps.ended = True

    def plain() -> Any:
        with running():
            return method(team, *args, **kwargs)

    async def coroutine() -> Any:
        with running():
            return await method(team, *args, **kwargs)

    return steps.run.call(coroutine if inspect.iscoroutinefunction(method) else plain)


def _clone(method: Method, agent: Any, /, *args: Any, **kwargs: Any) -> Any:
    clone = method(agent, *args, **kwargs)
    if guard := _marks.guard_of(agent):
        _marks.mark(clone, guard)
    return clone


# All but `chat`, `achat` and `_start_stream` lead to those three, but may do so several times and
# with prompts of their own making, which are not new requests.
_AGENT_METHODS = (
    *("chat", "achat", "_start_stream", "iter_stream", "run", "astart"),
    *("run_autonomous", "run_autonomous_async", "run_until", "run_until_async"),
)
HOOKS: list[tuple[type, str, Method]] = [
    *((Agent, name, _agent_method) for name in _AGENT_METHODS),
    (Agent, "start", _start),
    (Agent, "clone_for_channel", _clone),
    *(
        (cls, name, _handoff_in_code)
        for cls in (Handoff, TypedHandoff)
        for name in ("execute_programmatic", "execute_async")
    ),
    (AgentTeam, "start", _team_method),
    (AgentTeam, "astart", _team_method),
    (AgentFlow, "run", _team_method),
    (AgentFlow, "astart", _team_method),
]
