"""The gate on function tools, which MCP tools and agents used as tools also are."""

from __future__ import annotations

from typing import Any

from agents.tool import _FunctionToolInvocationResult  # what the patched function returns

from hopguard import Violation
from hopguard.adapters import PatchedCall
from hopguard.adapters.openai_agents.agents import FRAMES, OpenAIFrame, OpenAIRunState


async def gate(call: PatchedCall, _: OpenAIFrame) -> Any:
    tool, context = call["function_tool"], call["context"]
    # The frame may be that of a run around this one, such as a guardrail's, which isn't guarded.
    state = getattr(context.run_config, "call_model_input_filter", None)
    if not isinstance(state, OpenAIRunState):
        return await call.proceed()
    agent, schema = await state.in_control(context.agent), tool.params_json_schema
    try:
        cleared = await agent.acall_tool(tool.name, call["arguments"], schema=schema)
        with cleared, FRAMES.at(OpenAIFrame(state.run, in_tool=True)):
            return await call.proceed()
    except Violation as error:
        # Raised from here, the SDK would wrap it. A trip is raised before the next model call.
        return _FunctionToolInvocationResult(str(error), is_sdk_generated_error=True)
