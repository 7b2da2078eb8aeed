"""A deep agent gives its subagent one task again and again, and one line stops it. Needs no key.

In a clone: pip install ".[langgraph]" deepagents
"""

import uuid

from deepagents import create_deep_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult

import hopguard

QUESTION = "Compare ALL the tide tables for March, not only the last."
prompts = []


class Scripted(BaseChatModel):
    assigns: bool

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        prompts.append("\n".join(message.text for message in messages))
        task = {"subagent_type": "researcher", "description": "Find the last tide table."}
        call = {"name": "task", "args": task, "id": uuid.uuid4().hex}
        reply = AIMessage("", tool_calls=[call]) if self.assigns else AIMessage("I found nothing.")
        return ChatResult(generations=[ChatGeneration(message=reply)])


researcher = {
    "name": "researcher",
    "description": "Looks things up.",
    "system_prompt": "You look things up.",
    "model": Scripted(assigns=False),
}
agent = create_deep_agent(Scripted(assigns=True), subagents=[researcher], name="lead")

agent = hopguard.instrument(agent, hopguard.Guard(name="research", max_hops=3, max_repeats=2))

try:
    agent.invoke({"messages": [("user", QUESTION)]})
except hopguard.PingPongDetected as error:
    print("researcher reads the user's words:", QUESTION in prompts[1])
    print(f"Stopped after {len(prompts)} model calls: {error}")
