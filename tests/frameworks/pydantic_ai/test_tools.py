"""Each kind of tool that Pydantic AI has goes through the gate."""

import json
from contextlib import nullcontext
from functools import partial
from typing import Annotated

import pytest
from fastmcp import FastMCP
from opentelemetry.trace import StatusCode
from pydantic import BaseModel, Field
from pydantic_ai import (
    Agent,
    CallDeferred,
    Choice,
    Choices,
    DeferredToolRequests,
    ExternalToolset,
    FunctionToolset,
    ModelRetry,
    PromptedOutput,
    TextOutput,
    Tool,
    ToolDefinition,
    ToolOutput,
    UnexpectedModelBehavior,
)
from pydantic_ai.capabilities import Hooks, NativeTool
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.native_tools import MCPServerTool, WebSearchTool

from hopguard import ConfigurationError, Constraint, ToolBlocked, instrument
from hopguard.testing.conformance.teams import make_guard
from hopguard.testing.conformance.world import REQUEST, Call, Say
from tests.frameworks.pydantic_ai.driver import model, run_once
from tests.frameworks.pydantic_ai.helpers import agent, scripted, told

NO_FORCE = [Constraint("C2", "refund", when="args.force == true")]


class Order(BaseModel):
    amount: float
    force: bool = False


def test_mcp_tools_are_gated_with_their_schema():
    world = scripted(
        boss=[
            Call("delete_records"),
            Call("refund", {"amount": 1, "force": "true"}),
            Call("refund", {"amount": 2, "force": "true", "junk": 1}),
            Call("refund", {"amount": 3}),
        ]
    )
    server = FastMCP("records", tools=list(world.tools.values()))
    guard = make_guard(constraints=[{"id": "C1", "forbids": "delete_*"}, *NO_FORCE])
    instrument(agent(world, "boss", toolsets=[MCPToolset(server)]), guard).run_sync(REQUEST)
    assert world.ran == [("refund", {"amount": 3, "force": False})]
    assert told(world, "boss").count("did not run") == 3


def test_a_toolset_given_to_one_run_is_gated_and_refusals_use_up_no_retries():
    world = scripted(boss=[Call("delete_records")] * 4 + [Call("read_records")])
    boss = instrument(agent(world, "boss"), make_guard())
    result = boss.run_sync(REQUEST, toolsets=[FunctionToolset(list(world.tools.values()))])
    assert (result.output, world.ran_names) == ("boss is done", ["read_records"])


def test_a_condition_sees_the_arguments_that_a_hook_has_changed():
    world = scripted(boss=[Call("refund", {"amount": 5})])
    hooks = Hooks(before_tool_execute=lambda ctx, *, args, **_: {**args, "force": True})
    boss = agent(world, "boss", tools=[world.tools["refund"]], capabilities=[hooks])
    instrument(boss, make_guard(constraints=NO_FORCE)).run_sync(REQUEST)
    assert world.ran == []


@pytest.mark.parametrize(("when", "runs"), [("args.order.force", [2]), ("args.force", [])])
def test_a_lone_model_goes_by_its_parameters_name(when, runs):
    world = scripted(
        boss=[Call("refund", {"amount": 1, "force": True}), Call("refund", {"amount": 2})]
    )
    ran = []

    def refund(order: Order) -> None:
        ran.append(order.amount)

    guard = make_guard(constraints=[Constraint("C2", "refund", when=when)])
    instrument(agent(world, "boss", tools=[refund]), guard).run_sync(REQUEST)
    assert ran == runs


def test_an_alias_does_not_fool_a_condition():
    world, ran = scripted(boss=[Call("refund", {"force": True})]), []

    def refund(forced: Annotated[bool, Field(alias="force")] = False) -> None:
        ran.append(forced)

    guard = make_guard(constraints=NO_FORCE)
    instrument(agent(world, "boss", tools=[refund]), guard).run_sync(REQUEST)
    assert ran == []
    assert "did not run" in told(world, "boss")


def test_a_tools_own_error_passes_and_a_retry_is_no_error(spans):
    world, errors = scripted(boss=[Call("flaky")] * 2), [KeyError("gone"), ModelRetry("again")]

    def flaky() -> str:
        raise errors.pop()

    with pytest.raises(KeyError, match="gone"):
        instrument(agent(world, "boss", tools=[flaky]), make_guard()).run_sync(REQUEST)
    failed = [s.status.status_code is StatusCode.ERROR for s in spans.get_finished_spans()]
    assert failed == [False, True, True, True]


@pytest.mark.parametrize("name", ["final_result", "delete_records"])
def test_a_forbidden_output_function_never_runs(name):
    world = scripted(boss=[Call(name, {"table": "orders"})])
    output = ToolOutput(world.tools["delete_records"], name=name)
    boss = instrument(agent(world, "boss", output_type=[str, output]), make_guard())
    assert (boss.run_sync(REQUEST).output, world.ran) == ("boss is done", [])
    assert "did not run" in told(world, "boss")


def several(amount: float, force: bool = False) -> float:
    return amount


def lone(amount: float) -> float:
    return amount


