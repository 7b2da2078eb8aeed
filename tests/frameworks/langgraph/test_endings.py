"""Last answers, and the thread that a stop leaves behind."""

import asyncio
import operator
import threading
from typing import Annotated, TypedDict

import pytest
from langchain.agents.middleware import ModelRetryMiddleware
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import AIMessage, AnyMessage
from langchain_core.tools import tool
from langgraph.cache.memory import InMemoryCache
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphRecursionError
from langgraph.func import entrypoint
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.types import CachePolicy, Command, interrupt
from pydantic import BaseModel

import hopguard
from hopguard import Budget, BudgetExceeded, HopLimitExceeded, ToolLoopDetected
from hopguard.testing.conformance.teams import make_guard
from hopguard.testing.conformance.world import REQUEST, Agent, Call, Delegate, Pass, World
from tests.frameworks.langgraph.driver import Model, ask, build_agent, calls_and_results, driver
from tests.frameworks.langgraph.graphs import (
    THREAD,
    both,
    builder_of,
    commanders,
    saying,
    speaker,
    tool_loop,
)

SORRY = "Let me get a colleague."
READ, REFUND = Call("read_records"), Call("refund", {"amount": 5})
TOOLS = ("read_records", "refund")


def looping():
    """The clerk refunds, and then reads for ever."""
    return World(Agent("clerk", [REFUND, *[READ] * 20], TOOLS))


def answering(graph, **options):
    return stopping(graph, fallback_message=SORRY, **options)


def stopping(graph, **options):
    return hopguard.instrument(graph, make_guard(max_tool_repeats=1, **options))


def stored(graph):
    """Return the thread's messages, which must be valid and leave nothing to resume."""
    state = graph.get_state(THREAD)
    calls, results = calls_and_results(state.values["messages"])
    assert (sorted(calls), state.next) == (sorted(results), ())
    return [message.text for message in state.values["messages"]]


SHAPES = {
    "agent": lambda world: build_agent(world, "clerk"),
    "swarm": lambda world: driver.team(world).graph,
    "hand_built": lambda world: tool_loop(world, "clerk").compile(),
}
shapes = pytest.mark.parametrize("shape", SHAPES)


@shapes
@pytest.mark.parametrize("subgraphs", [False, True])
def test_the_answer_is_the_last_thing_in_every_stream_mode(shape, subgraphs):
    graph, modes = answering(SHAPES[shape](looping())), ["messages", "updates", "values"]
    parts = list(graph.stream(ask(REQUEST), stream_mode=modes, subgraphs=subgraphs, version="v2"))
    said, updates, values = ([p["data"] for p in parts if p["type"] == mode] for mode in modes)
    node = "clerk" if shape == "swarm" else "model"
    assert [meta["langgraph_node"] for message, meta in said if message.text == SORRY] == [node]
    assert said[-1][0].text == values[-1]["messages"][-1].text == SORRY
    assert updates[-1][node]["messages"][-1].text == SORRY
    assert all(None not in update.values() for update in updates)


@shapes
def test_the_answer_is_a_models_token_in_astream_events(shape):
    async def main():
        return [e async for e in answering(SHAPES[shape](looping())).astream_events(ask(REQUEST))]

    events = asyncio.run(main())
    tokens = [e["data"]["chunk"].text for e in events if e["event"] == "on_chat_model_stream"]
    assert "".join(tokens) == events[-1]["data"]["output"]["messages"][-1].text == SORRY


@shapes
@pytest.mark.filterwarnings("ignore:.*v3")
def test_the_answer_is_a_message_of_a_v3_stream(shape):
    run = answering(SHAPES[shape](looping())).stream_events(ask(REQUEST), version="v3")
    texts = ["".join(message.text) for message in run.messages]
    assert (texts[-1], texts.count(SORRY)) == (SORRY, 1)
    assert run.output["messages"][-1].text == SORRY


class Ticket(BaseModel):
    number: int


class Titled(TypedDict):
    title: str


def titled(world):
    builder = StateGraph(MessagesState, output_schema=Titled)
    return builder.add_node(build_agent(world, "clerk")).add_edge(START, "clerk").compile()


TYPED = {
    "response_format": lambda w: build_agent(w, "clerk", response_format=ToolStrategy(Ticket)),
    "output_schema": titled,
    "entrypoint": lambda w: entrypoint()(lambda given: build_agent(w, "clerk").invoke(given)),
}


@pytest.mark.parametrize("kind", TYPED)
def test_a_result_that_is_not_messages_gets_the_violation(kind):
    with pytest.raises(ToolLoopDetected) as caught:
        answering(TYPED[kind](looping())).invoke(ask(REQUEST))
    assert caught.value.outcome == "stopped"


def test_the_answer_needs_no_step_of_the_recursion_limit():
    graph = answering(build_agent(looping(), "clerk"))
    assert graph.invoke(ask(REQUEST), {"recursion_limit": 6})["messages"][-1].text == SORRY
    with pytest.raises(GraphRecursionError):
        answering(build_agent(looping(), "clerk")).invoke(ask(REQUEST), {"recursion_limit": 5})


