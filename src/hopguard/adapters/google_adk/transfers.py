"""Whom an agent can transfer to, and taking back a transfer that the guard refuses."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from google.adk.agents import BaseAgent, LlmAgent
from google.adk.events import Event

from hopguard import Violation
from hopguard.adapters.google_adk.calls import refusal


def receivers(sender: BaseAgent, asked: str) -> list[str]:
    """Name the agents that ADK offers ``sender``, plus the agent ``asked`` for if it exists.

    ADK itself decides whether an agent that it didn't offer can be reached.
    """
    known = list(_names(sender.root_agent))
    if not isinstance(sender, LlmAgent):
        return known
    if not _is_in_a_step(sender):  # only within a step can an agent transfer to itself
        known.remove(sender.name)
    offered = [agent.name for agent in _offered(sender)]
    return offered + [n for n in known if n.lower() == asked.lower() and n not in offered]


def take_back(event: Event, calls: Collection[str | None], error: Violation) -> None:
    """Cancel ``event``'s transfer, and add the refusal to the results of the ``calls`` for it."""
    event.actions.transfer_to_agent = event.actions.transfer_reason = None
    for result in event.get_function_responses():
        if result.id in calls:
            done = {k: v for k, v in (result.response or {}).items() if v is not None}
            result.response = {**done, **refusal(error)}
            event.actions.skip_summarization = None


def _offered(sender: LlmAgent) -> list[BaseAgent]:
    agents, parent = list(sender.sub_agents), sender.parent_agent
    if isinstance(parent, LlmAgent):
        if not sender.disallow_transfer_to_parent:
            agents.append(parent)
        if not sender.disallow_transfer_to_peers:
            agents += [peer for peer in parent.sub_agents if peer.name != sender.name]
    return [a for a in agents if getattr(a, "mode", None) not in ("single_turn", "task")]


def _is_in_a_step(agent: BaseAgent) -> bool:
    parent = agent.parent_agent
    return parent is not None and (not isinstance(parent, LlmAgent) or _is_in_a_step(parent))


def _names(agent: BaseAgent) -> Iterator[str]:
    yield agent.name
    for child in agent.sub_agents:
        yield from _names(child)
