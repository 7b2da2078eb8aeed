"""An agent in control. Decorators and adapters both drive this, and it records what happens."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from opentelemetry.context import Context
from opentelemetry.trace import Span

from hopguard._runtime.callbacks import ask, ask_async
from hopguard._runtime.config import watch
from hopguard._runtime.probes import PROBES
from hopguard._runtime.request import OpenRequest
from hopguard.core import carried, prompts
from hopguard.core.errors import Violation
from hopguard.core.handoffs import copy_containers
from hopguard.core.policy import NO_RULES
from hopguard.core.records import Handoff, HandoffPackage
from hopguard.core.turns import AgentStart, AgentTurn, CallPosition, Hop, PendingHandoff
from hopguard.telemetry import _names as names
from hopguard.telemetry._failures import log_failure


class _Ended(NamedTuple):
    """The tag of a turn that has ended. Its next handoff's span still needs a parent."""

    trace_context: Context | None
    package: None = None


_UNTRACED = _Ended(None)


class ActiveAgent:
    __slots__ = (
        "_package",
        "_verbatim",
        "echoes",
        "handle",
        "hop",
        "pending",
        "request",
        "turn",
        "wrapped",
    )

    def __init__(
        self,
        request: OpenRequest,
        turn: AgentTurn,
        parent: Context | None,
        span: Span | None = None,
        violations: Sequence[Violation] = (),
    ) -> None:
        self.request = request
        self.turn = turn
        self.hop = turn.hop  # the one that brought it control
        self.pending: PendingHandoff | None = None  # the last handoff that it made
        self.wrapped = False  # a framework's agent, whose decorated function is running
        self._package: HandoffPackage | None = None
        self._verbatim = "unchecked"
        self.echoes = turn.own.echo or request.config.policy.rules(turn.agent).echo
        self.handle = request.recorder.agent(turn, parent, span)
        turn.tag = self
        if violations:
            try:
                request.report(violations, self.handle)
            except BaseException as error:
                self.end(error)
                raise
        request.ledger.begin(turn)

    @property
    def package(self) -> HandoffPackage:
        if self._package is None:
            self._package = self.request.ledger.package(self.turn)
        return self._package

    @property
    def trace_context(self) -> Context | None:
        return self.handle.context if self.handle else None

    def read(self, prompt: Any, instructions: str = "", received: int | None = None) -> Any:
        """Check what the agent is about to read, and return what it is to read instead."""
        for probe in PROBES:
            prompt = probe.prompt(self, prompt)
        seen, status, violations = prompts.review(
            self.request.ledger, self.turn, prompt, instructions, received
        )
        if self._verbatim in ("unchecked", "present") and status != "unchecked":
            self._verbatim = status
        if violations:
            self.request.report(violations, self.handle)
        return seen

    def echo(self) -> None:
        if (echo := self.echoes) and self.turn.constraints.carried:
            try:
                answer = ask(echo, self.package, None)
            except Exception as error:
                return self._echo_failed(error)
            self._check_echo(answer)

    async def echo_async(self) -> None:
        if (echo := self.echoes) and self.turn.constraints.carried:
            try:
                answer = await ask_async(echo, self.package, None)
            except Exception as error:
                return self._echo_failed(error)
            self._check_echo(answer)

    def _echo_failed(self, error: Exception) -> None:
        if self.request.config.policy.mode == "enforce":
            raise error
        log_failure("echo", error)

    def _check_echo(self, answer: Any) -> None:
        turn = self.turn
        violations = carried.check_echo(answer, turn.constraints, turn.agent)
        entered = self.request.ledger.record(violations, turn.sender, turn.agent, turn.node)
        self.request.report(entered, self.handle)

    def hand_off(self, handoff: Handoff | None, reachable: Collection[str] | None = None) -> None:
        for probe in PROBES:
            handoff = probe.handoff(self, handoff)
        request = self.request
        if handoff is None or request.ended:
            return
        request.check()
        if not handoff.receiver and (router := request.config.router):
            receiver = request.config.consult("router", router, self._unrouted(handoff))
            handoff = dataclasses.replace(handoff, receiver=receiver)
        pending, violations = request.ledger.hand_off(self.turn, handoff, reachable)
        if pending.hop is None:
            request.report(violations, self.handle)
        else:
            announce(request, pending.hop, violations)
        request.ledger.post(pending)
        self.pending = pending

    def _unrouted(self, handoff: Handoff) -> HandoffPackage:
        """Return the package as it stands before anyone is picked to receive it."""
        return dataclasses.replace(
            self.request.ledger.package(self.turn),
            sender=self.turn.agent,
            receiver="",
            reason=handoff.reason or "",
            task=handoff.task or "",
            context=copy_containers(handoff.context or {}),
            hop=self.turn.node.hop + 1,
            input=None,
        )

    def end(self, error: BaseException | None = None) -> None:
        if not self.turn.ended:
            failed = error is not None and not isinstance(error, GeneratorExit)
            self.request.ledger.end(self.turn, failed=failed)
            self.turn.tag = _UNTRACED if self.handle is None else _Ended(self.handle.context)
            if self.handle is not None:
                self.handle.set(names.VERBATIM, self._verbatim)
                self.handle.end(error)


def start_agent(
    request: OpenRequest,
    agent: str,
    position: CallPosition,
    call: AgentStart,
    parent: Context | None,
    span: Span | None = None,
) -> ActiveAgent:
    """Give ``agent`` control, or raise."""
    request.check()
    ledger = request.ledger
    turn, hop, violations = ledger.arrive(agent, position, call)
    if not ledger.text:
        turn.message = turn.message._replace(
            stand_in=ledger.asked(position.branch.within) or call.stand_in
        )
        if hop is not None:
            hop.message = turn.message
    if hop is None:
        return ActiveAgent(request, turn, parent, span, violations)
    announce(request, hop, violations)
    return ActiveAgent(request, turn, parent, span)


def announce(request: OpenRequest, hop: Hop, violations: Sequence[Violation]) -> None:
    """Record a hop that the ledger has checked, and show it to the user's callbacks."""
    config = request.config
    handle = request.recorder.handoff(hop)
    try:
        if violations:
            request.report(violations, handle)
        if config.before_handoff is not None:
            try:
                config.consult("before_handoff", config.before_handoff, _preview(request, hop))
            except BaseException:
                request.ledger.cancel(hop)
                raise
    except BaseException as error:
        if handle is not None:
            handle.end(error)
        raise
    if handle is not None:
        handle.end()
    request.recorder.hop_made(hop)
    for probe in PROBES:
        probe.hop(request, hop)
    if config.on_handoff is not None:
        watch("on_handoff", config.on_handoff, _preview(request, hop))


def _preview(request: OpenRequest, hop: Hop) -> HandoffPackage:
    return request.ledger.package(request.ledger.receive(hop, hop.sender.position, NO_RULES))
