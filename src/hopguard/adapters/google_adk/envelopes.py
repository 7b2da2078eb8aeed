"""Tells the user when only one end of an A2A call is instrumented."""

from __future__ import annotations

from google.adk.agents import BaseAgent, InvocationContext

from hopguard import Guard
from hopguard._remote.calls import ENVELOPE
from hopguard._remote.tasks import A2A_EXTENSION
from hopguard.adapters import cannot_guard, marks_of, warn_once


def refuse_unopened_envelope(guard: Guard, ctx: InvocationContext) -> None:
    """Refuse a run whose A2A metadata still holds an envelope.

    ADK passes the A2A request's metadata to the run. An instrumented executor removes the envelope.
    """
    given = (ctx.run_config and ctx.run_config.custom_metadata) or {}
    if isinstance(metadata := given.get("a2a_metadata"), dict) and ENVELOPE in metadata:
        cannot_guard(
            guard,
            "An A2A call came with an envelope that nothing has opened, so the caller's limits "
            "and constraints would not hold. Instrument the executor: to_a2a(agent, "
            "agent_executor_factory=lambda runner: "
            "hopguard.instrument(A2aAgentExecutor(runner=runner), guard)).",
        )


def mention_unsent_envelope(guard: Guard, agent: BaseAgent) -> None:
    """Warn if a remote agent's service takes envelopes, but the agent is not instrumented.

    Call this after the agent has run. By then a ``RemoteA2aAgent`` has read the service's card.
    """
    card = getattr(agent, "_agent_card", None)  # nothing public gives it
    extensions = getattr(getattr(card, "capabilities", None), "extensions", None) or ()
    if any(one.uri == A2A_EXTENSION for one in extensions) and not marks_of(agent):
        warn_once(
            guard,
            f"the service behind {agent.name!r} takes envelopes, but is sent none, so this "
            "request's limits and constraints don't reach it. If it shares this guard's keys, "
            "call hopguard.instrument(remote_agent, guard).",
        )
