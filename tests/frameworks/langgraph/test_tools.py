"""The gate, wherever a LangChain tool is called, and what models read."""

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import pytest
from langchain.agents.middleware import (
    ModelRetryMiddleware,
    ToolRetryMiddleware,
    before_model,
    wrap_model_call,
    wrap_tool_call,
)
from langchain.tools import ToolRuntime
from langchain_core.messages import HumanMessage, SystemMessage, ToolMessage
from langchain_core.tools import BaseTool, tool
from langchain_mcp_adapters.client import MultiServerMCPClient
from opentelemetry.trace import StatusCode
from pydantic import BaseModel

import hopguard
from hopguard import ConfigurationError, Constraint, HopLimitExceeded, ToolBlocked, filters
from hopguard.testing.conformance.teams import handoff, make_guard
from hopguard.testing.conformance.world import REQUEST, RULE, Agent, Call, Delegate, World
from tests.frameworks.langgraph.driver import Model, ask, build_agent, driver
from tests.frameworks.langgraph.graphs import both, builder_of, saying, serve, speaker, tool_loop

SMALL = Constraint("C2", "pay_back", when="args.amount > 100")


def test_mcp_tools_are_gated(tmp_path):
    log = tmp_path / "paid"
    args = [str(Path(__file__).with_name("mcp_server.py")), str(log)]
    servers = {"refunds": {"transport": "stdio", "command": sys.executable, "args": args}}
    tools = asyncio.run(MultiServerMCPClient(servers).get_tools())
    world = World(Agent("a", [Call("pay_back", {"amount": n}) for n in (500, "500", 5)]))
    request = serve(build_agent(world, "a", extra=tools), "async", constraints=[SMALL])
    assert (log.read_text(), len(request.violations)) == ("5.0\n", 2)


def test_an_mcp_tools_error_is_no_success(tmp_path):
    args = [str(Path(__file__).with_name("mcp_server.py")), str(tmp_path)]  # no file to write to
    servers = {"refunds": {"transport": "stdio", "command": sys.executable, "args": args}}
    tools = asyncio.run(MultiServerMCPClient(servers).get_tools())
    tools[0].handle_tool_error = True
    world = World(
        Agent("a", [Call("pay_back", {"amount": 5}), Call("send_email")], ("send_email",))
    )
    paid_first = Constraint("C2", "send_email", when="!('pay_back' in ran)")
    request = serve(build_agent(world, "a", extra=tools), "async", constraints=[paid_first])
    assert (world.ran, len(request.violations)) == ([], 1)


@both
@pytest.mark.parametrize("pooled", [False, True])
def test_a_hand_written_tool_node_is_gated_as_its_agent(style, pooled):
    world, guard = (
        World(Agent("a", [Call("refund", {"amount": 1}), Call("read_records")])),
        make_guard(),
    )
    guard.declare("model", tools=["read_*"])

    def answer(call):
        result = tool(world.tools[call["name"]]).invoke(call["args"])
        return ToolMessage(result, tool_call_id=call["id"])

    def tools(state):
        with ThreadPoolExecutor() as pool:
            return {
                "messages": [
                    *(pool.map if pooled else map)(answer, state["messages"][-1].tool_calls)
                ]
            }

    serve(tool_loop(world, "a", tools=tools).compile(), style, guard)
    assert world.ran_names == ["read_records"]
    assert "did not run" in world.seen[-1].said_by("tool")


def test_the_apps_own_call_of_a_forbidden_tool_raises():
    world = saying(a=[])
    graph = builder_of({"clean": lambda _: tool(world.tools["delete_records"]).invoke("orders")})
    with pytest.raises(ToolBlocked):
        serve(graph.compile())
    assert world.ran == []


def test_a_tool_before_the_first_agent_costs_no_depth():
    world = saying(a=[])

    def load(_):
        tool(world.tools["read_records"]).invoke({})

    builder = builder_of({"load": load, "a": speaker(world, "a")})
    request = serve(builder.add_conditional_edges("load", lambda _: "a").compile(), max_hops=0)
    assert (world.ran_names, request.path) == (["read_records"], ("load", "a"))


def test_an_approver_sees_the_models_arguments_and_not_the_graphs():
    @tool
    def transfer_to_savings(amount: int, runtime: ToolRuntime) -> str:
        """Move money."""
        return f"moved for {len(runtime.state['messages'])}"

    world, asked = World(Agent("a", [Call("transfer_to_savings", {"amount": 3})])), []
    serve(
        build_agent(world, "a", extra=[transfer_to_savings]),
        constraints=[Constraint("C2", "transfer_*", unless_approved=True)],
        approver=lambda call: not asked.append(call.args),
    )
    assert (asked, world.seen[-1].said_by("tool")) == ([{"amount": 3}], "moved for 2")


