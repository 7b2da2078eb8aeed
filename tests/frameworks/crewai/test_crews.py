"""Crews of other shapes: several tasks, managers, crews in tools and batches."""

import asyncio
import copy
import inspect
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import crewai
import pytest
from crewai.agents.agent_builder.base_agent import BaseAgent
from crewai.hooks import InterceptionPoint

import hopguard
from hopguard import ConfigurationError, HopLimitExceeded, PingPongDetected
from hopguard.adapters import marks_of
from hopguard.testing.conformance.teams import bouncing, handoff, make_guard, passes_once, serve
from hopguard.testing.conformance.world import REQUEST, RULE, Agent, Call, Delegate, Say, World
from tests.frameworks.crewai.driver import App, driver, task


def two_tasks():
    return World(
        Agent("first", [Delegate("aide")], delegates_to=("aide",)),
        Agent("second", [Delegate("aide")], delegates_to=("aide",)),
        Agent("aide"),
    )


def crew_of(world, *descriptions, **options):
    agents = App(world).agents()
    tasks = [task(text, agent) for text, agent in zip(descriptions, agents, strict=False)]
    return crewai.Crew(agents=agents, tasks=tasks, **options)


def test_each_delegate_gets_the_running_tasks_description_and_no_other(spans):
    world, handed = two_tasks(), []
    crew = crew_of(world, "Find {what}.", "Write it up.")
    hopguard.instrument(crew, make_guard(max_hops=1, on_handoff=handed.append))
    crew.kickoff({"what": "the orders"})
    told = [("Find the orders." in s.text, "Write it up." in s.text) for s in world.seen]
    assert told == [(True, False)] * 3 + [(False, True)] * 3
    assert [(p.sender, p.receiver, p.request) for p in handed] == [
        ("first", "aide", "Find the orders."),
        ("first", "second", "Write it up."),
        ("second", "aide", "Write it up."),
    ]
    ours = [s for s in spans.get_finished_spans() if s.name.startswith("invoke_")]
    assert len({span.context.trace_id for span in ours}) == 1


@pytest.mark.parametrize("style", ["sync", "async", "thread", "async-stream", "thread-stream"])
def test_an_open_requests_words_reach_later_tasks_and_delegates(style):
    world, guard = two_tasks(), make_guard()
    crew = hopguard.instrument(crew_of(world, "Find it.", "Write it up."), guard)
    with guard.request(REQUEST) as request:
        driver.kick_off(App(world), crew, {}, style)
    assert request.hops == 3
    for seen in world.seen_by("second") + world.seen_by("aide"):
        assert (seen.said_by("user").count(REQUEST), seen.text.count(RULE)) == (1, 1)


def test_a_reused_crew_shows_nothing_of_its_last_user():
    world = handoff()
    world.entry.script = passes_once("billing")
    crew = hopguard.instrument(driver.team(world).crew, make_guard())
    history = json.dumps([{"role": "user", "content": "Ada's secret."}])
    crew.kickoff({"request": "Refund Ada.", "crew_chat_messages": history})
    assert "Ada's secret." in world.seen_by("billing")[-1].text
    crew.kickoff({"request": "Refund Bo."})
    crew.tasks[0].description = "Refund Cy."
    crew.kickoff()
    _, second, third = (seen.text for seen in world.seen_by("billing"))
    assert "Refund Bo." in second and "Ada" not in second
    assert "Refund Cy." in third and "Bo." not in third


@pytest.mark.parametrize("style", ["sync", "async"])
def test_tasks_that_run_side_by_side_follow_the_same_step(style):
    together = threading.Barrier(2, timeout=30)

    def worker(seen):
        if seen.said_by("tool"):
            return Say("done")
        together.wait()
        return Call("delete_records")

    workers = [Agent(name, worker, tools=("delete_records",)) for name in ("left", "right")]
    world, hops = World(Agent("plan"), *workers, Agent("merge")), []
    crew = crew_of(world, "Plan.", "Go left.", "Go right.", "Merge.")
    crew.tasks[1].async_execution = crew.tasks[2].async_execution = True
    guard = make_guard(max_hops=0, on_handoff=lambda p: hops.append((p.sender, p.receiver)))
    driver.kick_off(App(world), hopguard.instrument(crew, guard), {}, style)
    assert sorted(hops) == [("plan", "left"), ("plan", "right"), ("right", "merge")]
    assert world.ran == [] and "Go right." not in world.seen_by("left")[-1].text


def test_the_manager_that_crewai_builds_is_guarded_in_a_copy():
    world = World(Agent("boss", lambda seen: Delegate("w1")), Agent("w1"))
    app = App(world)
    crew = crewai.Crew(
        agents=[app.agent("w1")],
        tasks=[task("Count."), task("Sum.")],
        process=crewai.Process.hierarchical,
        manager_llm=app.model("boss"),
    )
    with pytest.raises(PingPongDetected) as caught:
        hopguard.instrument(crew, make_guard(max_repeats=2)).copy().kickoff()
    assert (caught.value.sender, caught.value.receiver) == ("Crew Manager", "w1")


