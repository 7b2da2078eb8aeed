"""One step of a LangGraph thread, in a process of its own. It prints what its tools answered."""

import json
import sys

import redis
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, interrupt

import hopguard

TEXT = "Refund my order."
CALLS = ["verify", "refund", "read_records", "send_email"]
RULES = [
    {"id": "R1", "forbids": "read_*"},
    {"id": "R2", "forbids": "send_email", "when": "!('verify' in ran)"},
]


def tool_named(name):
    def body() -> str:
        if name == "refund":
            interrupt("May I?")
        return " > ".join(hopguard.current().path)

    return tool(name, description=name)(body)


def triage(state):
    return {"messages": GenericFakeChatModel(messages=iter(["Over."])).invoke(state["messages"])}


def billing(state):
    done = sum(message.type == "tool" for message in state["messages"])
    calls = [{"name": name, "args": {}, "id": name} for name in CALLS[done : done + 1]]
    model = GenericFakeChatModel(messages=iter([AIMessage("On it.", tool_calls=calls)]))
    return {"messages": model.invoke(state["messages"])}


def main(step, database, url, key):
    guard = hopguard.Guard(max_hops=1, keys=[key], store=redis.Redis.from_url(url))
    builder = StateGraph(MessagesState).add_sequence([triage, billing]).add_edge(START, "triage")
    builder.add_node("tools", ToolNode([tool_named(name) for name in CALLS]))
    builder.add_conditional_edges("billing", tools_condition).add_edge("tools", "billing")
    thread = {"configurable": {"thread_id": "1"}}
    with SqliteSaver.from_conn_string(database) as saver:
        graph = hopguard.instrument(builder.compile(saver), guard)
        if step == "start":
            with guard.request(TEXT, constraints=RULES):
                state = graph.invoke({"messages": [("user", TEXT)]}, thread)
        else:
            state = graph.invoke(Command(resume=True), thread)
    print(json.dumps({m.name: m.text for m in state["messages"] if m.type == "tool"}))


if __name__ == "__main__":
    main(*sys.argv[1:])