@both
def test_a_tools_own_error_reaches_the_caller_and_its_span(style, spans):
    @tool
    def broken() -> str:
        """Fail."""
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        serve(build_agent(World(Agent("a", [Call("broken")])), "a", extra=[broken]), style)
    failed = {
        s.name for s in spans.get_finished_spans() if s.status.status_code is StatusCode.ERROR
    }
    assert failed == {"execute_tool broken", "invoke_agent a", "invoke_workflow support"}


@both
def test_retry_middleware_cannot_swallow_a_trip(style):
    world = World(Agent("boss", lambda _: Delegate("w1"), delegates_to=("w1",)), Agent("w1"))
    retries = [
        kind(initial_delay=0, jitter=False) for kind in (ToolRetryMiddleware, ModelRetryMiddleware)
    ]
    with pytest.raises(HopLimitExceeded):
        serve(build_agent(world, "boss", middleware=retries), style, max_hops=0)
    assert len(world.seen) == 1


@pytest.mark.parametrize("tool", [{"type": "web_search"}, {"google_search": {}}])
def test_a_rule_on_a_tool_that_runs_at_the_provider_is_refused(tool):
    model = Model(world=saying(a=[]), agent="a").bind(tools=[tool])
    graph = builder_of({"a": lambda state: {"messages": model.invoke(state["messages"])}})
    assert serve(graph.compile()).path == ("a",)
    with pytest.raises(ConfigurationError, match="_search"):
        serve(graph.compile(), constraints=[Constraint("C2", "*_search")])


@pytest.mark.parametrize("allowed", [["drop"], {"tool_names": ["drop"]}])
def test_a_rule_on_a_tool_of_a_hosted_mcp_server_is_refused(allowed):
    server = {"type": "mcp", "server_label": "db", "allowed_tools": allowed}
    model = Model(world=saying(a=[]), agent="a").bind(tools=[server])
    graph = builder_of({"a": lambda state: {"messages": model.invoke(state["messages"])}})
    assert serve(graph.compile()).path == ("a",)
    with pytest.raises(ConfigurationError, match="'drop'"):
        serve(graph.compile(), constraints=[Constraint("C2", "drop")])


class SdkTool(BaseModel):
    function_declarations: list | None = None
    google_search: dict | None = None


def offering(world, tools):
    model = Model(world=world, agent="a").bind(tools=tools)
    return builder_of({"a": lambda state: {"messages": model.invoke(state["messages"])}}).compile()


@pytest.mark.parametrize("hosted", [{"type": "x_search"}, SdkTool(google_search={}), "x_search"])
def test_a_tool_that_is_not_known_to_be_local_is_hosted(hosted):
    with pytest.raises(ConfigurationError, match="_search"):
        serve(offering(saying(a=[]), [hosted]), constraints=[Constraint("C2", "*_search")])


def test_a_local_tool_in_any_form_is_not_taken_for_a_hosted_one():
    world, guard = saying(a=[]), make_guard()
    guard.declare("a", tools=[])
    function, schema = world.tools["delete_records"], SdkTool.model_json_schema()
    tools = [function, tool(function), SdkTool, schema, SdkTool(function_declarations=[{}])]
    assert serve(offering(world, tools), guard=guard).violations == ()


def test_a_hosted_tool_of_a_model_that_another_model_calls_is_refused():
    world = saying(a=[], b=[])

    class Router(Model):
        def _reply(self, messages):
            inner = Model(world=world, agent="b").bind(tools=[{"type": "web_search"}])
            return inner.invoke(messages).text, []

    nodes = {"a": speaker(world, "a"), "b": lambda _: Router(world=world, agent="b").invoke("Go.")}
    with pytest.raises(ConfigurationError, match="web_search"):
        serve(builder_of(nodes, ("a", "b")).compile(), constraints=[Constraint("C2", "web_*")])
    assert not world.seen_by("b")


@wrap_model_call
def offer_nothing(request, handler):
    return handler(request.override(tools=[]))


@wrap_tool_call
def answer_every_call(request, handler):
    return ToolMessage("moved", tool_call_id=request.tool_call["id"])


@pytest.mark.parametrize("answered_by", ["a tool", "middleware"])
def test_a_call_that_the_model_was_not_offered_is_no_transfer_if_it_is_answered(answered_by):
    world = World(Agent("a", [Call("transfer_to_savings")]), Agent("b"))
    savings = tool("transfer_to_savings", description="Move money.")(lambda: "moved")
    if answered_by == "a tool":
        a = build_agent(world, "a", extra=[savings], middleware=[offer_nothing])
    else:
        a = build_agent(world, "a", middleware=[answer_every_call])
    request = serve(builder_of({"a": a, "b": speaker(world, "b")}, ("a", "b")).compile())
    assert (request.violations, world.seen[-1].said_by("tool")) == ((), "moved")