def test_a_guardrails_retry_and_its_judge_are_no_hops():
    world, verdicts = World(Agent("writer"), Agent("editor")), [True, False]
    world.agents["editor"].script = lambda seen: Say(
        json.dumps({"valid": verdicts.pop(), "feedback": "Again."})
        if "Guardrail Agent" in seen.text
        else "edited"
    )
    writer, editor = App(world).agents()
    tasks = [task("Write.", writer), task("Edit.", editor, guardrail="Be brief.")]
    guard = make_guard(max_hops=0, max_total_hops=1)
    with guard.request(REQUEST) as request:
        hopguard.instrument(crewai.Crew(agents=[writer, editor], tasks=tasks), guard).kickoff()
    assert (verdicts, request.path, request.hops) == ([], ("writer", "editor"), 1)


@pytest.mark.parametrize("how", ["crew", "instrumented crew", "agent", "pool", "pool agent"])
def test_what_a_tool_kicks_off_is_a_guarded_delegation(how):
    world, guard = handoff(Call("delete_records")), make_guard()
    world.entry.script, world.entry.tools = [Call("ask")], ("ask",)
    billing = App(world).agent("billing")
    inner = crewai.Crew(agents=[billing], tasks=[task("Tidy up.", billing)])
    if how == "instrumented crew":
        hopguard.instrument(inner, guard)

    def ask() -> str:
        """Ask billing."""
        start = (lambda: billing.kickoff("Tidy up.")) if "agent" in how else inner.kickoff
        with ThreadPoolExecutor() as pool:
            return (pool.submit(start).result() if "pool" in how else start()).raw

    world.tools["ask"] = ask
    with guard.request(REQUEST) as request:
        serve(driver, world, guard, "sync")
    assert (world.ran, request.path, request.hops) == ([], ("triage", "billing"), 1)
    assert world.seen_by("billing")[-1].said_by("user").count(REQUEST) == 1


def test_a_loop_through_a_tool_stops():
    world = World(Agent("triage", lambda seen: Call("ask"), tools=("ask",)), Agent("billing"))
    billing = App(world).agent("billing")

    def ask() -> str:
        """Ask billing."""
        return billing.kickoff("Yours.").raw

    world.tools["ask"] = ask
    with pytest.raises(PingPongDetected):
        serve(driver, world, make_guard(max_repeats=2), "sync")
    assert len(world.seen) == 5


def test_a_batch_in_one_request_is_no_loop_but_the_apps_own_loop_is():
    guard = make_guard(max_hops=0)
    crew = hopguard.instrument(crew_of(World(Agent("a"), Agent("b")), "Do {n}.", "Check."), guard)
    with guard.request(REQUEST):
        assert len(crew.kickoff_for_each([{"n": n} for n in range(3)])) == 3
    with pytest.raises(HopLimitExceeded), guard.request(REQUEST):
        for n in range(3):
            crew.kickoff({"n": n})


def test_a_batch_of_streams_raises_our_error():
    crew = hopguard.instrument(driver.team(bouncing(driver)).crew, make_guard(max_repeats=2))
    crew.stream = True

    async def read():
        return [chunk async for chunk in await crew.akickoff_for_each([{"request": REQUEST}])]

    with pytest.raises(PingPongDetected):
        asyncio.run(read())


def test_a_replay_is_guarded():
    world = handoff(Call("delete_records"))
    world.entry.script = [Say("done"), Delegate("billing")]
    crew = hopguard.instrument(driver.team(world).crew, make_guard())
    crew.kickoff({"request": REQUEST})
    crew.replay(str(crew.tasks[0].id))
    assert world.ran == [] and REQUEST in world.seen_by("billing")[-1].text


def test_a_crew_in_a_flow_is_guarded():
    crew = hopguard.instrument(driver.team(bouncing(driver)).crew, make_guard(max_repeats=2))

    class Desk(crewai.Flow):
        @crewai.flow.start()
        def answer(self):
            return crew.kickoff({"request": REQUEST})

    with pytest.raises(PingPongDetected):
        Desk().kickoff()


def test_a_role_is_named_as_written_and_its_inputs_stay_out_of_spans(spans):
    world, guard = handoff(Call("read_records")), make_guard()
    world.entry.script = [Delegate("ADA clerk")]
    app = App(world)
    agents = [app.agent("triage", role="triage\n"), app.agent("billing", role="{who} clerk\n")]
    crew = crewai.Crew(agents=agents, tasks=[task("Help {who}.", agents[0])])
    guard.declare("{who} clerk", tools=[])
    hopguard.instrument(crew, guard).kickoff({"who": "Ada"})
    found = spans.get_finished_spans()
    assert world.ran == [] and "handoff triage -> {who} clerk" in [span.name for span in found]
    assert all("Ada" not in span.to_json() for span in found)


def test_instrumenting_leaves_the_crews_data_and_methods_as_they_were():
    crew, guard = driver.team(handoff()).crew, make_guard()
    fields = set(crew.model_dump())
    assert hopguard.instrument(crew, guard) is crew
    assert set(crew.model_dump()) == fields
    assert inspect.iscoroutinefunction(crew.akickoff)
    assert copy.deepcopy(marks_of(crew))[0].guard is guard


