"""``guard.run``: call an agent, follow its handoffs, return the first result that is not one."""

from __future__ import annotations

import inspect
from collections.abc import Coroutine, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from hopguard._api.agent import AgentCall, AgentCatalog, DecoratedAgent
from hopguard._api.workflow import WorkflowCall
from hopguard._callables.proxy import decorated_of
from hopguard._callables.signatures import Args, Kwargs, name_of
from hopguard._callables.stepping import run_coroutine, run_plain
from hopguard._runtime.agent import AGENT_PROBES, ActiveAgent, announce
from hopguard._runtime.config import GuardConfig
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
from hopguard.core.records import ConstraintLike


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
                decorated, call = self._call(*self._next)
                if decorated.kind == "coroutine":
                    raise ConfigurationError(
                        f"{decorated.name!r} is async: use `await guard.arun(...)`."
                    )
                with self._step(call):
                    self._result = result = decorated.run(call)
                    if inspect.iscoroutine(result):
                        result.close()
                        raise ConfigurationError(
                            f"{decorated.name!r} returned a coroutine: use guard.arun."
                        )
                    if inspect.isgenerator(result):
                        _refuse_generator(decorated)
        return self._result

    async def _loop_async(self) -> Any:
        with self._ending():
            while self._next is not None:
                decorated, call = self._call(*self._next)
                with self._step(call):
                    result = decorated.run(call)
                    self._result = result = await result if inspect.iscoroutine(result) else result
                    if inspect.isgenerator(result) or inspect.isasyncgen(result):
                        _refuse_generator(decorated)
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
    def _step(self, call: AgentCall) -> Iterator[None]:
        try:
            yield
            self._follow(call)
        except Exception as error:
            self._answer.give_up(error)
            if not isinstance(error, HopLimitExceeded):
                raise
            self._fall_back(call, error)

    def _call(self, agent: Any, text: str) -> tuple[DecoratedAgent, AgentCall]:
        decorated, bound = self._find(agent)
        if decorated.kind in ("generator", "async_generator"):
            _refuse_generator(decorated)
        args, kwargs = _arguments(decorated, bound, text)
        for probe in AGENT_PROBES:
            probe.looping(self.entry.request, decorated.name)
        call = AgentCall(decorated, args, kwargs)
        call.can_retry = False
        return decorated, call

    def _find(self, agent: Any) -> tuple[DecoratedAgent, Args]:
        config = self._config
        if not isinstance(agent, str):
            decorated = decorated_of(getattr(agent, "__func__", agent))
            if (
                isinstance(decorated, DecoratedAgent)
                and decorated.config is config
                and decorated.name
            ):
                return decorated, (agent.__self__,) if inspect.ismethod(agent) else ()
            raise ConfigurationError(
                f"guard.run takes an agent's name or a function under this guard's "
                f"@guard.agent, and {name_of(agent)!r} is neither."
            )
        namesakes = self._catalog.get(agent, []) if agent else []
        if len(namesakes) == 1:
            return namesakes[0], namesakes[0].bound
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
        # In observe mode the ledger has let these pass, but this loop is ours and must end.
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

    def _fall_back(self, call: AgentCall, error: HopLimitExceeded) -> None:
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
