"""What an agent's model reads, on both of PraisonAI's paths: LiteLLM and the OpenAI client."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from hopguard.adapters import HostedTool, PatchedCall, user_turns
from hopguard.adapters.praisonai.agents import (
    FRAMES,
    PraisonAside,
    PraisonFrame,
    PraisonTurn,
    halting,
)
from hopguard.adapters.praisonai.formats import PraisonChat, PraisonResponses
from hopguard.adapters.praisonai.replies import send

Params = dict[str, Any]

_ON_THE_WAY = ("beta", "chat", "completions", "responses")
_HANDED = "[Handoff from "  # starts each prompt that another agent left in a history


def recall(turn: PraisonTurn, said: list[str]) -> None:
    if turn.entry:
        latest = list(dict.fromkeys(reversed(said)))
        turn.run.recall(text for text in reversed(latest) if not text.startswith(_HANDED))


def _checked(params: Params, *, takes_system: bool = True) -> Params:
    """Return the parameters of a Chat Completions or Responses call, as they are to be sent."""
    turn = FRAMES.get()
    if not isinstance(turn, PraisonTurn):
        return params
    is_chat = "messages" in params
    key = "messages" if is_chat else "input"
    messages, told = params.get(key), params.get("instructions") or ""
    with halting():
        turn.check()
        turn.calls_its_model = False
        if not isinstance(messages, list) or not _is_the_agents(turn, messages, told):
            return params
        turn.calls_its_model = True
        if not turn.has_read:
            turn.has_read = True
            # Only by now has a stored session been loaded, and been past the app's redaction.
            # Some paths send the prompt twice.
            *said, _ = user_turns(messages) or [""]
            recall(turn, [text for text in said if text not in (turn.prompt, turn.edited_prompt)])
        takes_system = takes_system and turn.agent.use_system_prompt
        seen = turn.running.before_model(
            turn.asked.settle(messages, _tool_names(params)),
            (PraisonChat if is_chat else PraisonResponses)(takes_system=takes_system),
            instructions=told if told or (takes_system and not is_chat) else None,
            tools=_offered(params),
        )
    changes = {"instructions": seen.instructions} if (seen.instructions or "") != told else {}
    return {**params, key: seen.messages, **changes}


def _is_the_agents(turn: PraisonTurn, messages: list[Any], instructions: str) -> bool:
    """Tell the agent's own calls from those of a judge or a summariser, on the same client."""
    system = (m.get("content") for m in messages if isinstance(m, dict) and _is_system(m))
    parts = (part for c in system for part in (c if isinstance(c, list) else [{"text": c}]))
    told = "\n".join([instructions, *(str(part.get("text")) for part in parts)])
    if (backstory := turn.agent.backstory) and backstory in told:
        return True
    prompts = (turn.prompt, turn.edited_prompt or turn.prompt)
    return any(text.startswith(prompts) for text in user_turns(messages))


def _is_system(message: Params) -> bool:
    return message.get("role") in ("system", "developer")


def _offered(params: Params) -> Iterator[HostedTool | Mapping[str, Any]]:
    yield from (tool for tool in params.get("tools") or () if isinstance(tool, Mapping))
    if "web_search_options" in params:
        yield HostedTool("web_search")


def _tool_names(params: Params) -> list[str]:
    tools = (tool for tool in params.get("tools") or () if isinstance(tool, Mapping))
    return [(tool.get("function") or tool).get("name", "") for tool in tools]


def built_params(call: PatchedCall, _: PraisonFrame) -> Params:
    return _checked(call.proceed(), takes_system=not call.instance._needs_system_message_skip())


def advisers(call: PatchedCall, frame: PraisonFrame) -> Any:
    """Restore nothing for a panel's reference models: their advice is cached across users."""
    with (PraisonAside(frame) if isinstance(frame, PraisonTurn) else frame).here():
        return call.proceed()


async def advisers_async(call: PatchedCall, frame: PraisonFrame) -> Any:
    with (PraisonAside(frame) if isinstance(frame, PraisonTurn) else frame).here():
        return await call.proceed()


class _CheckedClient:
    """Stands in for an OpenAI client, which PraisonAI calls directly from a dozen places."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._target, name)
        if name in ("create", "parse"):
            return lambda **params: send(found, _checked(params))
        return _CheckedClient(found) if name in _ON_THE_WAY else found


def client_property(original: property) -> property:
    def get(owner: Any) -> Any:
        client = original.__get__(owner)
        return _CheckedClient(client) if isinstance(FRAMES.get(), PraisonTurn) else client

    return original.getter(get)
