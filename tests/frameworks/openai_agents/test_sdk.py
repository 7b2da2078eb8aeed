"""What is particular to the OpenAI Agents SDK."""

import asyncio
import sys
from pathlib import Path

import agents
import pytest
from agents import Agent, RunConfig, Runner, RunState, SQLiteSession, function_tool, handoff
from agents.mcp import MCPServerStdio
from agents.run_config import ModelInputData
from openai.types.responses import ResponseCustomToolCall
from opentelemetry import trace
from pydantic import BaseModel

import hopguard
from hopguard import ConfigurationError, Constraint, HandoffPackage, HopLimitExceeded, ToolBlocked
from hopguard.telemetry import AgentSpanProcessor
from hopguard.testing.conformance import teams
from hopguard.testing.conformance import world as script
from hopguard.testing.conformance.teams import bouncing, make_guard
from hopguard.testing.conformance.words import assert_briefed
from hopguard.testing.conformance.world import REQUEST, RULE, Call, Delegate, World
from tests.frameworks.openai_agents.driver import driver
from tests.frameworks.openai_agents.scripted import ScriptedModel, assistant_message
from tests.pages import ROOT, run, run_page

styles = pytest.mark.parametrize("style", driver.styles)


def guarded(guard=None):
    return hopguard.instrument(Runner, guard or make_guard())


def nested(*worker_script):
    return World(
        script.Agent("boss", [Delegate("w1")], delegates_to=("w1",)),
        script.Agent("w1", list(worker_script), tools=("delete_records", "refund")),
    )


@styles
def test_a_loop_stops_at_max_hops(style):
    world = bouncing(driver)
    with pytest.raises(HopLimitExceeded, match="max_hops=3") as caught:
        teams.serve(driver, world, make_guard(), style)
    assert (len(world.seen), caught.value.hop) == (4, 4)


def test_mcp_tools_are_gated_and_one_may_be_called_transfer_to(tmp_path):
    calls = [Call("transfer_to_savings", {"amount": n}) for n in (500, 5)]
    world = World(script.Agent("bank", [Call("delete_records"), *calls]))
    rule = Constraint("C2", "transfer_*", when="args.amount > 100")
    runner = guarded(make_guard(constraints=[script.NO_DELETING, rule]))
    program = [str(Path(__file__).with_name("mcp_server.py")), str(tmp_path)]

    async def main():
        params = {"command": sys.executable, "args": program}
        async with MCPServerStdio(params, client_session_timeout_seconds=120) as server:
            return await runner.run(driver.build(world)[0].clone(mcp_servers=[server]), REQUEST)

    assert asyncio.run(main()).final_output == "bank is done"
    assert [path.name for path in tmp_path.iterdir()] == ["transfer_5"]
    assert "constraint C1" in world.seen[-1].text and "constraint C2" in world.seen[-1].text


def test_function_tool_sees_no_difference():
    def refund(context: agents.RunContextWrapper, amount: int = 1) -> str:
        """Refund.

        Args:
            amount: How much.
        """

    async def ask(task: str, package: HandoffPackage): ...

    guard = make_guard()
    plain, decorated = function_tool(refund), function_tool(guard.tool(refund))
    for field in ("name", "description", "params_json_schema"):
        assert getattr(decorated, field) == getattr(plain, field)
    assert list(function_tool(guard.agent(ask)).params_json_schema["properties"]) == ["task"]
    with pytest.raises(ConfigurationError, match="below the framework's"):
        guard.tool(plain)


@styles
def test_restored_text_is_not_stored(style):
    world = teams.handoff(Call("read_records"), forgetful=True)
    app = driver.instrument(driver.team(world, stored=True), make_guard())
    driver.run(app, REQUEST, style, conversation="c")
    stored = asyncio.run(app.sessions["c"].get_items())
    assert [item["content"] for item in stored if item.get("role") == "user"] == [REQUEST]