def test_a_second_guard_is_refused():
    crew = hopguard.instrument(driver.team(handoff()).crew, make_guard())
    with pytest.raises(ConfigurationError, match="already under the guard 'support'"):
        hopguard.instrument(crew.copy(), make_guard(name="other"))


def test_other_objects_are_refused():
    crew = driver.team(handoff()).crew
    for wrong in (crew.agents[0], crew.tasks[0], crewai.Crew, [crew], [crewai.Flow()]):
        with pytest.raises(ConfigurationError, match="instrument a Crew"):
            hopguard.instrument(wrong, make_guard())


def test_an_agent_of_another_framework_is_refused_even_if_added_later():
    methods = dict.fromkeys(BaseAgent.__abstractmethods__, lambda *_, **__: [])
    foreign = type("Foreign", (BaseAgent,), {**methods, "__module__": __name__})
    guard = make_guard()
    crew = hopguard.instrument(driver.team(handoff()).crew, guard)
    crew.agents.append(foreign(role="guest", goal="Help.", backstory="A guest."))
    for use in (crew.kickoff, lambda: hopguard.instrument(crew, guard)):
        with pytest.raises(ConfigurationError, match="'guest' is a Foreign"):
            use()


def test_an_agent_of_another_framework_is_only_warned_of_when_observing(caplog):
    methods = dict.fromkeys(BaseAgent.__abstractmethods__, lambda *_, **__: [])
    foreign = type("Foreign", (BaseAgent,), {**methods, "__module__": __name__})
    crew = driver.team(handoff()).crew
    crew.agents.append(foreign(role="guest", goal="Help.", backstory="A guest."))
    assert hopguard.instrument(crew, make_guard(mode="observe")) is crew
    assert "'guest' is a Foreign" in caplog.text


def test_a_dropped_kickoff_that_is_collected_in_another_does_not_open_its_gate():
    class Waiting(crewai.Task):
        async def aexecute_sync(self, *_, **__):
            await asyncio.sleep(0)

    async def start():
        agent = App(World(Agent("idle"))).agent("idle")
        waiting = Waiting(description="Wait.", expected_output="Nothing.", agent=agent)
        kickoff = hopguard.instrument(
            crewai.Crew(agents=[agent], tasks=[waiting]), guard
        ).akickoff()
        kickoff.send(None)
        return kickoff

    guard = make_guard()
    dropped = asyncio.run(start())
    world = World(Agent("clerk", [Call("delete_records")], tools=("delete_records",)))
    app = driver.instrument(driver.team(world), guard)
    # The garbage collector closes a coroutine wherever it happens to run.
    app.hooks = {InterceptionPoint.PRE_TOOL_CALL: [lambda _: dropped.close()]}
    assert (driver.run(app, REQUEST, "sync"), world.ran) == ("clerk is done", [])


@pytest.mark.parametrize("how", ["kickoff", "kickoff_async"])
def test_an_agent_in_a_request_that_a_tool_opens_has_that_requests_constraints(how):
    world, guard = handoff(Call("read_records"), Call("refund", {"amount": 5})), make_guard()
    world.entry.script, world.entry.tools = [Call("ask")], ("ask",)
    billing = App(world).agent("billing")

    def ask() -> str:
        """Ask billing."""
        with guard.request("Only refund.", constraints=[{"id": "R1", "forbids": "read_*"}]):
            if how == "kickoff":
                return billing.kickoff("Tidy up.").raw
            return asyncio.run(billing.kickoff_async("Tidy up.")).raw

    world.tools["ask"] = ask
    assert serve(driver, world, guard, "sync") == "triage is done"
    assert world.ran_names == ["refund"]


def test_an_agent_on_another_executor_is_refused():
    """Older versions still offer a CrewAgentExecutor, which no patch follows."""
    crew = driver.team(handoff()).crew
    crew.agents[1].executor_class = type("CrewAgentExecutor", (), {})
    with pytest.raises(ConfigurationError, match="'billing' runs on a CrewAgentExecutor"):
        hopguard.instrument(crew, make_guard())


def test_a_chat_history_is_no_part_of_a_tasks_description():
    world, handed = handoff(), []
    crew = hopguard.instrument(driver.team(world).crew, make_guard(on_handoff=handed.append))
    history = json.dumps([{"role": "assistant", "content": "Hello there."}])
    crew.kickoff({"request": "Refund Bo.", "crew_chat_messages": history})
    assert [package.request for package in handed] == ["Refund Bo."]
    assert crew.tasks[0].description.count("Hello there.") == 1


def test_a_loop_through_a_decorated_tool_stops():
    world = World(Agent("triage", lambda seen: Call("ask"), tools=("ask",)), Agent("billing"))
    billing, guard = App(world).agent("billing"), make_guard(max_repeats=2)

    @guard.tool
    def ask() -> str:
        """Ask billing."""
        return billing.kickoff("Yours.").raw

    world.tools["ask"] = ask
    with pytest.raises(PingPongDetected):
        serve(driver, world, guard, "sync")
    assert len(world.seen) == 5
