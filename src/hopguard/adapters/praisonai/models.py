"""What an agent's model reads, on both of PraisonAI's paths: LiteLLM and the OpenAI client."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from hopguard.adapters import HostedTool, PatchedCall, user_turns
from hopguard.adapters.praisonai.agents import FRAMES, PraisonFrame, PraisonTurn, halting

Params = dict[str, Any]

_ON_THE_WAY = ("beta", "chat", "completions", "responses")
_HANDED = "[Handoff from "  # how the prompts begin that other agents left in a history


def recall(turn: PraisonTurn, said: list[str]) -> None:
    if turn.entry:
        turn.run.recall(text for text in dict.fromkeys(said) if not text.startswith(_HANDED))


def _checked(params: Params) -> Params:
    """Return the parameters of a Chat Completions or Responses call, as they are to be sent."""
    turn = FRAMES.get()
    if not isinstance(turn, PraisonTurn):
        return params
    key = "messages" if "messages" in params else "input"
    messages, instructions = params.get(key), params.get("instructions") or ""
    with halting():
        turn.check()
        if not isinstance(messages, list) or not _is_the_agents(turn, messages, instructions):
            return params
        if not turn.has_read:
            turn.has_read = True
            # Only by now has a stored session been loaded. Some paths send the prompt twice.
            recall(turn, [text for text in user_turns(messages)[:-1] if text != turn.prompt])
        seen = turn.running.before_model(
            messages, tools=_offered(params), instructions=instructions
        )
    return params if seen is messages else {**params, key: seen}


def _is_the_agents(turn: PraisonTurn, messages: list[Any], instructions: str) -> bool:
    """Tell the agent's own calls from those of a judge or a summariser, on the same client."""
    system = (m.get("content") for m in messages if isinstance(m, dict) and _is_system(m))
    parts = (part for c in system for part in (c if isinstance(c, list) else [{"text": c}]))
    told = "\n".join([instructions, *(str(part.get("text")) for part in parts)])
    if (backstory := turn.agent.backstory) and backstory in told:
        return True
    return any(text.startswith(turn.prompt) for text in user_turns(messages))


def _is_system(message: Params) -> bool:
    return message.get("role") in ("system", "developer")


def _offered(params: Params) -> Iterator[HostedTool | Mapping[str, Any]]:
    yield from (tool for tool in params.get("tools") or () if isinstance(tool, Mapping))
    if "web_search_options" in params:
        yield HostedTool("web_search")


def built_params(call: PatchedCall, _: PraisonFrame) -> Params:
    return _checked(call.proceed())


class _CheckedClient:
    """Stands in for an OpenAI client, which PraisonAI calls directly from a dozen places."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._target, name)
        if name in ("create", "parse"):
            return lambda **params: found(**_checked(params))
        return _CheckedClient(found) if name in _ON_THE_WAY else found


def client_property(original: property) -> property:
    def get(owner: Any) -> Any:
        client = original.__get__(owner)
        return _CheckedClient(client) if isinstance(FRAMES.get(), PraisonTurn) else client

    return original.getter(get)