def test_nested_history_and_the_apps_own_filter():
    def shout(data):
        return ModelInputData(data.model_data.input[-1:], "SHOUT")

    for config in (RunConfig(nest_handoff_history=True), {"call_model_input_filter": shout}):
        world = teams.handoff()
        guarded().run_sync(driver.build(world)[0], REQUEST, run_config=config)
        assert_briefed(world, "billing", REQUEST)
    assert world.seen[-1].said_by("system").startswith("SHOUT\n\nConstraints that bind")


def test_history_kept_at_the_provider_gets_no_second_copy():
    world = teams.handoff(Call("read_records"))
    guarded().run_sync(driver.build(world)[0], REQUEST, conversation_id="conv_1")
    assert sum(seen.said_by("user").count(REQUEST) for seen in world.seen) == 1
    assert [seen.said_by("system").count(RULE) for seen in world.seen] == [1, 1, 1]
    assert not any(RULE in seen.said_by("user") for seen in world.seen)


@pytest.mark.parametrize(
    "options", [{"run_config": RunConfig()}, {"on_stream": lambda event: None}]
)
def test_an_agent_tool_with_a_config_or_stream_of_its_own_is_guarded(options):
    world = nested(Call("delete_records"))
    boss, worker = driver.build(world)
    boss.tools = [worker.as_tool("w1", "Ask.", **options)]
    guarded().run_sync(boss, REQUEST)
    assert world.ran == []
    assert_briefed(world, "w1", REQUEST)


@styles
def test_a_pause_inside_an_agent_tool_is_no_hop(style):
    world, handed = nested(Call("refund", {"amount": 5})), []
    guard = make_guard(max_total_hops=1, on_handoff=handed.append)
    assert teams.serve(driver, world, guard, style, confirm=("refund",)) == "boss is done"
    assert (world.hooked, world.ran_names, len(handed)) == (["paused"], ["refund"], 1)


@pytest.mark.parametrize("serialised", [False, True])
def test_a_resume_keeps_the_words_the_budget_and_the_requests_constraints(serialised):
    turns = Call("refund", {"amount": 5}), Call("read_records"), script.Pass("triage")
    world = teams.handoff(*turns, passes_to=("triage",), forgetful=not serialised)
    guard, triage = make_guard(max_hops=1), driver.build(world, confirm=("refund",))[0]
    with guard.request(REQUEST, constraints=[{"id": "R1", "forbids": "read_*"}]):
        state = guarded(guard).run_sync(triage, REQUEST).to_state()
    if serialised:
        state = asyncio.run(RunState.from_string(triage, state.to_string()))
    state.approve(state.get_interruptions()[0])
    with pytest.raises(HopLimitExceeded):
        guarded(guard).run_sync(triage, state)
    assert world.ran_names == ["refund"]
    assert_briefed(world, "billing", REQUEST)


@styles
def test_a_trip_in_a_tool_that_ends_the_run_still_reaches_the_caller(style):
    app = driver.instrument(driver.team(nested()), make_guard(max_hops=0))
    app.steps[0].tool_use_behavior = "stop_on_first_tool"
    with pytest.raises(HopLimitExceeded):
        driver.run(app, REQUEST, style)


def test_a_handoffs_arguments_are_its_context():
    class Why(BaseModel):
        reason: str

    world, handed = teams.handoff(), []
    world.entry.script = [Call("escalate", {"reason": "angry"})]
    triage, billing = driver.build(world)
    triage.handoffs = [
        handoff(
            billing,
            tool_name_override="escalate",
            on_handoff=lambda context, why: None,
            input_type=Why,
        )
    ]
    guard = make_guard(on_handoff=handed.append)
    guard.declare("billing", input_type=Why)
    guarded(guard).run_sync(triage, REQUEST)
    assert [(p.reason, p.input) for p in handed] == [("angry", Why(reason="angry"))]


def test_a_stream_outlives_the_block_that_opened_its_request(spans):
    world, guard = teams.handoff(Call("read_records")), make_guard()

    async def main():
        with guard.request(REQUEST, constraints=[{"id": "R1", "forbids": "read_*"}]) as request:
            result = guarded(guard).run_streamed(driver.build(world)[0], REQUEST)
        async for _ in result.stream_events():
            assert hopguard.current() is None
        return request

    assert (asyncio.run(main()).path, world.ran) == (("triage", "billing"), [])
    assert spans.get_finished_spans()[-1].name == "invoke_workflow support"


