"""``guard.run``: call an agent, follow its handoffs, return the first result that is not one."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Coroutine, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from hopguard._api.agent import AgentCall, AgentCatalog, DecoratedAgent
from hopguard._api.workflow import WorkflowCall
from hopguard._callables.definitions import layers_of
from hopguard._callables.proxy import decorated_of
from hopguard._callables.signatures import Args, Kwargs, name_of
from hopguard._callables.stepping import run_coroutine, run_plain
from hopguard._runtime.agent import AGENT_PROBES, ActiveAgent, announce
from hopguard._runtime.config import GuardConfig
from hopguard._runtime.context import FRAMES
from hopguard._runtime.entry import RequestEntry
from hopguard._runtime.recovery import LastAnswer
from hopguard.core import hops
from hopguard.core.constraints import compile_rules
from hopguard.core.errors import (
    ConfigurationError,
    HopLimitExceeded,
    UnknownReceiver,
    Violation,
    violation_in,
)
from hopguard.core.paths import PathNode
from hopguard.core.records import ConstraintLike, Handoff


class _Target(NamedTuple):
    decorated: DecoratedAgent
    bound: Args = ()
    outer: Any = None  # the outermost function, to call instead if other decorators are above ours


class _LoopStep:
    """One agent's turn in the loop. Decorators above ours may call it several times, or never."""

    call: AgentCall | None = None  # the latest

    def __init__(self, target: _Target, text: str) -> None:
        self._target = target
        self.decorated = target.decorated
        self._arguments = _arguments(target.decorated, target.bound, text)
        self._token: Any = None

    def __enter__(self) -> _LoopStep:
        if self._target.outer is not None:
            self.decorated.is_wrapped = True
            self._token = FRAMES.set({**FRAMES.get(), self.decorated: self._adopt})
        return self

    def __exit__(self, *_: object) -> None:
        if self._token is not None:
            FRAMES.reset(self._token)

    def run(self) -> Any:
        args, kwargs = self._arguments
        if self._target.outer is not None:
            return self._target.outer(*args, **kwargs)
        self._adopt(call := AgentCall(self.decorated, args, kwargs))
        return self.decorated.run(call)

    def follows(self, result: Any) -> bool:
        """Whether ``result`` is the agent's own, and not one that a decorator put in its place."""
        if self._target.outer is None:
            return True
        active = getattr(self.call, "active", None)
        if not isinstance(result, Handoff):
            return active is not None and self.decorated.handoff is not None
        if active is None or active.pending is None:
            raise ConfigurationError(
                f"A decorator above @guard.agent returned a handoff for {self.decorated.name!r}, "
                "which the guard has not checked. Put that decorator below @guard.agent."
            )
        return True

    def _adopt(self, call: AgentCall) -> None:
        # A call after the first has begun is the agent calling itself.
        if self.call is None or not self.call.begun:
            self.call, call.can_retry = call, False


