"""The agent that holds control. Decorators and adapters call it, and it records the spans."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

from opentelemetry.context import Context
from opentelemetry.trace import Span

from hopguard._runtime.callbacks import ask, ask_async, watch
from hopguard._runtime.request import REQUEST_PROBES, OpenRequest
from hopguard.core import carried, prompts
from hopguard.core.budget import Activity
from hopguard.core.errors import Violation
from hopguard.core.handoffs import copy_containers
from hopguard.core.options import NO_RULES
from hopguard.core.prompts import BARE, Delivery, Review
from hopguard.core.records import Handoff, HandoffPackage
from hopguard.core.turns import AgentStart, AgentTurn, CallPosition, Hop, PendingHandoff
from hopguard.telemetry import _names as names
from hopguard.telemetry._failures import log_failure, logger


class AgentProbe:
    """Lets the pytest plugin inject faults into every agent. Override what you need."""

    def looping(self, request: OpenRequest, agent: str) -> None:
        """``guard.run`` is about to call an agent, and will follow its handoff."""

    def handoff(self, sender: ActiveAgent, handoff: Handoff | None) -> Handoff | None:
        """Return the handoff to check in place of the agent's own, which may be ``None``."""
        return handoff

    def prompt(self, receiver: ActiveAgent, prompt: Any) -> Any:
        """Return what an agent is given, before the checks, in place of its prompt."""
        return prompt


AGENT_PROBES: list[AgentProbe] = []


