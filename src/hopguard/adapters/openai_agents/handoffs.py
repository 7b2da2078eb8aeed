"""Checks a handoff before the SDK makes it, and gives a refusal as its tool's result."""

from __future__ import annotations

from typing import Any

from agents import ItemHelpers, ToolCallOutputItem
from agents.run_internal.run_steps import NextStepRunAgain, SingleStepResult  # what is returned

from hopguard import Violation
from hopguard.adapters import PatchedCall, result_for
from hopguard.adapters.openai_agents.agents import OpenAIFrame, OpenAIRunState
from hopguard.adapters.openai_agents.spec import ADAPTER


async def execute(call: PatchedCall, _: OpenAIFrame) -> Any:
    state = call["hooks"]
    if not isinstance(state, OpenAIRunState):
        return await call.proceed()
    sender, asked, items = call["public_agent"], call["run_handoffs"], list(call["new_step_items"])
    try:
        # Only a handoff made by `handoff()` knows its receiver in advance. Any other is checked in
        # `on_handoff`, once it has chosen the receiver.
        ADAPTER.require(asked[0].handoff, "_agent_ref")
        if asked[0].handoff._agent_ref is not None:
            await state.check_handoff(sender, asked[0].handoff.agent_name)
        return await call.proceed()
    except Violation as error:
        text = result_for(error)
    for one in asked:
        raw = ItemHelpers.tool_call_output_item(one.tool_call, text)
        items.append(ToolCallOutputItem(agent=sender, raw_item=raw, output=text))
    return SingleStepResult(
        original_input=call["original_input"],
        model_response=call["new_response"],
        pre_step_items=call["pre_step_items"],
        new_step_items=items,
        next_step=NextStepRunAgain(),
        tool_input_guardrail_results=list(call["tool_input_guardrail_results"] or []),
        tool_output_guardrail_results=list(call["tool_output_guardrail_results"] or []),
    )
