"""deepagents builds a LangGraph graph, whose `task` tool runs a subagent."""

from hopguard.testing.conformance.outcomes import outcomes
from hopguard.testing.conformance.teams import make_guard
from hopguard.testing.conformance.world import REQUEST, RULE, Agent, Call, World
from tests import pages
from tests.frameworks.langgraph.driver import Model, ask, driver
from tests.frameworks.langgraph.graphs import both, serve

# isort: split
import pytest
from deepagents import create_deep_agent
from deepagents.backends import FilesystemBackend
from langchain_core.tools import tool

import hopguard


def assign(subagent="billing", description="Refund the last order."):
    return Call("task", {"subagent_type": subagent, "description": description})


def deep_agent(world, **options):
    billing = {
        "name": "billing",
        "description": "Handles refunds.",
        "system_prompt": "You handle refunds.",
        "model": Model(world=world, agent="billing"),
        "tools": [tool(world.tools[name]) for name in ("read_records", "delete_records")],
    }
    model = Model(world=world, agent="lead")
    return create_deep_agent(model, subagents=[billing], name="lead", **options)


@both
def test_a_subagent_is_a_delegate_with_the_users_words_and_gated_tools(style, spans):
    calls = [Call("delete_records"), Call("read_records")]
    world = World(Agent("lead", [assign()]), Agent("billing", calls))
    request = serve(deep_agent(world), style)
    first = world.seen_by("billing")[0]
    assert REQUEST in first.said_by("user") and RULE in first.said_by("system")
    assert world.ran_names == ["read_records"]
    assert request.path == ("lead", "billing") and outcomes(spans) == ["finished"]


@both
def test_assigning_the_same_task_for_ever_is_stopped(style):
    world = World(Agent("lead", lambda seen: assign()), Agent("billing"))
    agent = hopguard.instrument(deep_agent(world), make_guard(max_repeats=2))
    with pytest.raises(hopguard.PingPongDetected):
        driver.once(agent, ask(REQUEST), style)
    assert len(world.seen_by("billing")) == 2


@both
def test_many_different_tasks_pass_a_tight_limit(style):
    tasks = [assign(description=f"Refund order {number}.") for number in range(6)]
    world = World(Agent("lead", [*tasks[:3], tasks[3:]]), Agent("billing"))
    request = serve(deep_agent(world), style, max_hops=1, max_repeats=1)
    assert len(world.seen_by("billing")) == 6 and not request.violations


def test_the_built_in_subagent_has_its_own_name():
    world = World(Agent("lead", [assign("general-purpose")]), Agent("billing"))
    assert serve(deep_agent(world)).path == ("lead", "general-purpose")


@pytest.mark.parametrize("forbidden", [True, False])
def test_a_built_in_file_tool_is_gated(forbidden, tmp_path):
    write = Call("write_file", {"file_path": "/notes.txt", "content": "Refunded."})
    world = World(Agent("lead", [assign()]), Agent("billing", [write]))
    agent = deep_agent(world, backend=FilesystemBackend(root_dir=tmp_path, virtual_mode=True))
    serve(agent, constraints=[{"id": "C1", "forbids": "write_file"}] * forbidden)
    assert (tmp_path / "notes.txt").exists() != forbidden


@pytest.mark.parametrize(("tools", "runs"), [(["task"], 1), ([], 0)])
def test_an_agent_with_a_list_of_tools_needs_task_in_it(tools, runs):
    world, guard = World(Agent("lead", [assign()]), Agent("billing")), make_guard()
    guard.declare("lead", tools=tools)
    serve(deep_agent(world), guard=guard)
    assert len(world.seen_by("billing")) == runs


def test_the_example(tmp_path):
    printed = pages.run(["python", pages.ROOT / "examples/frameworks/deepagents_loop.py"], tmp_path)
    assert "researcher reads the user's words: True" in printed
    assert "Stopped after 5 model calls" in printed and "'lead' to 'researcher'" in printed
