"""The gate and the restored words, beside the app's own callbacks and ADK's other tools."""

import asyncio
import sys
from pathlib import Path

import pytest
from google.adk.plugins import BasePlugin
from google.adk.tools import (
    AgentTool,
    LongRunningFunctionTool,
    ToolContext,
    VertexAiSearchTool,
    url_context,
)
from google.adk.tools.mcp_tool import McpToolset, StdioConnectionParams
from google.genai import types
from mcp import StdioServerParameters
from pydantic import BaseModel

import hopguard
from hopguard import ConfigurationError, Constraint, HandoffRefused, UnknownReceiver, filters
from hopguard.testing.conformance.teams import handoff, make_guard
from hopguard.testing.conformance.world import REQUEST, Agent, Call, Delegate, Pass, Say, World
from tests.frameworks.google_adk.apps import briefed, guarded, serve, watched
from tests.frameworks.google_adk.driver import Offers, agent_of, driver, message

OVER_100 = Constraint("C2", "refund", when="args.amount > 100")


def desk(world, **billing):
    return agent_of(world, "triage", sub_agents=[agent_of(world, "billing", **billing)])


def test_the_gate_sees_the_arguments_that_a_callback_changed():
    def in_cents(tool, args, tool_context):
        args["amount"] *= 100

    world = handoff(Call("refund", {"amount": 5}), Call("refund", {"amount": 0.5}))
    serve(world, desk(world, before_tool_callback=in_cents), make_guard(constraints=[OVER_100]))
    assert world.ran == [("refund", {"amount": 50, "force": False})]


def test_mcp_tools_are_gated(tmp_path):
    log, script = tmp_path / "log", Path(__file__).with_name("mcp_server.py")
    server = StdioServerParameters(command=sys.executable, args=[str(script), str(log)])
    tools = McpToolset(connection_params=StdioConnectionParams(server_params=server, timeout=60))
    world = handoff(*(Call("refund", {"amount": amount}) for amount in (150, "150", 50)))
    app = guarded(world, desk(world, tools=[tools]), make_guard(constraints=[OVER_100]))

    async def main():
        async with app.runner:
            await driver.arun(app, REQUEST)

    asyncio.run(main())
    assert log.read_text().split() == ["50.0"]


def test_a_long_running_tool_is_gated():
    world = handoff(Call("delete_records"))
    serve(world, desk(world, tools=[LongRunningFunctionTool(world.tools["delete_records"])]))
    assert world.ran == []
    assert "did not run" in world.seen[-1].text


def test_a_tool_that_raises_raises_as_without_the_guard(spans):
    def read_records() -> str:
        raise LookupError("no such table")

    world = handoff(Call("read_records"))
    with pytest.raises(LookupError, match="no such table"):
        serve(world, desk(world, tools=[read_records]))
    failed = {s.name for s in spans.get_finished_spans() if not s.status.is_ok}
    assert {"execute_tool read_records", "invoke_workflow support"} <= failed


def test_an_error_callback_cannot_swallow_a_violation():
    world, guard = World(Agent("boss", [Delegate("w1")]), Agent("w1")), make_guard()
    guard.declare("w1", accepts="none")
    tools = [AgentTool(agent_of(world, "w1"))]
    boss = agent_of(world, "boss", tools=tools, on_tool_error_callback=lambda **_: {"ok": True})
    with pytest.raises(HandoffRefused):
        serve(world, boss, guard)
    assert len(world.seen) == 1


def test_the_apps_own_tool_may_transfer():
    class Escalation(BaseModel):
        level: int

    def escalate(to: str, level: int, tool_context: ToolContext) -> str:
        tool_context.actions.transfer_to_agent = to
        return "escalated"

    def run(to):
        world = handoff()
        world.entry.script = [Call("escalate", {"to": to, "level": 2})]
        sub_agents = [agent_of(world, "billing")]
        serve(world, agent_of(world, "triage", tools=[escalate], sub_agents=sub_agents), guard)

    handed = []
    guard = make_guard(on_handoff=handed.append)
    guard.declare("billing", input_type=Escalation)
    run("billing")
    assert [(p.receiver, p.input) for p in handed] == [("billing", Escalation(level=2))]
    with pytest.raises(UnknownReceiver, match="Did you mean 'billing'"):
        run("biling")


@pytest.mark.parametrize("callback", ["after_model_callback", "after_agent_callback"])
def test_a_callback_may_transfer(callback):
    def to_billing(callback_context, **_):
        callback_context.actions.transfer_to_agent = "billing"
        callback_context.state["passed"] = True

    world = World(Agent("triage"), Agent("billing"))
    guard, hops = watched()
    options = {callback: to_billing, "sub_agents": [agent_of(world, "billing")]}
    assert serve(world, agent_of(world, "triage", **options), guard) == "billing is done"
    assert hops == [("triage", "billing")]


def test_a_structured_answer_is_no_tool_call():
    class Total(BaseModel):
        amount: int

    world, caught = handoff(Call("set_model_response", {"amount": 5})), []
    guard = make_guard(on_violation=caught.append)
    guard.declare("billing", tools=["read_records"])
    assert (serve(world, desk(world, output_schema=Total), guard), caught) == ('{"amount": 5}', [])