@pytest.mark.parametrize("streamed", [False, True])
def test_cancellation_ends_every_span(spans, streamed):
    world = teams.handoff(Call("read_records"))

    async def main():
        async def read_records():
            started.set()
            await asyncio.Event().wait()

        started, world.tools["read_records"] = asyncio.Event(), read_records
        triage = driver.build(world)[0]
        if streamed:
            task = guarded().run_streamed(triage, REQUEST).run_loop_task
        else:
            task = asyncio.ensure_future(guarded().run(triage, REQUEST))
        await started.wait()
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(main())
    assert len(spans.get_finished_spans()) == 5


def test_model_calls_are_named_after_their_agent(spans):
    provider, world = trace.get_tracer_provider(), teams.handoff()
    provider.add_span_processor(AgentSpanProcessor())

    class Hooks(agents.RunHooks):
        async def on_llm_start(self, *_):
            provider.get_tracer("app").start_span("chat").end()

    guarded().run_sync(driver.build(world)[0], REQUEST, hooks=Hooks())
    chats = [span for span in spans.get_finished_spans() if span.name == "chat"]
    assert [span.attributes["gen_ai.agent.name"] for span in chats] == ["triage", "billing"]


@pytest.mark.parametrize("name", ["delete_records", "read_records"])
def test_a_custom_tool_is_gated_too(name):
    ran = []
    tool = agents.CustomTool(name, "Do.", lambda context, text: ran.append(text) or "ok")
    call = ResponseCustomToolCall(type="custom_tool_call", name=name, input="x", call_id="1")
    agent = Agent("a", tools=[tool], model=ScriptedModel.of([call], [assistant_message("done")]))
    try:
        guarded().run_sync(agent, REQUEST)
    except ToolBlocked:
        ran.append("blocked")
    assert ran == (["x"] if name == "read_records" else ["blocked"])


def test_a_rule_on_a_hosted_tool_is_refused_before_the_model_is_called():
    model = ScriptedModel.of([assistant_message("done")])
    agent = Agent("a", tools=[agents.WebSearchTool()], model=model)
    with pytest.raises(ConfigurationError, match="'web_search'"):
        guarded(make_guard(constraints=[Constraint("C", "web_*")])).run_sync(agent, REQUEST)
    assert guarded().run_sync(agent, REQUEST).final_output == "done"


def test_wrong_objects():
    for wrong in (Agent("a"), Runner(), guarded()):
        with pytest.raises(ConfigurationError, match="Runner"):
            hopguard.instrument(wrong, make_guard())


def test_the_session_names_the_conversation(spans):
    guarded().run_sync(driver.build(teams.handoff())[0], REQUEST, session=SQLiteSession("s-1"))
    assert {s.attributes["gen_ai.conversation.id"] for s in spans.get_finished_spans()} == {"s-1"}


@pytest.mark.newest  # they script the model with agents.testing, which is new in 0.21
def test_the_example_and_the_page(tmp_path):
    example = ROOT / "examples/frameworks/openai_agents_ping_pong.py"
    printed = run([sys.executable, str(example)], tmp_path)
    assert "hop 4  REFUSED hop_limit" in printed and "'billing' to 'triage'" in printed
    assert run_page("docs/frameworks/openai_agents.md", tmp_path)


@pytest.mark.parametrize("converts", [True, False], ids=["function_tool", "raw"])
def test_a_number_sent_as_text_runs_only_if_it_will_be_converted(converts):
    async def raw(context, arguments):
        world.ran.append(("refund", arguments))

    calls = [Call("refund", {"amount": n}) for n in ("50", "500")]
    world = World(script.Agent("a", calls, ("refund",)))
    (agent,) = driver.build(world)
    if not converts:
        agent.tools = [agents.FunctionTool("refund", "", agent.tools[0].params_json_schema, raw)]
    rule = Constraint("C2", "refund", when="args.amount > 100")
    guarded(make_guard(constraints=[rule])).run_sync(agent, REQUEST)
    assert world.ran == ([("refund", {"amount": 50, "force": False})] if converts else [])
