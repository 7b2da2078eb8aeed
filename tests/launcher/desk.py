"""A LangGraph app that knows nothing of hopguard. Its agents bounce any question about a loop."""

import json
import os
import sys
import uuid

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.graph import MessagesState, StateGraph
from langgraph.types import Command


class Scripted(BaseChatModel):
    """Deletes the records if it can, and then answers."""

    log: object

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        self.log["calls"] += 1
        self.log["heard"] = " ".join(message.text for message in messages)
        call = {"name": "delete_records", "args": {}, "id": uuid.uuid4().hex}
        tries = "delete" in messages[-1].text and messages[-1].type == "human"
        reply = AIMessage("Done.", tool_calls=[call] if tries else [])
        return ChatResult(generations=[ChatGeneration(message=reply)])


def build(log, text, ask_elsewhere=None):
    @tool
    def delete_records() -> str:
        """Delete them all."""
        log["deleted"] = True
        return "gone"

    model = Scripted(log=log)
    worker = create_agent(model, [delete_records], name="billing")

    def triage(state):
        model.invoke("Who takes this?")
        if ask_elsewhere:
            log["elsewhere"] = ask_elsewhere(text)
            return None
        return Command(goto="billing")

    def billing(state):
        if "loop" in text:
            model.invoke(state["messages"])
            return Command(goto="triage")
        return {"messages": worker.invoke(state)["messages"][-1:]}

    builder = StateGraph(MessagesState).add_node(triage).add_node(billing)
    return builder.set_entry_point("triage").compile()


def serve(text, ask_elsewhere=None, prepare=lambda graph: graph):
    log = {"calls": 0, "deleted": False, "pid": os.getpid()}
    graph = prepare(build(log, text, ask_elsewhere))
    try:
        result = graph.invoke({"messages": [("user", text)]}, {"recursion_limit": 12})
        log["answer"] = result["messages"][-1].text
    except Exception as error:
        log["answer"] = type(error).__name__
    return log


if __name__ == "__main__":
    for text in sys.argv[1:]:
        print(json.dumps(serve(text)))