@both
def test_no_edge_handler_or_later_node_sees_the_answer(style):
    ran = []
    builder = StateGraph(MessagesState).add_edge(START, "clerk")
    builder.add_node(build_agent(looping(), "clerk"), error_handler=lambda _: ran.append("handler"))
    builder.add_node("mail", lambda _: ran.append("mail"))
    builder.add_conditional_edges("clerk", lambda _: ran.append("edge") or "mail")
    state = driver.once(answering(builder.compile()), ask(REQUEST), style)
    assert (state["messages"][-1].text, ran) == (SORRY, [])


@pytest.mark.parametrize("when", ["interrupt_before", "interrupt_after"])
def test_a_breakpoint_does_not_hold_back_the_answer(when):
    graph = commanders(saying(a="b", b="a")).compile(InMemorySaver(), **{when: ["a", "b"]})
    graph = answering(graph, max_hops=1)
    graph.invoke(ask(REQUEST), THREAD)
    while graph.get_state(THREAD).next:
        graph.invoke(None, THREAD)
    assert stored(graph) == [REQUEST, "b", "a", SORRY]


def test_a_run_whose_first_agent_is_refused_still_answers():
    world, guard = saying(a=[], b=[]), make_guard(max_hops=0, fallback_message=SORRY)
    a, b = (hopguard.instrument(build_agent(world, name), guard) for name in "ab")
    with guard.request(REQUEST):
        a.invoke(ask(REQUEST))
        assert [m.text for m in b.invoke(ask(REQUEST))["messages"]] == [REQUEST, SORRY]


def test_retry_middleware_does_not_hide_the_answer():
    retry = ModelRetryMiddleware(initial_delay=0, jitter=False)
    graph = answering(
        build_agent(looping(), "clerk", middleware=[retry]), budget=Budget(model_calls=1)
    )
    assert graph.invoke(ask(REQUEST))["messages"][-1].text == SORRY


def test_a_stopped_node_is_not_cached():
    world = looping()
    builder = StateGraph(MessagesState).add_edge(START, "clerk")
    builder.add_node(build_agent(world, "clerk"), cache_policy=CachePolicy(key_func=lambda _: "k"))
    graph = answering(builder.compile(cache=InMemoryCache()))
    assert [graph.invoke(ask(REQUEST))["messages"][-1].text for _ in "12"] == [SORRY] * 2
    assert world.ran_names == ["refund", "read_records", "read_records"]


@both
@shapes
@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_a_stop_keeps_finished_calls_in_the_thread(shape, style, durability):
    graph = stopping(SHAPES[shape](looping()).copy({"checkpointer": InMemorySaver()}))
    with pytest.raises(ToolLoopDetected):
        if style == "sync":
            graph.invoke(ask(REQUEST), THREAD, durability=durability)
        else:
            asyncio.run(graph.ainvoke(ask(REQUEST), THREAD, durability=durability))
    *finished, refused = filter(None, stored(graph))
    assert (finished, "was stopped" in refused) == ([REQUEST, "refunded", "3 rows"], True)


@both
def test_a_call_that_is_running_beside_the_refused_one_finishes_and_is_kept(style):
    started, stop = threading.Event(), threading.Event()

    @tool
    def pay() -> str:
        """Pay."""
        started.set()
        return "paid" if stop.wait(10) else "never stopped"

    @tool
    def consult() -> str:
        """Ask the worker."""
        started.wait(10)
        return build_agent(world, "w1").invoke(ask("Help."))

    world = World(Agent("clerk", [[Call("pay"), Call("consult")]]), Agent("w1"))
    graph = builder_of({"clerk": build_agent(world, "clerk", extra=[pay, consult])})
    graph = stopping(graph.compile(InMemorySaver()), max_hops=0, on_violation=lambda _: stop.set())
    with pytest.raises(HopLimitExceeded):
        driver.once(graph, ask(REQUEST), style, THREAD)
    assert "paid" in stored(graph)


@both
def test_a_pause_beside_a_stop_is_dropped(style):
    asked, world = threading.Event(), looping()

    def review(_):
        try:
            interrupt("Well?")
        finally:
            asked.set()

    def clerk(state):
        asked.wait(10)
        return build_agent(world, "clerk").invoke(state)

    builder = builder_of({"review": review, "clerk": clerk}, (START, "clerk"))
    graph = answering(builder.compile(InMemorySaver()))
    driver.once(graph, ask(REQUEST), style, THREAD)
    assert stored(graph)[-1] == SORRY


@pytest.mark.filterwarnings("ignore:create_react_agent")
def test_a_supervisors_thread_keeps_what_its_stopped_worker_did():
    world = World(Agent("boss", [Delegate("clerk")], delegates_to=("clerk",)), looping().entry)
    graph = answering(driver.supervisor(world).graph.builder.compile(InMemorySaver()))
    graph.invoke(ask(REQUEST), THREAD)
    assert (stored(graph).count("refunded"), stored(graph)[-1]) == (1, SORRY)


