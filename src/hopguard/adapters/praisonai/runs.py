"""The ways in: the methods that set an agent, a team or a flow to work."""

from __future__ import annotations

import contextvars
import inspect
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from hopguard.adapters import AgentRun, PatchedCall, Run, relay, user_turns
from hopguard.adapters.praisonai import answers
from hopguard.adapters.praisonai.agents import (
    FRAMES,
    PraisonJob,
    PraisonSteps,
    PraisonTurn,
    halting,
    unwrapping,
)
from hopguard.adapters.praisonai.apps import guard_here, require_guardable
from hopguard.adapters.praisonai.caches import scope_cache
from hopguard.adapters.praisonai.failures import note_outcome

Method = Callable[..., Any]
Kwargs = dict[str, Any]

_CONTEXT = "_hopguard_context"


def as_turn(
    agent: Any,
    prompt: str,
    like: Method,
    call: Callable[[], Any],
    shape: answers.Shape | None = None,
) -> Any:
    """Make ``call`` part of a turn of ``agent``. It runs as ``like`` does: plain, async or lazy.

    ``shape`` makes its result from a last answer, in case this call is the whole run.
    """
    guard, here = guard_here(agent), FRAMES.get()
    if guard is None:
        return call()
    if inspect.iscoroutinefunction(like):
        runner: Method = _AgentMethodCall.coroutine
    else:
        runner = (
            _AgentMethodCall.generator
            if inspect.isgeneratorfunction(like)
            else _AgentMethodCall.plain
        )
    if here is not None and not here.run.is_current():
        here = None
    if isinstance(here, PraisonTurn) and here.agent is agent and not here.ended:
        return runner(_AgentMethodCall(here.run, agent, prompt, turn=here), call)
    require_guardable(agent, guard)
    if isinstance(here, PraisonSteps):
        return runner(_AgentMethodCall(here.run, agent, prompt, steps=here), call)
    if isinstance(here, PraisonJob):
        return runner(_AgentMethodCall(here.run, agent, prompt, sender=here.sender), call)
    run = Run(guard, prompt, conversation_id=getattr(agent, "_session_id", None))
    return answers.run_to_answer(run, shape, runner, _AgentMethodCall(run, agent, prompt), call)


class _AgentMethodCall:
    """One call of an agent's method: in its running ``turn``, as one of ``steps``, or as a run."""

    def __init__(
        self,
        run: Run,
        agent: Any,
        prompt: str,
        *,
        turn: PraisonTurn | None = None,
        steps: PraisonSteps | None = None,
        sender: AgentRun | None = None,
    ) -> None:
        self._run, self._agent, self._prompt = run, agent, prompt
        self._turn, self._steps, self._sender = turn, steps, sender
        # In a step or a handoff, let a halt pass up through the framework. Elsewhere, unwrap it.
        passes = steps is not None or (turn is not None and not turn.entry)
        self._leaving = nullcontext if passes else unwrapping

    def plain(self, call: Callable[[], Any]) -> Any:
        turn = self._start()
        with self._ending(turn), self._inside(turn):
            result = call()
            self._check(turn)
            turn.note_result(result)
            note_outcome(turn)
        return result

    async def coroutine(self, call: Callable[[], Any]) -> Any:
        turn = self._turn
        if turn is None:
            with self._leaving(), halting():
                running = await self._run.astart_agent(self._agent.name, **self._how())
            turn = PraisonTurn(self._agent, running, entry=self._steps is None)
        with self._ending(turn), self._inside(turn):
            result = await call()
            self._check(turn)
            turn.note_result(result)
            note_outcome(turn)
        return result

    def generator(self, call: Callable[[], Any]) -> Generator[Any, None, None]:
        turn = self._start()
        with self._ending(turn):
            yield from relay(
                call, step=lambda: self._inside(turn), each=lambda _: self._check(turn)
            )
            self._check(turn)
            note_outcome(turn)

    def _start(self) -> PraisonTurn:
        if self._turn is not None:
            return self._turn
        with self._leaving(), halting():
            running = self._run.start_agent(self._agent.name, **self._how())
        return PraisonTurn(self._agent, running, entry=self._steps is None)

    def _how(self) -> Kwargs:
        if self._steps is None:
            return {"task": self._prompt, "said": self._prompt, "under": self._sender}
        return {"task": self._prompt, "after": self._steps.last, "fixed": True}

    @contextmanager
    def _inside(self, turn: PraisonTurn) -> Iterator[None]:
        turn.prompt = self._prompt
        with self._leaving(), turn.inside():
            yield

    def _check(self, turn: PraisonTurn) -> None:
        with self._leaving(), halting():
            turn.check()

    @contextmanager
    def _ending(self, turn: PraisonTurn) -> Iterator[None]:
        """Only a step is ended here. Any other turn ends with its run or its handoff."""
        if self._steps is None:
            yield
            return
        try:
            with self._steps.step(turn.running):
                yield
        except Exception as error:
            turn.running.end(error)
            raise
        turn.running.end()
        self._steps.last = turn.running


def text_of(value: Any) -> str:
    if isinstance(value, list):  # messages, or one message's parts
        return "".join((user_turns(value) or user_turns([{"role": "user", "content": value}]))[-1:])
    return "" if value is None else str(value)


def agent_method(call: PatchedCall) -> Any:
    if (context := call.kwargs.pop(_CONTEXT, None)) and FRAMES.get() is None:
        return context.copy().run(_in_bare_thread, call)
    if guard_here(call.instance) is None:
        return call.proceed()
    prompt = text_of(call["prompt"])
    return as_turn(call.instance, prompt, call.original, call.proceed, answers.of_agent(call))


def agent_task(call: PatchedCall) -> Any:
    if guard_here(call.instance) is None:
        return call.proceed()
    prompt = text_of(getattr(call["task"], "description", call["task"]))
    return as_turn(call.instance, prompt, call.original, call.proceed, answers.of_agent(call))


def _in_bare_thread(call: PatchedCall) -> Any:
    with unwrapping():
        return agent_method(call)


def agent_start(call: PatchedCall) -> Any:
    """Pass our context in a keyword: on a terminal, ``start`` calls ``chat`` in a bare thread."""
    if guard_here(call.instance) is None:
        return call.proceed()

    def start() -> Any:
        carried = {_CONTEXT: contextvars.copy_context()} if sys.stdout.isatty() else {}
        return call.proceed(**carried)

    return as_turn(
        call.instance, text_of(call["prompt"]), call.original, start, answers.of_agent(call)
    )


def team_method(
    call: PatchedCall,
    words: str | None = "content",
    shape_of: Callable[[PatchedCall], answers.Shape | None] = answers.of_team,
) -> Any:
    guard, here = guard_here(call.instance), FRAMES.get()
    if guard is None or (isinstance(here, PraisonSteps) and here.run.is_current()):
        return call.proceed()
    require_guardable(call.instance, guard)
    steps = PraisonSteps(Run(guard, text_of(call[words]) if words else ""))

    def plain() -> Any:
        with unwrapping(), steps.here():
            return call.proceed()

    async def coroutine() -> Any:
        with unwrapping(), steps.here():
            return await call.proceed()

    body = coroutine if inspect.iscoroutinefunction(call.original) else plain
    return answers.run_to_answer(steps.run, shape_of(call), body)


def team_tasks(call: PatchedCall) -> Any:
    """Guard tasks that the app runs itself. They have no user's words, and no last answer."""
    return team_method(call, None, lambda _: None)


def flow_method(call: PatchedCall) -> Any:
    if guard_here(call.instance) is not None:
        scope_cache(call.instance)
    return team_method(call, "input", answers.of_flow)