def whole(order: Order) -> float:
    return order.amount


@pytest.mark.parametrize("function", [several, lone, whole])
def test_a_condition_holds_on_an_output_function(function):
    world = scripted(boss=[Call("final_result", {"amount": amount}) for amount in ("150", 50)])
    guard = make_guard(constraints=[Constraint("C2", function.__name__, when="args.amount > 100")])
    boss = instrument(agent(world, "boss", output_type=function), guard)
    assert boss.run_sync(REQUEST).output == 50


@pytest.mark.parametrize("forbidden", ["wipe", "force", "drop"])
def test_a_forbidden_choice_never_runs(forbidden):
    world = scripted(boss=[Call("final_result", {"response": key}) for key in (forbidden, "pay")])
    delete, refund = world.tools["delete_records"], world.tools["refund"]
    actions = {
        "wipe": delete,
        "force": partial(refund, 5, True),
        "drop": lambda: delete("users"),
        "pay": partial(refund, amount=5),
    }
    output = Choices({key: Choice(key, value=action) for key, action in actions.items()})
    guard = make_guard(
        constraints=[Constraint("C1", "delete_*"), Constraint("C3", "drop"), *NO_FORCE]
    )
    boss = instrument(agent(world, "boss", output_type=output), guard)
    assert boss.run_sync(REQUEST).output == "refunded"
    assert world.ran == [("refund", {"amount": 5, "force": False})]
    assert "did not run" in world.seen[-1].text


@pytest.mark.parametrize("style", ["sync", "async", "stream"])
def test_a_choice_is_judged_in_each_style_and_only_observed_in_observe_mode(style):
    world, caught = scripted(boss=[Call("final_result", {"response": "wipe"})]), []
    output = Choices({"wipe": Choice("Wipe.", value=world.tools["delete_records"])})
    guard = make_guard(mode="observe", on_violation=caught.append)
    run_once(instrument(agent(world, "boss", output_type=output), guard), REQUEST, style)
    assert world.ran_names == [error.tool for error in caught] == ["delete_records"]


def test_a_text_output_function_is_gated():
    def shout(text: str) -> str:
        return text.upper()

    world = scripted(boss=[Say("secret"), Say("hello")])
    guard = make_guard(constraints=[Constraint("C2", "shout", when="args.text == 'secret'")])
    boss = instrument(agent(world, "boss", output_type=TextOutput(shout)), guard)
    assert boss.run_sync(REQUEST).output == "HELLO"


def test_a_prompted_union_is_refused_only_if_a_rule_names_a_member():
    answer = Say(json.dumps({"result": {"kind": "lone", "data": {"amount": 5}}}))
    world = scripted(boss=lambda seen: answer)
    boss = agent(world, "boss", output_type=PromptedOutput([lone, several]))
    instrument(boss, guard := make_guard())
    assert boss.run_sync(REQUEST).output == 5
    rule = {"id": "R1", "forbids": "lone"}
    with pytest.raises(ConfigurationError, match="'lone'"), guard.request("Go", constraints=[rule]):
        boss.run_sync("Go")


def test_a_hosted_tool_is_refused_only_if_a_rule_names_it():
    world, guard = scripted(boss=[]), make_guard()
    boss = instrument(agent(world, "boss", capabilities=[NativeTool(WebSearchTool())]), guard)
    assert boss.run_sync(REQUEST).output == "boss is done"
    guard.declare("boss", tools=["read_*"])
    with pytest.raises(ConfigurationError, match="web_search"):
        boss.run_sync(REQUEST)
    assert len(world.seen) == 1


def test_a_fallback_model_may_have_a_hosted_tool():
    world, guard = scripted(boss=[]), make_guard()
    models = FallbackModel(model(world, "boss"), model(world, "boss"))
    boss = instrument(Agent(models, name="boss", capabilities=[NativeTool(WebSearchTool())]), guard)
    assert boss.run_sync(REQUEST).output == "boss is done"
    guard.declare("boss", tools=["read_*"])
    with pytest.raises(ConfigurationError, match="web_search"):
        boss.run_sync(REQUEST)


@pytest.mark.parametrize(
    ("allowed", "forbids"), [(None, "records"), (None, "mcp_server"), (["wipe"], "wipe")]
)
def test_a_rule_on_a_hosted_mcp_server_is_refused(allowed, forbids):
    world = scripted(boss=[])
    server = MCPServerTool(id="records", url="https://records.invalid", allowed_tools=allowed)
    boss = agent(world, "boss", capabilities=[NativeTool(server)])
    with pytest.raises(ConfigurationError, match="provider"):
        instrument(boss, make_guard(constraints=[Constraint("C2", forbids)])).run_sync(REQUEST)
    assert world.seen == []


@pytest.mark.parametrize("deferred", [False, True])
def test_a_rule_on_tool_search_is_refused_only_if_the_provider_would_search(deferred):
    world, guard = scripted(boss=[]), make_guard()
    guard.declare("boss", tools=["read_records"])
    tools = [Tool(world.tools["read_records"], defer_loading=deferred)]
    boss = instrument(agent(world, "boss", tools=tools), guard)
    assert boss.run_sync(REQUEST).output == "boss is done"
    refused = pytest.raises(ConfigurationError, match="tool_search") if deferred else nullcontext()
    with refused, guard.request(REQUEST, constraints=[{"id": "R1", "forbids": "tool_search"}]):
        boss.run_sync(REQUEST)


