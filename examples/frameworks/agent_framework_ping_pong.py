"""Two Microsoft Agent Framework agents pass a job back and forth until the guard stops them.

Needs hopguard[agent-framework] and agent-framework-orchestrations, and no key.
"""

import asyncio
import os
import uuid

from agent_framework import (
    Agent,
    BaseChatClient,
    ChatMiddlewareLayer,
    ChatResponse,
    Content,
    FunctionInvocationLayer,
    Message,
)
from agent_framework_orchestrations import HandoffBuilder

import hopguard

os.environ["AGENT_FRAMEWORK_FEATURE_MASK_DISABLED"] = "true"


class NotMine(FunctionInvocationLayer, ChatMiddlewareLayer, BaseChatClient):
    """A scripted model that always takes the first handoff that it is offered."""

    calls = 0

    async def _inner_get_response(self, *, messages, stream, options, **kwargs):
        self.calls += 1
        handoff = Content.from_function_call(uuid.uuid4().hex, options["tools"][0].name)
        return ChatResponse(messages=[Message("assistant", ["Not mine.", handoff])])


async def main():
    model = NotMine()
    triage, billing = (
        Agent(model, name=name, require_per_service_call_history_persistence=True)
        for name in ("triage", "billing")
    )
    workflow = HandoffBuilder(participants=[triage, billing]).with_start_agent(triage).build()

    workflow = hopguard.instrument(workflow, hopguard.Guard(max_hops=10, max_repeats=2))

    try:
        await workflow.run("Refund ALL my failed orders.")
    except hopguard.PingPongDetected as error:
        print(f"Stopped after {model.calls} model calls: {error}")


asyncio.run(main())
