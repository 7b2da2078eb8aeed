"""Pieces of hand-built graphs."""

from hopguard.testing.conformance.teams import make_guard
from hopguard.testing.conformance.world import REQUEST, Agent, Say, World
from tests.frameworks.langgraph.driver import Model, ask, driver

# isort: split
import pytest
from langchain_core.tools import tool
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command

import hopguard

both = pytest.mark.parametrize("style", ["sync", "async"])
THREAD = {"configurable": {"thread_id": "t1"}}


def saying(**scripts):
    """A world in which each agent says the given words in turn, or one word for ever."""
    return World(
        *(
            Agent(
                name, (lambda _, w=words: Say(w)) if isinstance(words, str) else [*map(Say, words)]
            )
            for name, words in scripts.items()
        ),
        budget=400,
    )


def speaker(world, name):
    model = Model(world=world, agent=name)
    return lambda state: {"messages": [model.invoke(state["messages"])]}


def last_word(state):
    word = state["messages"][-1].text
    return END if word.endswith("is done") else word


def commander(world, name):
    """A node that goes where its model says."""

    def node(state):
        update = speaker(world, name)(state)
        return Command(goto=last_word(update), update=update)

    return node


def builder_of(nodes, *edges):
    """The first node is the entry."""
    builder = StateGraph(MessagesState)
    for name, node in nodes.items():
        builder.add_node(name, node)
    for edge in ((START, next(iter(nodes))), *edges):
        builder.add_edge(*edge)
    return builder


def commanders(world):
    return builder_of({name: commander(world, name) for name in world.agents})


def tool_loop(world, name, node="model", tools=None):
    tools = tools or ToolNode([tool(fn) for fn in world.tools.values()])
    builder = builder_of({node: speaker(world, name), "tools": tools}, ("tools", node))
    return builder.add_conditional_edges(
        node, lambda state: "tools" if state["messages"][-1].tool_calls else END
    )


def serve(graph, style="sync", guard=None, **options):
    """Serve the request, and return its view."""
    guard = guard or make_guard(**options)
    hopguard.instrument(graph, guard)
    with guard.request(REQUEST) as request:
        driver.once(graph, ask(REQUEST), style)
    return request
