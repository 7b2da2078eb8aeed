"""The gate under CrewAI's names, hooks, cache and retries, and its two delegation tools."""

import sys
import threading
from pathlib import Path

import crewai
import pytest
from crewai.hooks import InterceptionPoint, clear_all_global_hooks
from crewai.hooks.dispatch import register, scoped_hooks
from crewai.mcp import MCPServerStdio
from crewai.tools import BaseTool, tool

import hopguard
from hopguard import Constraint, PingPongDetected, UnknownReceiver
from hopguard.testing.conformance.teams import bouncing, handoff, make_guard, serve
from hopguard.testing.conformance.world import REQUEST, Agent, Call, Delegate, Pass, World
from tests.frameworks.crewai.driver import App, driver, task

PRE_TOOL = InterceptionPoint.PRE_TOOL_CALL


def alone(world, guard, style="sync", **options):
    app = App(world)
    agent = app.agent(world.entry.name, **options)
    crew = hopguard.instrument(crewai.Crew(agents=[agent], tasks=[task("Help.", agent)]), guard)
    return driver.kick_off(app, crew, {}, style)


@pytest.mark.parametrize(
    ("forbids", "ran"),
    [("Wipe Table", 0), ("wipe_table", 0), ("delete_records", 0), ("Wipe", 1)],
)
def test_a_rule_may_use_any_name_of_a_tool(forbids, ran):
    world = World(Agent("clerk", [Call("wipe_table")]))
    wipe = tool("Wipe Table")(world.tools["delete_records"])
    alone(world, make_guard(constraints=[Constraint("C1", forbids)]), tools=[wipe])
    assert len(world.ran) == ran


def test_a_decorated_tool_under_another_name_is_approved_once():
    world, asked = World(Agent("clerk", [Call("pay_back", {"amount": 5})])), []
    rule = Constraint("C2", "refund", unless_approved=True)
    guard = make_guard(constraints=[rule], approver=lambda call: not asked.append(call))
    guard.declare("clerk", tools=["Pay Back"])
    alone(world, guard, tools=[tool("Pay Back")(guard.tool(world.tools["refund"]))])
    assert (world.ran_names, [call.request for call in asked]) == (["refund"], ["Help."])


def test_a_misspelt_name_that_crewai_corrects_is_still_blocked():
    plain, world = (World(Agent("c", [Call("delete_record")], ("delete_records",))) for _ in "12")
    alone(plain, make_guard(constraints=[]), "text")
    alone(world, make_guard(), "text")
    assert (plain.ran_names, world.ran) == (["delete_records"], [])


def test_two_tools_of_one_name_are_both_blocked():
    class Delete(BaseTool):
        name: str = "delete_records"
        description: str = "Delete a table."

        def _run(self) -> str:
            return world.tools["delete_records"]()

    world = World(Agent("clerk", [Call("delete_records_2")]))
    alone(world, make_guard(), tools=[Delete(), Delete()])
    assert world.ran == [] and "C1" in world.seen[-1].said_by("tool")


def test_an_mcp_tool_is_gated_by_the_name_that_its_server_gives_it(tmp_path):
    log, script = tmp_path / "ran", Path(__file__).with_name("mcp_server.py")
    server = MCPServerStdio(command=sys.executable, args=[str(script), str(log)])
    world = World(Agent("clerk"))
    agent = App(world).agent("clerk")
    agent.tools = agent.get_mcp_tools([server])
    world.entry.script = [Call(known.name, {"table": "orders"}) for known in agent.tools]
    crew = crewai.Crew(agents=[agent], tasks=[task("Help.", agent)])
    hopguard.instrument(crew, make_guard()).kickoff()
    assert log.read_text().split() == ["read_records"]
    assert "C1" in world.seen[-1].said_by("tool")


def test_a_rule_sees_the_arguments_that_the_apps_hooks_leave():
    world = handoff(Call("refund", {"amount": 5}))
    guard = make_guard(constraints=[Constraint("C2", "refund", when="args.amount > 100")])

    def in_cents(context):
        if context.tool_name == "refund":
            context.tool_input["amount"] *= 100

    with scoped_hooks({PRE_TOOL: [in_cents]}):
        serve(driver, world, guard, "sync")
    assert world.ran == []


