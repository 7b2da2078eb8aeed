"""What an agent's model reads, on both of PraisonAI's paths: LiteLLM and the OpenAI client."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from praisonaiagents.llm.llm import LLM
from praisonaiagents.llm.openai_client import OpenAIClient

from hopguard.adapters import hosted_tool_names, user_turns
from hopguard.adapters.praisonai._turns import HERE, Turn, halting

Params = dict[str, Any]

_CLIENTS = ("sync_client", "async_client")
_ON_THE_WAY = ("beta", "chat", "completions", "responses")
_HANDED = "[Handoff from "  # how the prompts begin that other agents left in a history


def recall(turn: Turn, said: list[str]) -> None:
    if turn.entry:
        turn.run.recall(text for text in dict.fromkeys(said) if not text.startswith(_HANDED))


def _checked(params: Params) -> Params:
    """Return the parameters of a Chat Completions or Responses call, as they are to be sent."""
    turn = HERE.get()
    if not isinstance(turn, Turn):
        return params
    key = "messages" if "messages" in params else "input"
    messages, instructions = params.get(key), params.get("instructions") or ""
    with halting():
        turn.check()
        if not isinstance(messages, list) or not _is_the_agents(turn, messages, instructions):
            return params
        for name in _hosted_tools(params):
            turn.running.cannot_gate(name)
        if not turn.has_read:
            turn.has_read = True
            # Only by now has a stored session been loaded. Some paths send the prompt twice.
            recall(turn, [text for text in user_turns(messages)[:-1] if text != turn.prompt])
        seen = turn.running.read(messages, instructions=instructions)
    return params if seen is messages else {**params, key: seen}


def _is_the_agents(turn: Turn, messages: list[Any], instructions: str) -> bool:
    """Tell the agent's own calls from those of a judge or a summariser, on the same client."""
    system = (m.get("content") for m in messages if isinstance(m, dict) and _is_system(m))
    parts = (part for c in system for part in (c if isinstance(c, list) else [{"text": c}]))
    told = "\n".join([instructions, *(str(part.get("text")) for part in parts)])
    if (backstory := turn.agent.backstory) and backstory in told:
        return True
    return any(text.startswith(turn.prompt) for text in user_turns(messages))


def _is_system(message: Params) -> bool:
    return message.get("role") in ("system", "developer")


def _hosted_tools(params: Params) -> list[str]:
    tools = [tool for tool in params.get("tools") or () if isinstance(tool, dict)]
    hosted = [tool for tool in tools if tool.get("type", "function") != "function"]
    names = [name for tool in hosted for name in hosted_tool_names(tool)]
    # Gemini's own tools have no type: {"googleSearch": {}}.
    names += [name for tool in tools if "type" not in tool and len(tool) == 1 for name in tool]
    return [*names, "web_search"] if "web_search_options" in params else names


def _built(method: Callable[..., Params], /, *args: Any, **kwargs: Any) -> Params:
    return _checked(method(*args, **kwargs))


class _Client:
    """Stands in for an OpenAI client, which PraisonAI calls directly from a dozen places."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._target, name)
        if name in ("create", "parse"):
            return lambda **params: found(**_checked(params))
        return _Client(found) if name in _ON_THE_WAY else found


@functools.cache
def wrap_openai_clients() -> None:
    for name in _CLIENTS:
        original = getattr(OpenAIClient, name)

        def get(owner: Any, original: property = original) -> Any:
            client = original.__get__(owner)
            return _Client(client) if isinstance(HERE.get(), Turn) else client

        setattr(OpenAIClient, name, original.getter(get))


USES: list[tuple[type, str]] = [(OpenAIClient, name) for name in _CLIENTS]
HOOKS: list[tuple[type, str, Callable[..., Any]]] = [
    (LLM, "_build_completion_params", _built),
    (LLM, "_build_responses_params", _built),
]
