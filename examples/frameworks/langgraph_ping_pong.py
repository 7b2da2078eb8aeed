"""Two agents of a swarm pass a refund back and forth, and one line stops them. Needs no key.

In a clone: pip install ".[langgraph]" langchain langgraph-swarm
"""

import uuid

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph_swarm import create_handoff_tool, create_swarm

import hopguard

model_calls = []


class AlwaysPasses(BaseChatModel):
    to: str

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        model_calls.append(self.to)
        call = {"name": f"transfer_to_{self.to}", "args": {}, "id": uuid.uuid4().hex}
        reply = AIMessage("Not mine.", tool_calls=[call])
        return ChatResult(generations=[ChatGeneration(message=reply)])


def agent(name, other):
    return create_agent(AlwaysPasses(to=other), [create_handoff_tool(agent_name=other)], name=name)


agents = [agent("triage", "billing"), agent("billing", "triage")]
swarm = create_swarm(agents, default_active_agent="triage").compile()

swarm = hopguard.instrument(swarm, hopguard.Guard(name="support", max_hops=10, max_repeats=2))

try:
    swarm.invoke({"messages": [("user", "Refund ALL my failed orders.")]})
except hopguard.PingPongDetected as error:
    print(f"Stopped after {len(model_calls)} model calls: {error}")
