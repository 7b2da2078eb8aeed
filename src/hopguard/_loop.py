"""``guard.run``: call an agent, follow its handoffs, return the first result that is not one."""

from __future__ import annotations

import inspect
from collections.abc import Coroutine, Iterable
from typing import Any

from hopguard._acting import Acting, announce
from hopguard._agent import AgentCall, AgentSite
from hopguard._calls import run_coroutine, run_plain
from hopguard._engine import Engine
from hopguard._opening import Opening
from hopguard._probes import PROBES
from hopguard._signatures import Args, Kwargs, name_of
from hopguard._workflow import WorkflowCall
from hopguard._wrapping import site_of
from hopguard.core import hops
from hopguard.core.constraints import compile_rules
from hopguard.core.errors import ConfigurationError, HopLimitExceeded, UnknownReceiver
from hopguard.core.paths import Step
from hopguard.core.records import ConstraintLike


def run(engine: Engine, agent: Any, text: str, constraints: Iterable[ConstraintLike]) -> Any:
    loop = _Loop(engine, agent, text, constraints)
    return run_plain(WorkflowCall(loop.opening, (), {}), loop.run)


def run_async(
    engine: Engine, agent: Any, text: str, constraints: Iterable[ConstraintLike]
) -> Coroutine[Any, Any, Any]:
    loop = _Loop(engine, agent, text, constraints)
    return run_coroutine(WorkflowCall(loop.opening, (), {}), loop.run_async)


class _Loop:
    def __init__(
        self, engine: Engine, agent: Any, text: str, constraints: Iterable[ConstraintLike]
    ) -> None:
        self._engine = engine
        self.opening = Opening(engine, text, rules=compile_rules(constraints), join=True)
        self._next: tuple[Any, str] | None = agent, text
        self._last: Acting | None = None
        self._fell_back = False

    def run(self) -> Any:
        result = None
        while self._next is not None:
            site, call = self._call(*self._next)
            if site.kind == "coroutine":
                raise ConfigurationError(f"{site.name!r} is async: use `await guard.arun(...)`.")
            try:
                result = site.run(call)
                if inspect.iscoroutine(result):
                    result.close()
                    raise ConfigurationError(f"{site.name!r} returned a coroutine: use guard.arun.")
                if inspect.isgenerator(result):
                    _refuse_generator(site)
                self._follow(call)
            except HopLimitExceeded as error:
                self._fall_back(call, error)
        return result

    async def run_async(self) -> Any:
        result = None
        while self._next is not None:
            site, call = self._call(*self._next)
            try:
                result = site.run(call)
                if inspect.iscoroutine(result):
                    result = await result
                if inspect.isgenerator(result) or inspect.isasyncgen(result):
                    _refuse_generator(site)
                self._follow(call)
            except HopLimitExceeded as error:
                self._fall_back(call, error)
        return result

    def _call(self, agent: Any, text: str) -> tuple[AgentSite, AgentCall]:
        site, bound = self._find(agent)
        if site.kind in ("generator", "async_generator"):
            _refuse_generator(site)
        args, kwargs = _arguments(site, bound, text)
        for probe in PROBES:
            probe.looping(self.opening.session, site.name)
        return site, AgentCall(site, args, kwargs)

    def _find(self, agent: Any) -> tuple[AgentSite, Args]:
        engine = self._engine
        if not isinstance(agent, str):
            site = site_of(getattr(agent, "__func__", agent))
            if isinstance(site, AgentSite) and site.engine is engine and site.name:
                return site, (agent.__self__,) if inspect.ismethod(agent) else ()
            raise ConfigurationError(
                f"guard.run takes an agent's name or a function under this guard's "
                f"@guard.agent, and {name_of(agent)!r} is neither."
            )
        sites = engine.sites.get(agent, []) if agent else []
        if len(sites) == 1:
            return sites[0], sites[0].bound
        if sites:
            raise ConfigurationError(
                f"Two different functions are both the agent {agent!r}, so guard.run can't tell "
                "which to call. Give one of them another name=."
            )
        if engine.policy.knows(agent):
            raise ConfigurationError(
                f"guard.run has no function for {agent!r}. Decorate one with "
                f"@guard.agent(name={agent!r}), or use your own loop under guard.request."
            )
        session = self.opening.session
        fault = hops.unknown_receiver(None, Step(agent), "", engine.policy.names())
        faults = session.ledger.enter([fault], None, agent, Step(agent))
        session.report(faults, session.recorder.workflow)
        raise fault  # in observe mode too: there is nobody to call

    def _follow(self, call: AgentCall) -> None:
        acting = self._last = call.acting
        offer, self._next = acting.offer, None
        # In observe mode the ledger has let these pass, but this loop is ours and must end.
        for hop in (acting.hop, offer and offer.hop):
            for fault in hop.faults if hop and not self._fell_back else ():
                if isinstance(fault, (HopLimitExceeded, UnknownReceiver)):
                    raise fault
        if offer is None or self._fell_back:
            return
        if offer.hop is None:
            raise ConfigurationError(
                f"{acting.turn.agent!r} returned a handoff with no receiver, so guard.run has "
                "nobody to call. Name one, or have Guard(router=...) pick one."
            )
        self._next = offer.hop.step.agent, offer.note.task

    def _fall_back(self, call: AgentCall, error: HopLimitExceeded) -> None:
        fallback, session = self._engine.fallback, self.opening.session
        sender = getattr(call, "acting", self._last)
        joined = self.opening.place is not None
        # An error from some other request, opened inside an agent, is not ours to handle.
        ours = error is session.ledger.tripped or error.mode == "observe"
        if fallback is None or sender is None or joined or self._fell_back or not ours:
            raise error
        self._find(fallback)
        self._fell_back = True
        offer = session.ledger.fall_back(sender.turn, fallback, error)
        if offer.hop is not None:
            announce(session, offer.hop, ())
        session.ledger.post(offer)
        self._next = fallback, f"{session.ledger.text}\n\n{error}"


def _arguments(site: AgentSite, bound: Args, text: str) -> tuple[Args, Kwargs]:
    """Pass the text as the agent's prompt, or else as its one argument."""
    parameters = list(site.signature.parameters.values())[len(bound) :]
    if site.is_method and not bound:
        raise ConfigurationError(
            f"The agent {site.name!r} is a method, and guard.run has no object to call it on. "
            "Guard the bound method instead: guard.agent(obj.method)."
        )
    if site.prompt is not None:
        name = site.prompt.name
        value = [{"role": "user", "content": text}] if name == "messages" else text
        if not parameters or parameters[0].name != name:
            return bound, {name: value}
        if parameters[0].kind is parameters[0].KEYWORD_ONLY:
            return bound, {name: value}
        return (*bound, value), {}
    takes_one = parameters and parameters[0].kind < inspect.Parameter.KEYWORD_ONLY
    return (*bound, text) if takes_one else bound, {}


def _refuse_generator(site: AgentSite) -> None:
    raise ConfigurationError(
        f"{site.name!r} is a generator, and guard.run has nowhere to send what it yields. "
        "Write your own loop under @guard.workflow."
    )
