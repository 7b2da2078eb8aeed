"""An agent in control. Decorators and adapters both drive this, and it records what happens."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from opentelemetry.context import Context
from opentelemetry.trace import Span

from hopguard._ask import ask, ask_async
from hopguard._engine import watch
from hopguard._probes import PROBES
from hopguard._session import Session
from hopguard.core import carried, prompts
from hopguard.core.errors import Violation
from hopguard.core.offers import copy_containers
from hopguard.core.policy import NO_RULES
from hopguard.core.records import Handoff, HandoffPackage
from hopguard.core.turns import Arrival, Hop, Offer, Place, Turn
from hopguard.telemetry import _names as names
from hopguard.telemetry._failures import log_failure


class _Ended(NamedTuple):
    """The tag of a turn that has ended. Its next handoff's span still needs a parent."""

    trace_context: Context | None
    package: None = None


_UNTRACED = _Ended(None)


class Acting:
    __slots__ = (
        "_package",
        "_verbatim",
        "echoes",
        "hop",
        "offer",
        "record",
        "session",
        "turn",
        "wrapped",
    )

    def __init__(
        self,
        session: Session,
        turn: Turn,
        parent: Context | None,
        span: Span | None = None,
        faults: Sequence[Violation] = (),
    ) -> None:
        self.session = session
        self.turn = turn
        self.hop = turn.hop  # the one that brought it control
        self.offer: Offer | None = None  # the last handoff that it made
        self.wrapped = False  # a framework's agent, whose decorated function is running
        self._package: HandoffPackage | None = None
        self._verbatim = "unchecked"
        self.echoes = turn.own.echo or session.engine.policy.rules(turn.agent).echo
        self.record = session.recorder.agent(turn, parent, span)
        turn.tag = self
        if faults:
            try:
                session.report(faults, self.record)
            except BaseException as error:
                self.end(error)
                raise
        session.ledger.begin(turn)

    @property
    def package(self) -> HandoffPackage:
        if self._package is None:
            self._package = self.session.ledger.package(self.turn)
        return self._package

    @property
    def trace_context(self) -> Context | None:
        return self.record.context if self.record else None

    def read(self, prompt: Any, instructions: str = "", received: int | None = None) -> Any:
        """Check what the agent is about to read, and return what it is to read instead."""
        for probe in PROBES:
            prompt = probe.prompt(self, prompt)
        seen, status, faults = prompts.review(
            self.session.ledger, self.turn, prompt, instructions, received
        )
        if self._verbatim in ("unchecked", "present") and status != "unchecked":
            self._verbatim = status
        if faults:
            self.session.report(faults, self.record)
        return seen

    def echo(self) -> None:
        if (echo := self.echoes) and self.turn.block.carried:
            try:
                answer = ask(echo, self.package, None)
            except Exception as error:
                return self._echo_failed(error)
            self._check_echo(answer)

    async def echo_async(self) -> None:
        if (echo := self.echoes) and self.turn.block.carried:
            try:
                answer = await ask_async(echo, self.package, None)
            except Exception as error:
                return self._echo_failed(error)
            self._check_echo(answer)

    def _echo_failed(self, error: Exception) -> None:
        if self.session.engine.policy.mode == "enforce":
            raise error
        log_failure("echo", error)

    def _check_echo(self, answer: Any) -> None:
        turn = self.turn
        faults = carried.check_echo(answer, turn.block, turn.agent)
        entered = self.session.ledger.enter(faults, turn.sender, turn.agent, turn.step)
        self.session.report(entered, self.record)

    def hand_off(self, handoff: Handoff | None, reachable: Collection[str] | None = None) -> None:
        for probe in PROBES:
            handoff = probe.handoff(self, handoff)
        session = self.session
        if handoff is None or session.ended:
            return
        session.check()
        if not handoff.receiver and (router := session.engine.router):
            receiver = session.engine.consult("router", router, self._unrouted(handoff))
            handoff = dataclasses.replace(handoff, receiver=receiver)
        offer, faults = session.ledger.hand_off(self.turn, handoff, reachable)
        if offer.hop is None:
            session.report(faults, self.record)
        else:
            announce(session, offer.hop, faults)
        session.ledger.post(offer)
        self.offer = offer

    def _unrouted(self, handoff: Handoff) -> HandoffPackage:
        """Return the package as it stands before anyone is picked to receive it."""
        return dataclasses.replace(
            self.session.ledger.package(self.turn),
            sender=self.turn.agent,
            receiver="",
            reason=handoff.reason or "",
            task=handoff.task or "",
            context=copy_containers(handoff.context or {}),
            hop=self.turn.step.hop + 1,
            input=None,
        )

    def end(self, error: BaseException | None = None) -> None:
        if not self.turn.ended:
            failed = error is not None and not isinstance(error, GeneratorExit)
            self.session.ledger.end(self.turn, failed=failed)
            self.turn.tag = _UNTRACED if self.record is None else _Ended(self.record.context)
            if self.record is not None:
                self.record.set(names.VERBATIM, self._verbatim)
                self.record.end(error)


def start(
    session: Session,
    agent: str,
    place: Place,
    call: Arrival,
    parent: Context | None,
    span: Span | None = None,
) -> Acting:
    """Give ``agent`` control, or raise."""
    session.check()
    ledger = session.ledger
    turn, hop, faults = ledger.arrive(agent, place, call)
    if not ledger.text:
        turn.note = turn.note._replace(request=ledger.asked(place.branch.within) or call.request)
        if hop is not None:
            hop.note = turn.note
    if hop is None:
        return Acting(session, turn, parent, span, faults)
    announce(session, hop, faults)
    return Acting(session, turn, parent, span)


def announce(session: Session, hop: Hop, faults: Sequence[Violation]) -> None:
    """Record a hop that the ledger has checked, and show it to the user's callbacks."""
    engine = session.engine
    record = session.recorder.handoff(hop)
    try:
        if faults:
            session.report(faults, record)
        if engine.before_handoff is not None:
            try:
                engine.consult("before_handoff", engine.before_handoff, _preview(session, hop))
            except BaseException:
                session.ledger.cancel(hop)
                raise
    except BaseException as error:
        if record is not None:
            record.end(error)
        raise
    if record is not None:
        record.end()
    session.recorder.hop_made(hop)
    for probe in PROBES:
        probe.hop(session, hop)
    if engine.on_handoff is not None:
        watch("on_handoff", engine.on_handoff, _preview(session, hop))


def _preview(session: Session, hop: Hop) -> HandoffPackage:
    return session.ledger.package(session.ledger.receive(hop, hop.sender.place, NO_RULES))