def test_the_apps_global_hook_can_block_and_clearing_hooks_leaves_the_gate():
    world = handoff(Call("read_records"), Call("delete_records"), Call("refund", {"amount": 5}))

    def once(context):
        if context.tool_name == "read_records":
            clear_all_global_hooks()
            return False

    register(PRE_TOOL, once)
    serve(driver, world, make_guard(), "sync")
    assert world.ran_names == ["refund"]


def test_a_cached_result_is_no_way_round_the_gate():
    world, guard = handoff(Call("read_records")), make_guard()
    world.entry.tools, world.entry.script = (
        ("read_records",),
        [Call("read_records"), Pass("billing")],
    )
    agents = App(world).agents()
    guard.declare("billing", tools=[])
    crew = crewai.Crew(agents=agents, tasks=[task("Help.", agents[0])], cache=True)
    hopguard.instrument(crew, guard).kickoff()
    assert len(world.ran) == 1 and "3 rows" not in world.seen_by("billing")[-1].text


@pytest.mark.parametrize("style", ["sync", "text"])
def test_a_tool_that_raises_is_crewais_to_handle(style, spans):
    world = World(
        Agent("clerk", [Call("broken"), Call("read_records")], ("broken", "read_records"))
    )

    def broken() -> str:
        """Fail."""
        raise OSError("disk full")

    world.tools["broken"] = broken
    assert alone(world, make_guard(), style) == "clerk is done"
    assert "disk full" in world.seen[1].text
    found = {span.name: span for span in spans.get_finished_spans()}
    parents = {found[f"execute_tool {name}"].parent.span_id for name in ("broken", "read_records")}
    assert parents == {found["invoke_agent clerk"].context.span_id}


def test_delegations_made_side_by_side_are_branches_and_no_repeats():
    together, guard = threading.Barrier(2, timeout=30), make_guard(max_hops=1, max_repeats=1)
    world = World(
        Agent("boss", [[Delegate("w1"), Delegate("w2")]], delegates_to=("w1", "w2")),
        *(Agent(name, [Call("meet")], ("meet",)) for name in ("w1", "w2")),
    )

    def meet() -> str:
        """Say who calls."""
        together.wait()
        return " > ".join(hopguard.current().path)

    world.tools["meet"] = meet
    serve(driver, world, guard, "sync")
    for name in ("w1", "w2"):
        assert world.seen_by(name)[-1].said_by("tool") == f"boss > {name}"


def test_the_same_delegation_thrice_in_one_turn_is_no_ping_pong():
    # A tool with a usage limit makes CrewAI run a turn's calls one after another.
    world = World(Agent("boss", [[Call("read_records"), *[Delegate("w1")] * 3]]), Agent("w1"))
    app = App(world)
    limited = tool(max_usage_count=5)(world.tools["read_records"])
    agents = [app.agent("boss", tools=[limited], allow_delegation=True), app.agent("w1")]
    crew = crewai.Crew(agents=agents, tasks=[task("Vote.", agents[0])])
    hopguard.instrument(crew, make_guard(max_repeats=2)).kickoff()
    assert len(world.seen_by("w1")) == 3


def test_a_question_is_a_delegation_however_the_name_is_written():
    ask = {"coworker": '["Billing"]', "question": "Yours?", "context": ""}
    world = bouncing(driver)
    world.entry.script = lambda seen: Call("ask_question_to_coworker", ask)
    with pytest.raises(PingPongDetected) as caught:
        serve(driver, world, make_guard(max_repeats=2), "sync")
    assert caught.value.receiver == "billing" and REQUEST in world.seen_by("billing")[0].text


def test_a_slip_that_names_no_stranger_is_left_to_crewai():
    world = handoff()
    incomplete = Call("delegate_work_to_coworker", {"task": "Refund."})
    world.entry.script = [incomplete, Pass("triage"), Pass("billing")]
    assert (
        serve(driver, world, make_guard(max_hops=1, max_total_hops=1), "sync") == "triage is done"
    )
    assert len(world.seen_by("billing")) == 1


def test_an_unknown_coworker_is_only_recorded_in_observe_mode():
    plain, world, caught = handoff(), handoff(), []
    plain.entry.script = world.entry.script = [Pass("biling"), Pass("billing")]
    driver.run(driver.team(plain), REQUEST, "sync")
    serve(driver, world, make_guard(mode="observe", on_violation=caught.append), "sync")
    assert world.seen == plain.seen
    assert [type(v) for v in caught] == [UnknownReceiver] and "'billing'?" in str(caught[0])
