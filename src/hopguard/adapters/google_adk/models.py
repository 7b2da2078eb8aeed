"""What a model is about to read, once the app's plugins and callbacks have finished with it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from google.adk.flows.llm_flows.context._fencing import OTHER_AGENT_CONTEXT_PREAMBLE
from google.adk.models.llm_request import LlmRequest
from google.genai import types

from hopguard.adapters import HostedTool, PatchedCall
from hopguard.adapters.google_adk.contents import text_of
from hopguard.adapters.google_adk.frames import AdkFrame

# The fields of a request's tool whose calls come back to ADK, and so to the gate.
_LOCAL = ("function_declarations", "computer_use")


async def before_model(call: PatchedCall, frame: AdkFrame) -> Any:
    position = frame.position
    if position is None or (agent := position.acting()) is None:
        return await call.proceed()
    agent.run.check()
    response = await call.proceed()
    request: LlmRequest = call["llm_request"]
    position.offered = set(request.tools_dict)
    if not response:
        instructions = request.config.system_instruction
        request.contents = agent.before_model(
            request.contents,
            tools=_offered(request, call["invocation_context"].agent),
            instructions=instructions if isinstance(instructions, str) else "",
            as_chat=_as_chat,
            from_chat=_from_chat,
        )
    return response


def _offered(request: LlmRequest, agent: Any) -> Iterator[HostedTool | Mapping[str, Any]]:
    tools: list[Any] = request.config.tools or []
    for tool in tools:
        if isinstance(tool, types.Tool):
            for field, value in tool:
                if value is not None and field not in _LOCAL:
                    yield from _named(field, value, agent)
        elif isinstance(tool, Mapping):
            yield tool
        else:  # such as a function, which the model's client calls by itself
            yield HostedTool(getattr(tool, "__name__", None) or getattr(tool, "name", "tool"))


def _named(field: str, value: Any, agent: Any) -> list[HostedTool]:
    """A rule may use the request's field, or the name that the tool has in the app."""
    if field == "google_search_retrieval":
        return [HostedTool("google_search", (field,))]
    if field == "mcp_servers":
        return [HostedTool(server.name or field, (field,)) for server in value]
    if field == "retrieval":
        names = [tool.name for tool in getattr(agent, "tools", ()) if _retrieves(tool, value)]
        usual = "vertex_ai_search"
        return [HostedTool(name, (usual, field)) for name in names or [usual]]
    return [HostedTool(field)]


def _retrieves(tool: Any, retrieval: types.Retrieval) -> bool:
    """Whether ``tool`` put this search in the request. ADK's classes need optional packages."""
    if search := retrieval.vertex_ai_search:
        source = getattr(tool, "data_store_id", None), getattr(tool, "search_engine_id", None)
        return any(source) and source == (search.datastore, search.engine)
    store = retrieval.vertex_rag_store
    return store is not None and store == getattr(tool, "vertex_rag_store", None)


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
