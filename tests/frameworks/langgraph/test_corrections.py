"""Corrections, and what counts towards a tool loop, a budget and ``ran``."""

import asyncio

import pytest
from langchain.tools import ToolRuntime
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt

import hopguard
from hopguard import Budget, Constraint, HopLimitExceeded, UnknownReceiver
from hopguard.testing.conformance.teams import handoff, make_guard
from hopguard.testing.conformance.world import REQUEST, TOKENS, Agent, Call, Delegate, Pass, World
from tests.frameworks.langgraph.driver import (
    Model,
    ask,
    build_agent,
    calls_and_results,
    driver,
    forgiving,
)
from tests.frameworks.langgraph.graphs import (
    THREAD,
    both,
    builder_of,
    commanders,
    saying,
    serve,
    speaker,
)

VERIFY_FIRST = Constraint("V1", "refund", when="!('verify_identity' in ran)")
REFUND = Call("refund", {"amount": 5})


@both
def test_a_hand_written_handoff_tool_is_corrected(style):
    @tool
    def escalate(to: str) -> Command:
        """Pass the job on."""
        return Command(goto=to, graph=Command.PARENT)

    world = World(Agent("a", [Call("escalate", {"to": to}) for to in "cb"]), Agent("b"))
    nodes = {"a": build_agent(world, "a", extra=[escalate]), "b": speaker(world, "b")}
    assert serve(builder_of(nodes).compile(), style, corrections=1).path == ("a", "b")
    assert "can't hand off to 'c'. You may hand to b," in world.seen[1].text


@pytest.mark.filterwarnings("ignore:create_react_agent")
def test_a_supervisor_is_told_of_a_refused_worker():
    boss = Agent("boss", [Delegate("w1"), Delegate("w2")], delegates_to=("w1", "w2"))
    world, guard = World(boss, Agent("w1"), Agent("w2")), make_guard(corrections=1)
    guard.declare("boss", hands_to=["w2"])
    assert serve(driver.supervisor(world).graph, guard=guard).hops == 1
    assert [seen.agent for seen in world.seen] == ["boss", "boss", "w2", "boss"]


def test_a_model_is_told_only_the_agents_that_it_has_a_tool_for():
    world = World(Agent("a", [Pass("c")], passes_to=("b",)), Agent("b"), Agent("internal"))
    serve(driver.team(world).graph, corrections=1)
    assert "You may hand to b, or answer" in world.seen[1].text


@both
def test_a_refusal_beside_an_allowed_transfer_keeps_its_result(style):
    world = handoff()
    world.entry.script = [[Pass("biling"), Pass("billing")]]
    graph = hopguard.instrument(driver.team(world).graph, make_guard(corrections=1))
    calls, results = calls_and_results(driver.once(graph, ask(REQUEST), style)["messages"])
    assert (sorted(calls), len(calls)) == (sorted(results), 2)


def test_a_transfer_that_is_paused_before_its_receiver_counts_once():
    graph = driver.team(handoff()).graph.builder.compile(
        InMemorySaver(), interrupt_before=["billing"]
    )
    hopguard.instrument(graph, make_guard(max_total_hops=1, corrections=1))
    graph.invoke(ask(REQUEST), THREAD)
    assert graph.invoke(None, THREAD)["messages"][-1].text == "billing is done"


def test_a_step_that_a_node_or_an_edge_takes_is_not_corrected():
    with pytest.raises(UnknownReceiver):
        serve(commanders(saying(a="c", b=[])).compile(), corrections=2)
    with pytest.raises(HopLimitExceeded):
        serve(commanders(saying(a="b", b="a")).compile(), corrections=2)


def test_with_no_corrections_a_missing_transfer_to_itself_is_left_to_langgraph():
    world = handoff()
    world.entry.script = [Pass("triage"), Pass("billing")]
    assert serve(driver.team(world).graph).violations == ()


@both
def test_a_correction_is_not_the_answer_of_a_return_direct_tool(style):
    world = World(Agent("a", [REFUND]))
    direct = tool(world.tools["refund"], return_direct=True)
    guard = make_guard(budget=Budget(tool_calls=0), corrections=1)
    graph = hopguard.instrument(build_agent(world, "a", extra=[direct]), guard)
    assert driver.once(graph, ask(REQUEST), style)["messages"][-1].text == "a is done"


