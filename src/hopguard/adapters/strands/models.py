"""The last middleware of a model call, which reports it and restores what the model is to read."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping
from typing import Any

from strands.middleware import InvokeModelContext, ModelStopReason, TypedEvent
from strands.types.content import split_system_prompt

from hopguard import Violation
from hopguard.adapters import AgentRun, PatchedCall
from hopguard.adapters.formats import BEDROCK
from hopguard.adapters.strands.visits import answer, current_visit


def before_middleware(call: PatchedCall, _: object) -> Any:
    visit = current_visit(call["agent"])
    if not (visit and visit.agent) or visit.shown:  # each `context.replace` comes here too
        return call.proceed()
    visit.shown = visit.agent.before_hooks(call["messages"], BEDROCK)
    return call.proceed(messages=visit.shown.messages)


async def guard_model(context: InvokeModelContext, proceed: Any) -> AsyncIterator[Any]:
    visit = current_visit(context.agent)
    agent = visit.agent if visit else None
    if visit and agent and visit.shown:
        try:
            context = _restored(agent, context, visit.shown.finish(context.messages))
        except Violation:
            if visit.parent or (text := visit.run.last_answer()) is None:
                raise
            usage: Any = {"inputTokens": 0, "outputTokens": 0, "totalTokens": 0}
            yield TypedEvent({"data": text, "delta": {"text": text}})
            yield ModelStopReason("end_turn", answer(text), usage, {"latencyMs": 0})
            return
    async for event in proceed(context):
        if visit and agent and isinstance(event, ModelStopReason):
            blocks = event.message["content"]
            said = "\n".join(block["text"] for block in blocks if "text" in block)
            calls = [block["toolUse"] for block in blocks if "toolUse" in block]
            visit.ungated = {call["toolUseId"]: call for call in calls}
            agent.after_model(
                said, [call["name"] for call in calls], event.usage.get("totalTokens") or None
            )
        yield event


def _restored(agent: AgentRun, context: InvokeModelContext, given: list[Any]) -> InvokeModelContext:
    text, blocks = split_system_prompt(context.system_prompt)
    tools = _hosted(context.model.get_config())
    sent = agent.before_model(given, BEDROCK, instructions=text or "", tools=tools)
    # A block of its own leaves the app's cache points where they are.
    if added := (sent.instructions or "").removeprefix(text or "").strip():
        context = context.replace(system_prompt=[*(blocks or ()), {"text": added}])
    return context.replace(messages=sent.messages)


def _hosted(config: Any) -> list[Any]:
    """Return the tools that a model's own settings offer, as each provider's class names them."""
    config = config if isinstance(config, Mapping) else {}
    bedrock = (config.get("additional_args") or {}).get("toolConfig") or {}
    lists = config.get("anthropic_tools"), config.get("gemini_tools"), bedrock.get("tools")
    tools = (t for one in (*lists, (config.get("params") or {}).get("tools")) for t in one or ())
    return [dict(tool) for tool in tools]  # Gemini's are pydantic models