class AgentLoop:
    def __init__(
        self,
        config: GuardConfig,
        catalog: AgentCatalog,
        agent: Any,
        text: str,
        constraints: Iterable[ConstraintLike],
    ) -> None:
        self._config = config
        self._catalog = catalog
        self.entry = RequestEntry(config, text, rules=compile_rules(constraints), join=True)
        self._next: tuple[Any, str] | None = agent, text
        self._globals = sys._getframe(2).f_globals  # of the code that called guard.run
        self._last: ActiveAgent | None = None
        self._fell_back = False
        self._result: Any = None
        self._answer: LastAnswer

    def run(self) -> Any:
        return run_plain(WorkflowCall(self.entry, (), {}), self._loop)

    def run_async(self) -> Coroutine[Any, Any, Any]:
        return run_coroutine(WorkflowCall(self.entry, (), {}), self._loop_async)

    def _loop(self) -> Any:
        with self._ending():
            while self._next is not None:
                with self._step(*self._next) as step:
                    self._result = result = step.run()
                    if inspect.iscoroutine(result):
                        result.close()
                        raise ConfigurationError(
                            f"{step.decorated.name!r} is async, or has returned a coroutine: use "
                            "`await guard.arun(...)`."
                        )
                    if inspect.isgenerator(result):
                        _refuse_generator(step.decorated)
        return self._result

    async def _loop_async(self) -> Any:
        with self._ending():
            while self._next is not None:
                with self._step(*self._next) as step:
                    result = step.run()
                    self._result = result = await result if inspect.iscoroutine(result) else result
                    if inspect.isgenerator(result) or inspect.isasyncgen(result):
                        _refuse_generator(step.decorated)
        return self._result

    @contextmanager
    def _ending(self) -> Iterator[None]:
        """Put the guard's last answer in place of a stop, even one that an agent swallowed."""
        ledger = self.entry.request.ledger
        answer = self._answer = LastAnswer(self.entry)
        if self._config.fallback is not None and self.entry.position is None:
            ledger.expect_answer(self, ("hop_limit", "ping_pong"))
        try:
            yield
            self.entry.request.check()
        except Exception as error:
            # In observe mode nothing trips, but this loop still ends at its limits.
            observed = isinstance(error, Violation) and error.mode == "observe"
            text = answer.take(violation_in(error) if observed else ledger.tripped)
            if text is None:
                raise
            self._result = text
        finally:
            ledger.expect_answer(self, ())
            answer.close()

    @contextmanager
    def _step(self, agent: Any, text: str) -> Iterator[_LoopStep]:
        target = self._find(agent) if isinstance(agent, str) else self._given(agent)
        decorated = target.decorated
        if decorated.kind in ("generator", "async_generator"):
            _refuse_generator(decorated)
        step, self._globals = _LoopStep(target, text), decorated.definition.globals
        for probe in AGENT_PROBES:
            probe.looping(self.entry.request, decorated.name)
        try:
            with step:
                yield step
            self._next = None
            if step.follows(self._result) and step.call is not None:
                self._follow(step.call)
        except Exception as error:
            self._answer.give_up(error)
            if not isinstance(error, HopLimitExceeded):
                raise
            self._fall_back(step.call, error)

    def _agent_in(self, outer: Any) -> DecoratedAgent | None:
        agents = (layer for layer in layers_of(outer) if isinstance(layer, DecoratedAgent))
        return next((one for one in agents if one.config is self._config and one.name), None)

    def _given(self, agent: Any) -> _Target:
        function = getattr(agent, "__func__", agent)
        if (decorated := self._agent_in(function)) is None:
            raise ConfigurationError(
                f"guard.run takes an agent's name or a function under this guard's "
                f"@guard.agent, and {name_of(agent)!r} is neither."
            )
        bound = (agent.__self__,) if inspect.ismethod(agent) else ()
        return _Target(decorated, bound, None if decorated_of(function) is decorated else function)

    def _as_defined(self, decorated: DecoratedAgent) -> _Target:
        """Look the agent's function up by its name, to get it with the decorators above ours."""
        definition = decorated.definition
        if decorated.bound:
            return _Target(decorated, decorated.bound)
        # Streamlit runs one script for several users at once, each with globals of its own.
        beside = self._globals.get("__name__") == definition.place[0]
        for named in (self._globals.get(definition.name) if beside else None, definition.named()):
            found = self._agent_in(named)
            if found is decorated or (
                found and found.name == decorated.name and definition.replaces(found.definition)
            ):
                return self._given(named)
        # Python 3.10 can't tell which decorator it is applying. So if the name refers straight to
        # our wrapper, trust that there is no decorator above it.
        is_bare = decorated_of(definition.named()) is not None
        if definition.has_decorators_above and not (is_bare or decorated.is_method):
            self._config.warn_once(
                f"guard.run can't find the decorators above @guard.agent on {decorated.name!r}, so "
                "it skips them. Put them below @guard.agent."
            )
        return _Target(decorated)

    def _find(self, agent: str) -> _Target:
        config = self._config
        namesakes = self._catalog.get(agent, []) if agent else []
        if len(namesakes) == 1:
            return self._as_defined(namesakes[0])
        if namesakes:
            raise ConfigurationError(
                f"Two different functions are both the agent {agent!r}, so guard.run can't tell "
                "which to call. Give one of them another name=."
            )
        if config.policy.knows(agent):
            raise ConfigurationError(
                f"guard.run has no function for {agent!r}. Decorate one with "
                f"@guard.agent(name={agent!r}), or use your own loop under guard.request."
            )
        request = self.entry.request
        violation = hops.unknown_receiver(None, PathNode(agent), "", config.policy.names())
        violations = request.ledger.record([violation], None, agent, PathNode(agent))
        request.report(violations, request.recorder.workflow)
        raise violation  # in observe mode too: there is nobody to call

    def _follow(self, call: AgentCall) -> None:
        active = self._last = call.active
        pending, self._next = active.pending, None
        # In observe mode the ledger lets these violations pass, but our own loop must still end.
        for hop in (active.hop, pending and pending.hop):
            for violation in hop.violations if hop and not self._fell_back else ():
                if isinstance(violation, (HopLimitExceeded, UnknownReceiver)):
                    raise violation
        if pending is None or self._fell_back:
            return
        if pending.hop is None:
            raise ConfigurationError(
                f"{active.turn.agent!r} returned a handoff with no receiver, so guard.run has "
                "nobody to call. Name one, or have Guard(router=...) pick one."
            )
        self._next = pending.hop.node.agent, pending.message.task

    def _fall_back(self, call: AgentCall | None, error: HopLimitExceeded) -> None:
        fallback, request = self._config.fallback, self.entry.request
        sender = getattr(call, "active", self._last)
        joined = self.entry.position is not None
        # An error from some other request, opened inside an agent, is not ours to handle.
        ours = error is request.ledger.tripped or error.mode == "observe"
        if fallback is None or sender is None or joined or self._fell_back or not ours:
            raise error
        self._find(fallback)
        self._fell_back = True
        request.ledger.expect_answer(self, ())
        pending = request.ledger.fall_back(sender.turn, fallback, error)
        if pending.hop is not None:
            announce(request, pending.hop, ())
        request.ledger.post(pending)
        self._next = fallback, f"{request.ledger.text}\n\n{error}"


def _arguments(decorated: DecoratedAgent, bound: Args, text: str) -> tuple[Args, Kwargs]:
    """Pass the text as the agent's prompt, or else as its one argument."""
    parameters = list(decorated.signature.parameters.values())[len(bound) :]
    if decorated.is_method and not bound:
        raise ConfigurationError(
            f"The agent {decorated.name!r} is a method, and guard.run has no object to call it on. "
            "Guard the bound method instead: guard.agent(obj.method)."
        )
    if decorated.prompt is not None:
        name = decorated.prompt.name
        value = [{"role": "user", "content": text}] if name == "messages" else text
        if not parameters or parameters[0].name != name:
            return bound, {name: value}
        if parameters[0].kind is parameters[0].KEYWORD_ONLY:
            return bound, {name: value}
        return (*bound, value), {}
    takes_one = parameters and parameters[0].kind < inspect.Parameter.KEYWORD_ONLY
    return (*bound, text) if takes_one else bound, {}


def _refuse_generator(decorated: DecoratedAgent) -> None:
    raise ConfigurationError(
        f"{decorated.name!r} is a generator, and guard.run has nowhere to send what it yields. "
        "Write your own loop under @guard.workflow."
    )