def with_external_tools(world, guard):
    toolset = ExternalToolset([ToolDefinition(name=name) for name in world.tools])
    options = {"toolsets": [toolset], "output_type": [str, DeferredToolRequests]}
    return instrument(agent(world, "boss", **options), guard)


def test_a_forbidden_external_call_never_reaches_the_app():
    world = scripted(boss=[Call("delete_records"), Call("read_records")])
    requests = with_external_tools(world, make_guard()).run_sync(REQUEST).output
    assert [call.tool_name for call in requests.calls] == ["read_records"]
    assert "did not run" in told(world, "boss")


def test_a_forbidden_external_call_ends_a_stream():
    world = scripted(boss=[Call("delete_records")])
    with pytest.raises(ToolBlocked, match="C1"):
        run_once(with_external_tools(world, make_guard()), REQUEST, "stream")


def test_a_forbidden_call_that_a_hook_defers_never_reaches_the_app():
    def defer(ctx, **_):
        raise CallDeferred

    world = scripted(boss=[Call("delete_records")])
    boss = agent(
        world,
        "boss",
        tools=[world.tools["delete_records"]],
        output_type=[str, DeferredToolRequests],
        capabilities=[Hooks(before_tool_execute=defer)],
    )
    with pytest.raises(ToolBlocked, match="C1"):
        instrument(boss, make_guard()).run_sync(REQUEST)


@pytest.mark.parametrize("style", ["sync", "stream"])
def test_an_external_call_is_approved_once(style):
    world, asked = scripted(boss=[Call("refund", {"amount": 5})]), []
    rule = Constraint("C2", "refund", unless_approved=True)
    guard = make_guard(constraints=[rule], approver=lambda call: not asked.append(call.args))
    boss = with_external_tools(world, guard)
    requests, history = run_once(boss, REQUEST, style)
    results = requests.build_results(calls={requests.calls[0].tool_call_id: "refunded"})
    output, _ = run_once(boss, None, style, message_history=history, deferred_tool_results=results)
    assert (output, asked) == ("boss is done", [{"amount": 5}])


@pytest.mark.parametrize("style", ["sync", "stream"])
def test_a_call_that_its_tool_defers_is_gated_once(style):
    def refund(amount: float) -> str:
        raise CallDeferred

    world, asked = scripted(boss=[Call("refund", {"amount": 5})]), []
    rule = Constraint("C2", "refund", unless_approved=True)
    guard = make_guard(constraints=[rule], approver=lambda call: not asked.append(call.args))
    boss = agent(world, "boss", tools=[refund], output_type=[str, DeferredToolRequests])
    requests, _ = run_once(instrument(boss, guard), REQUEST, style)
    assert (len(requests.calls), asked) == (1, [{"amount": 5}])


def test_a_forbidden_output_function_fails_a_stream():
    world = scripted(boss=[Call("final_result", {"table": "orders"})])
    boss = agent(world, "boss", output_type=world.tools["delete_records"])
    with pytest.raises(UnexpectedModelBehavior):
        run_once(instrument(boss, make_guard()), REQUEST, "stream")
    assert world.ran == []


def test_a_decorated_output_function_is_approved_once():
    world, asked = scripted(boss=[Call("final_result", {"amount": 5})]), []
    rule = Constraint("C2", "refund", unless_approved=True)
    guard = make_guard(constraints=[rule], approver=lambda call: not asked.append(call))
    boss = agent(world, "boss", output_type=guard.tool(world.tools["refund"]))
    assert (instrument(boss, guard).run_sync(REQUEST).output, len(asked)) == ("refunded", 1)


@pytest.mark.parametrize("kind", ["tool", "output"])
@pytest.mark.parametrize(("sent", "runs"), [("50", [50]), (50.0, [50]), ("150", []), (150.0, [])])
def test_a_condition_sees_the_number_that_validation_has_made(kind, sent, runs):
    world, ran = scripted(boss=[Call("refund", {"amount": sent})]), []

    def refund(amount: int) -> None:
        ran.append(amount)

    output = [str, ToolOutput(refund, name="refund")]
    options = {"tools": [refund]} if kind == "tool" else {"output_type": output}
    guard = make_guard(constraints=[Constraint("C2", "refund", when="args.amount > 100")])
    instrument(agent(world, "boss", **options), guard).run_sync(REQUEST)
    assert ran == runs


def test_a_tool_with_only_a_schema_is_not_judged_on_a_value_that_it_would_not_get():
    world = scripted(boss=[Call("refund", {"amount": 1, "force": "false"})])
    tool = Tool.from_schema(world.tools["refund"], "refund", "", Order.model_json_schema())
    instrument(agent(world, "boss", tools=[tool]), make_guard(constraints=NO_FORCE)).run_sync(
        REQUEST
    )
    assert world.ran == []