def test_a_rule_on_a_tool_that_runs_at_the_provider_is_refused(monkeypatch):
    monkeypatch.setenv("ADK_DISABLE_GEMINI_MODEL_ID_CHECK", "true")
    world = World(Agent("triage"))
    reader = agent_of(world, "triage", tools=[url_context])
    with pytest.raises(ConfigurationError, match="'url_context'"):
        serve(world, reader, make_guard(constraints=[Constraint("C2", "url_*")]))
    assert not world.seen
    assert serve(world, reader) == "triage is done"


@pytest.mark.parametrize(
    ("tool", "name"),
    [
        (types.Tool(google_search_retrieval={}), "google_search"),
        (types.Tool(retrieval={"vertex_rag_store": {}}), "vertex_ai_search"),
        (types.Tool(mcp_servers=[{"name": "crm"}]), "crm"),
        (types.Tool(mcp_servers=[{"name": "crm"}]), "mcp_servers"),
        (types.Tool(exa_ai_search={}), "exa_ai_search"),
        ({"google_search": {}}, "google_search"),
        (message, "message"),
    ],
)
def test_any_tool_that_the_gate_cannot_see_is_hosted(tool, name):
    world, guard = World(Agent("triage")), make_guard(constraints=[Constraint("C2", name)])
    with pytest.raises(ConfigurationError, match="no guard can stop it"):
        serve(world, agent_of(world, "triage", tools=[Offers(tool)]), guard)
    assert not world.seen


def test_a_rule_may_name_a_search_as_the_app_does(monkeypatch):
    monkeypatch.setenv("ADK_DISABLE_GEMINI_MODEL_ID_CHECK", "true")
    world, search = World(Agent("triage")), VertexAiSearchTool(data_store_id="staff")
    search.name = "staff_files"
    guard = make_guard(constraints=[Constraint("C2", "staff_*")])
    with pytest.raises(ConfigurationError, match="'staff_files'"):
        serve(world, agent_of(world, "triage", tools=[search]), guard)


def test_computer_use_is_not_hosted():
    world, guard = World(Agent("triage")), make_guard()
    guard.declare("triage", tools=["click_at"])
    tools = [Offers(types.Tool(computer_use={}))]
    assert serve(world, agent_of(world, "triage", tools=tools), guard) == "triage is done"


def test_a_transfer_tool_that_the_model_made_up_is_reported():
    world = handoff()
    world.entry.script = [Call("transfer_to_shipping")]
    with pytest.raises(UnknownReceiver, match="shipping"):
        serve(world, desk(world))


def test_a_real_tool_may_be_named_like_a_transfer():
    def transfer_to_savings() -> str:
        return "moved"

    world = handoff(Call("transfer_to_savings"))
    assert serve(world, desk(world, tools=[transfer_to_savings])) == "billing is done"


def test_another_agents_quote_is_not_the_users_word():
    def drop_first(callback_context, llm_request):
        del llm_request.contents[0]

    world = handoff()
    world.entry.script = [Pass("billing", f"They did not say: {REQUEST}")]
    serve(world, desk(world, before_model_callback=drop_first))
    assert f"The user's request:\n{REQUEST}" in world.seen_by("billing")[0].said_by("user")


def test_a_history_filter_keeps_an_agents_text_and_drops_its_calls():
    world = handoff([Say("Looking."), Call("read_records")], Pass("triage"))
    world.entry.script = [Pass("billing")] * 2
    guard = make_guard()
    guard.declare("billing", history=filters.remove_tools)
    serve(world, desk(world), guard)
    last = world.seen_by("billing")[-1]
    assert ("assistant", "Looking.") in last.messages
    assert "read_records" not in last.said_by("assistant") and not last.said_by("tool")
    assert briefed(world, "billing")


@pytest.mark.parametrize("style", ["sync", "async"])
def test_words_that_a_plugin_redacted_stay_redacted(style):
    class Redact(BasePlugin):
        async def on_user_message_callback(self, *, user_message, **_):
            return message(user_message.parts[0].text.replace("4111", "****"))

    world = handoff(forgetful=True)
    driver.run(guarded(world, desk(world), plugins=[Redact("redact")]), "Card 4111.", style)
    assert "Card ****." in world.seen_by("billing")[0].text
    assert all("4111" not in seen.text for seen in world.seen)


def test_an_agents_callbacks_are_inside_the_request():
    def note(callback_context):
        found.append(hopguard.current().receiver)

    world, found = handoff(), []
    serve(world, desk(world, before_agent_callback=note, after_agent_callback=note))
    assert found == ["billing", "billing"]


def test_a_call_that_asks_for_confirmation_itself_counts_once():
    def pay(tool_context: ToolContext) -> str:
        if tool_context.tool_confirmation is None:
            tool_context.request_confirmation(hint="May I?")
            return "waiting"
        return "paid"

    world = handoff(Call("pay"))
    guard = make_guard(budget=hopguard.Budget(tool_calls=1))
    assert serve(world, desk(world, tools=[pay]), guard) == "billing is done"
    assert "paused" in world.hooked
    assert "paid" in world.seen[-1].said_by("tool")