def test_a_worker_that_was_given_only_a_task_stays_out_of_the_thread():
    worker = build_agent(looping(), "clerk")
    builder = builder_of({"desk": lambda _: worker.invoke(ask("A private note."))})
    graph = answering(builder.compile(InMemorySaver()))
    graph.invoke(ask(REQUEST), THREAD)
    assert stored(graph) == [REQUEST, SORRY]


def test_a_result_is_kept_though_its_node_was_stopped_before_returning_it():
    world = looping()

    def tools(state):
        result = tool(world.tools["refund"]).invoke(state["messages"][-1].tool_calls[0])
        return speaker(world, "clerk")({"messages": [*state["messages"], result]})

    graph = tool_loop(world, "clerk", tools=tools).compile(InMemorySaver())
    with pytest.raises(BudgetExceeded):
        stopping(graph, budget=Budget(model_calls=1)).invoke(ask(REQUEST), THREAD)
    assert stored(graph) == [REQUEST, "", "refunded"]


def add_all(messages, writes):
    for written in writes:
        messages = add_messages(messages, written)
    return messages


KINDS = {
    "no_reducer": list,
    "operator_add": Annotated[list, operator.add],
    "delta": Annotated[list[AnyMessage], DeltaChannel(add_all)],
}


@pytest.mark.parametrize("kind", KINDS)
def test_any_kind_of_message_list_is_repaired(kind):
    agent = build_agent(looping(), "clerk")
    builder = StateGraph(TypedDict("State", {"messages": KINDS[kind]}))
    builder.add_node("clerk", lambda state: agent.invoke(state)).add_edge(START, "clerk")
    graph = answering(builder.compile(InMemorySaver()))
    graph.invoke({"messages": add_messages([], REQUEST)}, THREAD)
    texts = [*filter(None, stored(graph))]
    assert (texts[:3], texts[4:]) == ([REQUEST, "refunded", "3 rows"], [SORRY])


def test_an_app_that_keeps_dicts_gets_the_answer_as_one():
    builder = StateGraph(TypedDict("State", {"messages": Annotated[list, operator.add]}))
    said = {"messages": [{"role": "assistant", "content": "Not mine."}]}
    builder.add_node("a", lambda _: Command(goto="b", update=said)).add_node("b", lambda _: {})
    graph = answering(builder.add_edge(START, "a").compile(), agents=["a", "b"], max_hops=0)
    assert graph.invoke(ask(REQUEST))["messages"][-1] == {"role": "assistant", "content": SORRY}


def test_messages_under_another_key_are_repaired():
    model = Model(world=looping(), agent="clerk")
    builder = StateGraph(TypedDict("State", {"chat": Annotated[list, add_messages]}))
    builder.add_node("a", lambda state: {"chat": model.invoke(state["chat"])})
    builder.add_node("b", lambda _: {}).add_edge(START, "a").add_conditional_edges(
        "a", lambda _: "b"
    )
    graph = stopping(builder.compile(InMemorySaver()), agents=["a", "b"], max_hops=0)
    with pytest.raises(HopLimitExceeded):
        graph.invoke({"chat": REQUEST}, THREAD)
    calls, results = calls_and_results(graph.get_state(THREAD).values["chat"])
    assert calls == results != []


class Desk(MessagesState):
    current: str


def test_a_receiver_that_is_refused_only_as_it_starts_does_not_stay_active():
    world = World(Agent("a", [Call("escalate")]), Agent("b"))

    @tool
    def escalate() -> Command:
        """Pass the job on."""
        return Command(goto="b", graph=Command.PARENT, update={"current": "b"})

    builder = StateGraph(Desk).add_node(build_agent(world, "a", extra=[escalate]))
    builder.add_node("b", speaker(world, "b"))
    builder.add_conditional_edges(START, lambda state: state.get("current", "a"))
    graph = stopping(builder.compile(InMemorySaver()), max_hops=0)
    with pytest.raises(HopLimitExceeded):
        graph.invoke(ask(REQUEST), THREAD)
    assert graph.invoke(ask("Hello?"), THREAD)["messages"][-1].text == "a is done"


def test_a_receiver_that_did_start_stays_active():
    world = World(Agent("triage", [Pass("clerk")], passes_to=("clerk",)), looping().entry)
    graph = answering(driver.team(world, stored=True).graph)
    assert graph.invoke(ask(REQUEST), THREAD)["active_agent"] == "clerk"


def test_the_answer_is_a_plain_message_with_an_id():
    answer = answering(build_agent(looping(), "clerk")).invoke(ask(REQUEST))["messages"][-1]
    assert (type(answer), bool(answer.id), answer.usage_metadata) == (AIMessage, True, None)
