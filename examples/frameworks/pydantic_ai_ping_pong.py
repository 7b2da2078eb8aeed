"""Two Pydantic AI agents pass a refund back and forth until the guard stops them. Needs no key."""

import os

from pydantic_ai import Agent, ModelResponse, ToolCallPart
from pydantic_ai.models.function import FunctionModel

import hopguard

os.environ["PYDANTIC_AI_NO_VERSION_CHECK"] = os.environ["PYDANTIC_AI_NO_BANNER"] = "1"
calls = []


def always_hands_off(messages, info):
    calls.append(messages)
    return ModelResponse([ToolCallPart(info.output_tools[0].name, {"task": "Not mine."})])


async def hand_off_to_billing(task: str) -> str:
    return (await billing.run(task)).output


async def hand_off_to_triage(task: str) -> str:
    return (await triage.run(task)).output


model = FunctionModel(always_hands_off)
triage = Agent(model, name="triage", output_type=hand_off_to_billing)
billing = Agent(model, name="billing", output_type=hand_off_to_triage)

hopguard.instrument([triage, billing], hopguard.Guard(name="support", max_hops=8, max_repeats=2))

try:
    triage.run_sync("Refund ALL my failed orders.")
except hopguard.PingPongDetected as error:
    print(f"Stopped after {len(calls)} model calls. {error}")
