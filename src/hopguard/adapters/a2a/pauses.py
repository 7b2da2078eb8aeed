"""Keeps a request's counts and constraints while its task waits for the next message.

That message may come from another request, or from a person who sends no envelope.
"""

from __future__ import annotations

from a2a.server.agent_execution import RequestContext

from hopguard._runtime.context import Scope
from hopguard._runtime.pauses import PausedAgent
from hopguard._runtime.request import OpenRequest
from hopguard.core.turns import AgentTurn, CallPosition

_ANY_WORDS = ""  # a pause is keyed by its task alone, since each message has different words


def keep(request: OpenRequest, context: RequestContext, turn: AgentTurn) -> None:
    agents = [PausedAgent.of(turn, None)]
    request.config.pauses.keep(request.ledger, _key(context), _ANY_WORDS, agents, turn.repeats)


def resume(scope: Scope, context: RequestContext) -> None:
    request, branch = scope.request, scope.branch
    pause = request.config.pauses.take(request.ledger, _key(context), _ANY_WORDS, branch.repeats)
    if pause is None:
        request.config.warn_once(
            "an A2A task has resumed from a pause that this process doesn't know, so it has only "
            "the counts and constraints that came with this message. To keep its own, give every "
            "process the same Guard(keys=[...], store=redis.Redis(...))."
        )
    elif not request.sticky:  # there is no envelope, so go on from where the task paused
        branch.move(pause.agents[0].turn(request.ledger, CallPosition(branch)))


def _key(context: RequestContext) -> tuple[str, str | None]:
    return "a2a", context.task_id
