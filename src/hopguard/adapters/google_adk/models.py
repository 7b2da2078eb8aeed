"""What a model is about to read, once the app's callbacks have finished, and what it answers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from google.adk.models.llm_request import LlmRequest
from google.genai import types

from hopguard.adapters import AgentRun, HostedTool, PatchedCall
from hopguard.adapters.google_adk.formats import CONTENTS
from hopguard.adapters.google_adk.frames import AdkFrame
from hopguard.adapters.google_adk.instructions import (
    ListedInstructions,
    system_text,
    with_system_text,
)
from hopguard.adapters.google_adk.interactions import InteractionChain, split
from hopguard.adapters.google_adk.usage import AdkModelCall

# The fields of a request's tool whose calls come back to ADK, and so to the gate.
_LOCAL = ("function_declarations", "computer_use")


async def before_model(call: PatchedCall, frame: AdkFrame) -> Any:
    position = frame.position
    if position is None or (agent := position.acting()) is None:
        return await call.proceed()
    agent.run.check()
    request: LlmRequest = call["llm_request"]
    ctx = call["invocation_context"]
    chain = frame.state.chains.setdefault((agent.name, ctx.branch), InteractionChain())
    kept = chain.kept(request.previous_interaction_id)
    hooks = agent.before_hooks(request.contents, CONTENTS, kept=kept)
    request.contents = hooks.messages
    try:
        response = await call.proceed()
    finally:
        request.contents = hooks.finish(request.contents)
    position.model_call = None
    if response:
        agent.skip_model()
    else:
        agent.check_tools(_offered(request, ctx.agent))
        _restore(agent, request, chain)
        position.model_call = AdkModelCall(agent)
    return response


async def after_model(call: PatchedCall, frame: AdkFrame) -> Any:
    if frame.position is None or (model_call := frame.position.model_call) is None:
        return await call.proceed()
    model_call.count(call["llm_response"])
    altered = await call.proceed()
    model_call.report(altered or call["llm_response"])
    return altered


def _restore(agent: AgentRun, request: LlmRequest, chain: InteractionChain) -> None:
    previous_id = request.previous_interaction_id
    unsent, contents = split(request.contents, previous_id)
    kept = chain.kept(previous_id) or unsent  # after a pause, only the session has the history
    listed, system = ListedInstructions(contents), system_text(request.config)
    seen = agent.before_model(listed.conversation, CONTENTS, instructions=system, kept=kept)
    chain.add(previous_id, kept, seen.messages)
    if seen.messages is not listed.conversation:
        request.contents = [*unsent, *listed.put_back(seen.messages)]
    if seen.instructions is not None and seen.instructions != system:
        request.config = with_system_text(request.config, seen.instructions)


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
    """Name the hosted tools in a request's ``field``.

    A rule may use the field's name, or the name that the tool has in the app.
    """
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
    """Whether ``tool`` put this search in the request.

    This compares attributes, because importing ADK's tool classes needs optional packages.
    """
    if search := retrieval.vertex_ai_search:
        source = getattr(tool, "data_store_id", None), getattr(tool, "search_engine_id", None)
        return any(source) and source == (search.datastore, search.engine)
    store = retrieval.vertex_rag_store
    return store is not None and store == getattr(tool, "vertex_rag_store", None)
