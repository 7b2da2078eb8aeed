"""The checks on one hop: receiver, route, input, limits and repeats."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from pydantic import ValidationError

from hopguard.core import corrections
from hopguard.core.constraints import explain, matches
from hopguard.core.errors import (
    HandoffRefused,
    HopLimitExceeded,
    PingPongDetected,
    UnknownReceiver,
    Violation,
    quote,
)
from hopguard.core.paths import SHOWN, PathNode
from hopguard.core.policy import Policy
from hopguard.core.turns import Hop


def who(sender: str | None, receiver: str | None, hop: int) -> str:
    if sender is None:
        return f"The start of {quote(receiver)}"
    target = "" if receiver is None else f" to {quote(receiver)}"
    return f"The handoff from {quote(sender)}{target} (hop {hop})"


def _who(hop: Hop) -> str:
    return who(hop.sender.agent, hop.node.agent, hop.node.hop)


def _path(node: PathNode) -> str:
    return f"Path: {'... > ' if node.hop >= SHOWN else ''}{node.show()}."


def unknown_receiver(
    sender: str | None, node: PathNode, reason: str, names: Iterable[str]
) -> Violation:
    import difflib

    if sender is not None and corrections.is_same_agent(sender, node.agent):
        return UnknownReceiver(
            f"{quote(sender)} tried to hand off to itself (hop {node.hop}), and has no way to do "
            "that. Tell its model to answer, or to pick another agent."
        )
    closest = difflib.get_close_matches(node.agent[:200], list(names), n=1, cutoff=0.5)
    head = f"{who(sender, node.agent, node.hop)} names an agent that doesn't exist."
    fix = f"Did you mean {closest[0]!r}? " if closest else ""
    fix += "If it does exist, decorate it with @guard.agent or list it in Guard(agents=[...])."
    return UnknownReceiver(
        f"{head} Reason given: {reason!r}. {fix}" if reason else f"{head} {fix}",
        summary=f"A handoff from {quote(sender)} names an agent that doesn't exist. {fix}",
    )


def check_route(hop: Hop, policy: Policy) -> Iterator[Violation]:
    sender, receiver = hop.sender, hop.node.agent
    if sender.message.violation is not None:
        yield HandoffRefused(f"{_who(hop)} is refused: the fallback agent can't hand off.")
        return
    # `hands_to` doesn't apply to a fixed step, which the app's author chose, not the sender.
    for routes in () if hop.fixed else policy.limits_on(sender.agent, "hands_to", sender.own):
        if not matches(receiver, routes):
            yield HandoffRefused(
                f"{_who(hop)} is refused: {sender.agent!r} may hand to "
                f"{', '.join(routes) or 'nobody'}. To allow it, add it to that agent's `hands_to`."
            )
            return
    if (wanted := policy.refusing(receiver, sender.agent)) is not None:
        yield HandoffRefused(
            f"{_who(hop)} is refused: {receiver!r} accepts "
            f"{', '.join(map(repr, wanted or ['none']))}. "
            "To allow it, change its `accepts` or the sender's `team`."
        )


def check_input(hop: Hop, policy: Policy) -> Iterator[Violation]:
    """Validate a returned handoff's context, and keep the instance for the receiver."""
    model = policy.rules(hop.node.agent).input_type
    if model is None:
        return
    try:
        hop.message = hop.message._replace(input=model.model_validate(hop.message.context or {}))
    except ValidationError as error:
        head = f"{_who(hop)} has a `context` that is no valid {model.__name__}"
        refusal = HandoffRefused(
            f"{head}: {explain(error)}. Have the sender give these fields.",
            summary=f"{head}.",
            rule="invalid_input",
        )
        advice = (
            f"The handoff was not made, because its input is wrong: {explain(error)}. Try again."
        )
        yield corrections.advise(refusal, advice)


def over_limit(sender: str | None, node: PathNode, limit: str, loop: bool) -> Violation:
    """Build the violation for a hop past ``limit``, a text such as ``"max_hops=8"``."""
    option = limit.partition("=")[0]
    advice = (
        "Its receiver has already had this request: possible ping-pong. "
        f"Give one of the two agents the job, or raise {option} if the run is healthy."
        if loop
        else f"Raise {option} if the run is healthy."
    )
    return HopLimitExceeded(
        f"{who(sender, node.agent, node.hop)} would exceed {limit}. {_path(node)} {advice}",
        ping_pong=loop,
    )


def repeated(hop: Hop, max_repeats: int | None) -> Violation:
    return PingPongDetected(
        f"{_who(hop)} is a ping-pong: the sender has already said the very same thing to this "
        f"receiver max_repeats={max_repeats} times, and no tool has run since. {_path(hop.node)} "
        "Give one of the two agents the job, or raise max_repeats if the run is healthy.",
        ping_pong=True,
    )


def advise(
    hop: Hop, policy: Policy, reachable: Iterable[str] | None, at_limit: bool, knows_all: bool
) -> None:
    """Give each of the hop's violations the advice that tells the sender what to do instead.

    If ``knows_all`` is false, the sender may have other receivers, so the advice lists none.
    """
    sender = hop.sender
    routes = [*policy.limits_on(sender.agent, "hands_to", sender.own)]
    allowed = [
        name
        for name in (policy.names() if reachable is None else reachable)
        if policy.accepts(name, sender.agent) and all(matches(name, one) for one in routes)
    ]
    if sender.message.violation is not None:  # the fallback agent
        allowed = []
    for violation in hop.violations:
        if violation.rule in ("hop_limit", "ping_pong") or (at_limit and violation._advice):
            corrections.advise(violation, corrections.ANSWER_NOW)
        elif violation.rule in ("unknown_receiver", "route_refused"):
            other = corrections.pick_another(
                sender.agent, hop.node.agent, allowed if knows_all else None
            )
            corrections.advise(violation, corrections.ANSWER_NOW if at_limit else other)