class ActiveAgent:
    __slots__ = (
        "_activity",
        "_package",
        "_verbatim",
        "_would_add",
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
        self.hop = turn.hop  # the hop that gave this agent control
        self.pending: PendingHandoff | None = None  # the last handoff that it made
        # True while the decorated function behind a framework's agent is running.
        self.wrapped = False
        self._activity: Activity | None = None
        self._package: HandoffPackage | None = None
        self._verbatim = "unchecked"
        # What enforcing would add: characters, and whether they include the user's words.
        self._would_add = 0, False
        self.echoes = turn.own.echo or request.config.policy.of(turn.agent).rules.echo
        self.handle = request.recorder.agent(turn, parent, span)
        if violations:
            try:
                request.report(violations, self.handle)
            except BaseException as error:
                self.end(error)
                raise
        request.ledger.begin(turn)

    @property
    def package(self) -> HandoffPackage:
        if self._package is None or not self.turn.ended:
            self._package = self.request.ledger.package_of(self.turn)
        return self._package

    @property
    def trace_context(self) -> Context | None:
        return self.handle.context if self.handle else None

    def read(self, prompt: Any, delivery: Delivery = BARE) -> Review:
        """Check what the agent is about to read, and return what it is to read instead."""
        for probe in AGENT_PROBES:
            prompt = probe.prompt(self, prompt)
        request = self.request
        if request.ledger.policy.mode == "observe":
            review = self._observe(prompt, delivery)
        else:
            review = prompts.review(request.ledger, self.turn, prompt, delivery)
        if self._verbatim in ("unchecked", "present") and review.status != "unchecked":
            self._verbatim = review.status
        if review.lost_attachments:
            logger.warning(
                "attachments=True, but %r reads another message format than the request came in, "
                "so it gets only the words.",
                self.turn.agent,
            )
        if review.violations:
            request.report(review.violations, self.handle)
        return review

    def _observe(self, prompt: Any, delivery: Delivery) -> Review:
        """Note what enforcing would do. The prompt stays as it is, whatever goes wrong."""
        try:
            review = prompts.review(self.request.ledger, self.turn, prompt, delivery)
        except Exception as error:
            log_failure("Reading a prompt", error)
            review = Review(prompt, None, "unchecked")
        characters, words = self._would_add
        self._would_add = characters + review.added, words or review.added_words
        status = "missing" if review.status == "restored" else review.status
        return review._replace(prompt=prompt, instructions=delivery.instructions, status=status)

    def work(self, activity: Activity | None) -> None:
        """Tell the budget's clock what the agent is busy with. ``None`` means that it is idle."""
        if (purse := self.request.ledger.purse) is not None:
            before, self._activity = self._activity, activity and purse.start(activity)
            if before is not None:
                purse.stop(before)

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
        recorded = self.request.ledger.record(violations, turn.sender, turn.agent, turn.node)
        self.request.report(recorded, self.handle)

    def hand_off(
        self,
        handoff: Handoff | None,
        reachable: Collection[str] | None = None,
        picked: bool = False,
    ) -> None:
        for probe in AGENT_PROBES:
            handoff = probe.handoff(self, handoff)
        request = self.request
        if handoff is None or request.ended:
            return
        if (tripped := request.ledger.tripped) is not None:
            raise tripped
        if not handoff.receiver and (router := request.config.router):
            receiver = request.config.consult("router", router, self._unrouted(handoff))
            handoff = dataclasses.replace(handoff, receiver=receiver)
        pending, violations = request.ledger.hand_off(self.turn, handoff, reachable, picked)
        if pending.hop is None:
            request.report(violations, self.handle)
        else:
            announce(request, pending.hop, violations)
        request.ledger.post(pending)
        self.pending = pending

    def check_hand_off(self, handoff: Handoff, reachable: Collection[str]) -> None:
        """Refuse a model's handoff as `hand_off` would, but don't count an allowed one yet."""
        request = self.request
        self.turn.can_be_told = True
        if request.ended or request.ledger.policy.mode == "observe":
            return
        request.check()
        pending, refusals = request.ledger.hand_off(self.turn, handoff, reachable, True, False)
        if refusals and pending.hop is not None:
            announce(request, pending.hop, refusals)

    def _unrouted(self, handoff: Handoff) -> HandoffPackage:
        """Return the package that the router sees: the handoff, with no receiver yet."""
        return dataclasses.replace(
            self.request.ledger.package(self.turn),
            sender=self.turn.agent,
            receiver="",
            reason=self.request.ledger.words.scrub(handoff.reason or ""),
            task=self.request.ledger.words.scrub(handoff.task or ""),
            context=copy_containers(handoff.context or {}),
            hop=self.turn.node.hop + 1,
            input=None,
        )

    def end(self, error: BaseException | None = None) -> None:
        if not self.turn.ended:
            failed = error is not None and not isinstance(error, GeneratorExit)
            self.request.ledger.end(self.turn, failed=failed)
            if self._activity is not None:
                self.work(None)
            if self.handle is not None:
                self.request.recorder.agent_ending(self.handle, self.turn, self._verbatim)
                if self.request.config.policy.mode == "observe":
                    self.handle.set(names.WOULD_ADD, self._would_add[0])
                    self.handle.set(names.WOULD_ADD_WORDS, self._would_add[1])
                self.handle.end(error)


def start_agent(
    request: OpenRequest,
    agent: str,
    position: CallPosition,
    start: AgentStart,
    parent: Context | None,
    span: Span | None = None,
) -> ActiveAgent:
    """Give ``agent`` control, or raise."""
    ledger = request.ledger
    if ledger.tripped is not None:
        raise ledger.tripped
    if agent not in request.config.agents_met:
        request.config.meet_agent(agent)
    if ledger.checks_budget:
        request.report(
            ledger.check_budget(position.branch.within or position.tip.turn),
            request.recorder.workflow,
        )
    turn, hop, violations = ledger.arrive(agent, position, start)
    if start.resumes or not ledger.words.request.original:
        ledger.complete(turn, start)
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
    for probe in REQUEST_PROBES:
        probe.hop(request, hop)
    if config.on_handoff is not None:
        watch("on_handoff", config.on_handoff, _preview(request, hop))


def _preview(request: OpenRequest, hop: Hop) -> HandoffPackage:
    return request.ledger.package(request.ledger.receive(hop, hop.sender.position, NO_RULES))
