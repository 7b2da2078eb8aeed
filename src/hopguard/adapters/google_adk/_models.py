"""What a model is about to read, once the app's plugins and callbacks have finished with it."""

from __future__ import annotations

from typing import Any

from google.adk.flows.llm_flows.context._fencing import OTHER_AGENT_CONTEXT_PREAMBLE
from google.adk.models.llm_request import LlmRequest
from google.genai import types

from hopguard.adapters import AgentRun
from hopguard.adapters.google_adk._here import HERE

# The fields of a request's tool that switch on something at the provider, and ADK's name for each.
_HOSTED = {
    "google_search": "google_search",
    "google_search_retrieval": "google_search",
    "enterprise_web_search": "enterprise_web_search",
    "google_maps": "google_maps",
    "url_context": "url_context",
    "retrieval": "vertex_ai_search",
    "code_execution": "code_execution",
}


def text_of(content: types.Content | None) -> str:
    parts = content.parts if content else None
    return "\n".join(part.text for part in parts or () if part.text and not part.thought)


def is_answer(content: types.Content) -> bool:
    """Whether it answers a tool call, which ADK does in the user's role."""
    return any(part.function_response for part in content.parts or ())


async def before_model(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    here = HERE.get()
    if here is None or (agent := here.acting()) is None:
        return await original(*args, **kwargs)
    agent.run.check()
    response = await original(*args, **kwargs)
    if not response:
        _read(agent, next(a for a in (*args, *kwargs.values()) if isinstance(a, LlmRequest)))
    return response


def _read(agent: AgentRun, request: LlmRequest) -> None:
    for tool in request.config.tools or ():
        for field, name in _HOSTED.items():
            if getattr(tool, field, None) is not None:
                agent.cannot_gate(name)
    instructions = request.config.system_instruction
    request.contents = agent.read(
        request.contents,
        instructions=instructions if isinstance(instructions, str) else "",
        as_chat=_as_chat,
        from_chat=_from_chat,
    )


def _as_chat(content: types.Content) -> dict[str, Any]:
    parts, text = content.parts or [], text_of(content)
    if results := [part.function_response for part in parts if part.function_response]:
        blocks = [{"type": "tool_result", "tool_use_id": r.id or r.name} for r in results]
        return {"role": "tool", "content": blocks}
    # ADK quotes other agents in the user's role, but what they say is not the user's word.
    if content.role != "model" and not text.startswith(OTHER_AGENT_CONTEXT_PREAMBLE):
        return {"role": "user", "content": text}
    calls = [{"id": call.id or call.name} for part in parts if (call := part.function_call)]
    return {"role": "assistant", "content": text, "tool_calls": calls}


def _from_chat(message: dict[str, Any]) -> types.Content:
    role = "model" if message["role"] == "assistant" else "user"
    return types.Content(role=role, parts=[types.Part(text=message["content"])])