def test_a_correction_that_reaches_no_model_ends_in_the_last_answer():
    world = World(Agent("a"))
    nodes = {"a": speaker(world, "a"), "b": lambda _: tool(world.tools["fetch_url"]).invoke({})}
    guard = make_guard(budget=Budget(tool_calls=0), corrections=1, fallback_message="Sorry.")
    graph = hopguard.instrument(builder_of(nodes, ("a", "b")).compile(), guard)
    assert (graph.invoke(ask(REQUEST))["messages"][-1].text, world.ran) == ("Sorry.", [])


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: Command(update={"messages": [m]})])
def test_a_tools_own_error_message_is_no_success(wrap):
    @tool
    def verify_identity(runtime: ToolRuntime):
        """Check."""
        return wrap(ToolMessage("No.", tool_call_id=runtime.tool_call_id, status="error"))

    world = World(Agent("a", [Call("verify_identity"), REFUND], ("refund",)))
    request = serve(build_agent(world, "a", extra=[verify_identity]), constraints=[VERIFY_FIRST])
    assert (world.ran, [v.rule for v in request.violations]) == ([], ["tool_blocked"])


@pytest.mark.parametrize(("code", "refunds"), [("wrong", 0), ("right", 1)])
def test_an_error_that_comes_back_as_bare_text_is_no_success(code, refunds):
    world = World(Agent("a", [REFUND], ("refund",)))

    def check(_):
        forgiving(world.tools["verify_identity"]).invoke({"code": code})

    graph = builder_of({"check": check, "a": build_agent(world, "a")}, ("check", "a")).compile()
    serve(graph, constraints=[VERIFY_FIRST])
    assert world.ran_names.count("refund") == refunds


def test_a_call_that_pauses_several_times_is_one_call():
    @tool
    def interview() -> str:
        """Ask four questions."""
        return str([interrupt(n) for n in range(4)])

    world = World(Agent("a", [Call("interview")]))
    graph = build_agent(world, "a", extra=[interview], checkpointer=InMemorySaver())
    hopguard.instrument(graph, make_guard(max_tool_repeats=1, budget=Budget(tool_calls=1)))
    for given in (ask(REQUEST), *(Command(resume=True) for _ in range(4))):
        state = graph.invoke(given, THREAD)
    assert state["messages"][-1].text == "a is done"


async def astream(model):
    return [chunk async for chunk in model.astream("Go.")]


async def aevents(model):
    return await (await model.astream_events("Go.", version="v3")).output


WAYS = {
    "invoke": lambda model: model.invoke("Go."),
    "stream": lambda model: list(model.stream("Go.")),
    "astream": lambda model: asyncio.run(astream(model)),
    "events": lambda model: model.stream_events("Go.", version="v3").output,
    "aevents": lambda model: asyncio.run(aevents(model)),
}


@pytest.mark.filterwarnings("ignore:.*v3")
@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_call_a_model_counts_once(way, streams, spans):
    model = Model(world=saying(a=[]), agent="a", disable_streaming=not streams)
    graph = builder_of({"a": lambda _: [WAYS[way](model) for _ in "12"] and {}}).compile()
    serve(graph, constraints=[])
    whole = spans.get_finished_spans()[-1].attributes
    assert (whole["hopguard.model_calls"], whole["hopguard.tokens"]) == (2, 2 * TOKENS)


@both
@pytest.mark.parametrize("refused", ["w2", "w3"], ids=["forbidden", "unknown"])
def test_a_supervisor_is_told_of_a_refusal_beside_an_allowed_transfer(refused, style):
    boss = Agent("boss", [[Delegate(refused), Delegate("w1")]], delegates_to=("w1", "w2"))
    world, guard = World(boss, Agent("w1"), Agent("w2")), make_guard(corrections=1)
    guard.declare("boss", hands_to=["w1"])
    graph = hopguard.instrument(driver.supervisor(world).graph, guard)
    calls, results = calls_and_results(driver.once(graph, ask(REQUEST), style)["messages"])
    assert [seen.agent for seen in world.seen] == ["boss", "w1", "boss"]
    assert f"can't hand off to '{refused}'" in world.seen[-1].said_by("tool")
    assert calls == results


@both
def test_each_failed_call_beside_a_transfer_is_stored_with_its_own_arguments(style):
    searches = [Call("search", {"page": page}) for page in (1, 2)]
    boss = Agent("boss", [[*searches, Delegate("w2"), Delegate("w1")]], delegates_to=("w1",))
    world = World(boss, Agent("w1"))
    graph = hopguard.instrument(driver.supervisor(world).graph, make_guard(corrections=1))
    messages = driver.once(graph, ask(REQUEST), style)["messages"]
    calls = [call for message in messages for call in getattr(message, "tool_calls", ())]
    assert sorted(call["args"]["page"] for call in calls if call["name"] == "search") == [1, 2]