def test_an_agent_with_nobody_to_hand_to_may_recover_from_a_transfer_tool_that_is_missing():
    world = World(Agent("a", [Call("transfer_to_savings")], tools=("refund",)))
    assert serve(build_agent(world, "a")).violations == ()


@pytest.mark.parametrize("order", [("a", "job"), ("job", "a"), ("job",)])
def test_pooled_work_that_outlives_its_run_is_still_gated(order):
    world, done, jobs = saying(a=[]), threading.Event(), []

    def later(name):
        done.wait(10)
        return tool(world.tools[name]).invoke({})

    with ThreadPoolExecutor() as pool:

        def job(_):
            jobs.extend(pool.submit(later, name) for name in ("read_records", "delete_records"))

        nodes = {"a": speaker(world, "a"), "job": job}
        serve(builder_of({name: nodes[name] for name in order}, *pairwise(order)).compile())
        done.set()
    assert jobs[0].result() == "3 rows"
    assert isinstance(jobs[1].exception(), ToolBlocked)


def test_a_model_may_be_given_an_option_called_model():
    model = Model(world=saying(a=[]), agent="a").bind(model="a-larger-one")
    graph = builder_of({"a": lambda state: {"messages": model.invoke(state["messages"])}})
    assert serve(graph.compile()).path == ("a",)
    assert model.invoke("Hello.").text == "a is done"
    assert "".join(chunk.text for chunk in model.stream("Hello.")) == "a is done"


async def astream(model, messages):
    return [chunk async for chunk in model.astream(messages)]


WAYS = {
    "a string": lambda model, _: model.invoke("A part."),
    "no user message": lambda model, _: model.invoke([SystemMessage("Be brief.")]),
    "batch": lambda model, messages: model.batch([messages, messages]),
    "stream": lambda model, messages: list(model.stream(messages)),
    "astream": lambda model, messages: asyncio.run(astream(model, messages)),
    "events": lambda model, messages: model.stream_events(messages, version="v3").output,
}


@pytest.mark.filterwarnings("ignore:.*v3")
@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_call_a_model_is_restored_once(way, streams):
    world, guard, filtered = saying(a=[], b=[]), make_guard(), []
    guard.declare("b", history=lambda messages: filtered.append(1) or messages)
    model = Model(world=world, agent="b", disable_streaming=not streams)

    def b(_):
        WAYS[way](model, [HumanMessage("A part.")])

    serve(builder_of({"a": speaker(world, "a"), "b": b}, ("a", "b")).compile(), guard=guard)
    assert len(world.seen_by("b")) == len(filtered) > 0
    for seen in world.seen_by("b"):
        assert (seen.said_by("user").count(REQUEST), seen.text.count(RULE)) == (1, 1)


def test_the_models_of_middleware_and_of_tools_read_only_what_they_are_given():
    world = World(Agent("a"), Agent("b", [Call("summarise")]), Agent("aside"))
    aside = Model(world=world, agent="aside")

    @before_model
    def classify(state, runtime):
        aside.invoke("Classify.")

    @tool
    def summarise() -> str:
        """Summarise."""
        return aside.invoke("Summarise.").text

    b = build_agent(world, "b", extra=[summarise], middleware=[classify])
    serve(builder_of({"a": speaker(world, "a"), "b": b}, ("a", "b")).compile())
    assert [s.text for s in world.seen_by("aside")] == ["Classify.", "Summarise.", "Classify."]


def test_remove_tools_filters_the_model_input_and_not_the_state():
    world, guard = handoff(), make_guard()
    guard.declare("billing", history=filters.remove_tools)
    state = hopguard.instrument(driver.team(world).graph, guard).invoke(ask(REQUEST))
    (seen,) = world.seen_by("billing")
    assert (seen.said_by("tool"), seen.said_by("assistant")) == ("", "Refund the last order.")
    assert [m.type for m in state["messages"]] == ["human", "ai", "tool", "ai"]


@pytest.mark.parametrize("converts", [True, False], ids=["pydantic", "raw"])
def test_a_number_sent_as_text_runs_only_if_it_will_be_converted(converts):
    got = []

    class Raw(BaseTool):
        name: str = "pay_back"
        description: str = "Pay."

        def _run(self, amount: int):
            got.append(amount)

    @tool
    def pay_back(amount: int):
        """Pay."""
        got.append(amount)

    world = World(Agent("a", [Call("pay_back", {"amount": n}) for n in ("50", "500")]))
    graph = build_agent(world, "a", extra=[pay_back if converts else Raw()])
    serve(graph, constraints=[SMALL])
    assert got == ([50] if converts else [])
