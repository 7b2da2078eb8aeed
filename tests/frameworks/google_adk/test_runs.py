"""Sessions, pauses, runs that end early, runs inside runs, and what `instrument` takes."""

import asyncio
import gc
import logging
from contextlib import aclosing

import pytest
from google.adk.agents import BaseAgent, LiveRequestQueue, LlmAgent, SequentialAgent
from google.adk.apps import App, ResumabilityConfig
from google.adk.events import Event
from google.adk.runners import Runner
from google.adk.telemetry import _instrumentation
from google.adk.workflow import START, Workflow
from opentelemetry import trace

import hopguard
from hopguard import ConfigurationError, Constraint, HandoffRefused, HopLimitExceeded
from hopguard.telemetry import AgentSpanProcessor
from hopguard.testing.conformance.teams import bouncing, handoff, make_guard
from hopguard.testing.conformance.world import REQUEST, Agent, Call, Delegate, Pass, Say, World
from tests import pages
from tests.frameworks.google_adk.apps import briefed, guarded, serve, watched
from tests.frameworks.google_adk.driver import Served, agent_of, driver, message, runner_of

WHERE = {"user_id": "user", "session_id": "c1"}


def team(world, guard=None, **options):
    return driver.instrument(driver.team(world, **options), guard or make_guard())


def desk(world, confirm=(), **billing):
    return agent_of(world, "triage", sub_agents=[agent_of(world, "billing", confirm, **billing)])


@pytest.fixture
def quiet(caplog):
    """No span is written on after its end, and no context is left from the wrong task."""
    yield
    logged = [r for r in caplog.get_records("call") if r.levelno >= logging.WARNING]
    assert [r.getMessage() for r in logged if r.name.startswith(("opentel", "asyncio"))] == []


def test_the_next_turn_does_not_go_to_a_refused_receiver():
    world, guard = handoff(), make_guard()
    world.entry.tools = ("read_records",)
    world.entry.script = [[Call("read_records"), Pass("billing")]]
    guard.declare("triage", hands_to=[])
    app = team(world, guard)
    with pytest.raises(HandoffRefused):
        driver.run(app, REQUEST, "async", "c1")
    assert driver.run(app, "Hello?", "async", "c1") == "triage is done"
    assert "3 rows" in world.seen[-1].said_by("tool")


def test_a_veto_is_the_apps_own_exception():
    def veto(package):
        raise PermissionError("not today")

    world = handoff()
    with pytest.raises(PermissionError, match="not today"):
        driver.run(team(world, make_guard(before_handoff=veto)), REQUEST, "async")
    assert not world.seen_by("billing")


def test_a_caller_that_stops_at_the_final_response_gets_the_error(quiet):
    async def main():
        async for event in runner.run_async(new_message=message(REQUEST), **WHERE):
            if event.is_final_response():
                break

    runner = team(bouncing(driver)).runner
    with pytest.raises(HopLimitExceeded):
        asyncio.run(main())


def test_a_rewound_turn_is_not_restored():
    async def main():
        events = app.runner.run_async(new_message=message("Close my account."), **WHERE)
        (event,) = [event async for event in events]
        await app.runner.rewind_async(rewind_before_invocation_id=event.invocation_id, **WHERE)
        await driver.arun(app, REQUEST, conversation="c1")

    world = handoff(forgetful=True)
    world.entry.script = [Say("Sure?"), Pass("billing")]
    app = team(world)
    asyncio.run(main())
    assert briefed(world, "billing")
    assert "Close my account." not in world.seen[-1].text


@pytest.mark.parametrize("resumable", [False, True])
def test_the_path_and_budget_last_over_a_pause(resumable):
    world, asked = handoff(Call("refund", {"amount": 5}), Pass("triage")), []
    rule = Constraint("C2", "refund", unless_approved=True)
    guard = make_guard(max_hops=1, constraints=[rule], approver=lambda c: not asked.append(c))
    config = ResumabilityConfig(is_resumable=resumable)
    with pytest.raises(HopLimitExceeded) as caught:
        serve(world, desk(world, ["refund"]), guard, resumability_config=config)
    assert caught.value.path == ("triage", "billing", "triage")
    assert (world.hooked, world.ran_names) == (["paused"], ["refund"])
    assert [call.request for call in asked] == [REQUEST]


def test_a_pause_in_a_pipeline_is_no_hop():
    pay = Agent("pay", [Call("refund", {"amount": 5})], tools=("refund",))
    world = World(Agent("plan"), pay, Agent("report"))
    steps = [agent_of(world, name, ["refund"]) for name in world.agents]
    guard, hops = watched(max_hops=0, max_total_hops=2)
    config = ResumabilityConfig(is_resumable=True)
    serve(world, SequentialAgent(name="all", sub_agents=steps), guard, resumability_config=config)
    assert (hops, world.ran_names) == ([("plan", "pay"), ("pay", "report")], ["refund"])


# With no guard too, the floor logs "Failed to detach context" for a stream that is dropped.
@pytest.mark.parametrize(
    "how", ["closed", pytest.param("dropped", marks=pytest.mark.newest), "sync"]
)
def test_an_abandoned_stream_ends_its_request(how, spans, quiet):
    async def main():
        events = runner.run_async(new_message=message(REQUEST), **WHERE)
        async for event in events:
            assert hopguard.current() is None
            if event.author == "billing":
                break
        if how == "closed":
            await events.aclose()
        del events
        while "invoke_workflow support" not in [s.name for s in spans.get_finished_spans()]:
            await asyncio.sleep(0.01)

    runner = team(handoff(Call("read_records"))).runner
    if how == "sync":
        events = runner.run(new_message=message(REQUEST), **WHERE)
        next(event for event in events if event.author == "billing")
        events.close()
    else:
        asyncio.run(main())
    (workflow,) = [s for s in spans.get_finished_spans() if s.name == "invoke_workflow support"]
    assert workflow.attributes["hopguard.path"] == "triage > billing"


@pytest.mark.newest  # it drops its stream, as above
def test_a_program_may_end_at_the_final_response(spans, quiet):
    async def main():
        async for event in runner.run_async(new_message=message(REQUEST), **WHERE):
            if event.is_final_response():
                return event.author

    runner = team(handoff()).runner
    assert asyncio.run(main()) == "billing"
    gc.collect()
    assert "invoke_workflow support" in [s.name for s in spans.get_finished_spans()]


def test_the_apps_loop_may_stop_each_run_at_its_final_response():
    async def main():
        with guard.request(REQUEST):
            for app in apps * 10:
                async for event in app.runner.run_async(new_message=message("Yours."), **WHERE):
                    if event.is_final_response():
                        break

    world, guard = World(Agent("a"), Agent("b")), make_guard(max_total_hops=5)
    apps = [guarded(world, agent_of(world, name), guard) for name in "ab"]
    with pytest.raises(HopLimitExceeded, match="max_total_hops=5"):
        asyncio.run(main())


def test_adks_own_metrics_still_find_their_agent():
    def read_records() -> str:
        found.append(_instrumentation._agent_invocation_scope().agent_name)
        return "3 rows"

    world, found = handoff(Call("read_records")), []
    serve(world, desk(world, tools=[read_records]))
    assert found == ["billing"]


def test_cancellation_passes_through_and_ends_the_request(spans, quiet):
    async def main():
        async def read_records() -> str:
            task.cancel()
            await asyncio.Event().wait()

        app = guarded(world, desk(world, tools=[read_records]))
        task = asyncio.create_task(driver.arun(app, REQUEST))
        with pytest.raises(asyncio.CancelledError):
            await task

    world = handoff(Call("read_records"))
    asyncio.run(main())
    ended = {s.name for s in spans.get_finished_spans() if "hopguard.hop" in s.attributes}
    assert {"execute_tool read_records", "invoke_agent billing"} <= ended
    assert "invoke_workflow support" in [s.name for s in spans.get_finished_spans()]


def test_the_apps_loop_over_two_runners_is_one_request():
    world, guard = World(Agent("a"), Agent("b")), make_guard()
    apps = [guarded(world, agent_of(world, name), guard) for name in "ab"]
    with pytest.raises(HopLimitExceeded) as caught, guard.request(REQUEST):
        for app in apps * 5:
            driver.run(app, "Your turn.", "sync")
    assert caught.value.path == ("a", "b", "a", "b", "a")
    assert briefed(world, "b")


@pytest.mark.parametrize("instrumented", [False, True])
def test_a_runner_inside_a_tool_is_a_delegation(instrumented):
    async def ask(request: str) -> str:
        return await driver.arun(inner, request)

    worker = Agent("w1", [Call("delete_records")], tools=("delete_records",))
    world = World(Agent("boss", [Delegate("ask")]), worker)
    guard, hops = watched()
    inner = Served(world, runner_of(agent_of(world, "w1")))
    if instrumented:
        hopguard.instrument(inner.runner, guard)
    serve(world, agent_of(world, "boss", tools=[ask]), guard)
    assert (hops, world.ran, briefed(world, "w1")) == ([("boss", "w1")], [], True)


@pytest.mark.parametrize("instrumented", [False, True])
def test_a_task_that_outlives_its_run_gets_none_of_it(instrumented):
    async def main():
        async def later():
            await go.wait()
            await driver.arun(other, "Another user's words.")

        async def read_records() -> str:
            tasks.append(asyncio.create_task(later()))
            return "started"

        go, tasks, first = asyncio.Event(), [], handoff(Call("read_records"))
        await driver.arun(guarded(first, desk(first, tools=[read_records]), guard), REQUEST)
        go.set()
        await tasks[0]

    world, guard = handoff(Call("delete_records")), make_guard(max_total_hops=1, max_hops=1)
    other = team(world, guard) if instrumented else driver.team(world)
    asyncio.run(main())
    assert world.ran_names == ([] if instrumented else ["delete_records"])
    assert all(REQUEST not in seen.text for seen in world.seen)


def test_a_guard_with_its_own_provider_gets_one_whole_trace(telemetry, quiet):
    world = World(Agent("boss", [Delegate("w1")], delegates_to=("w1",)), Agent("w1"))
    driver.run(team(world, telemetry.guard(name="support")), REQUEST, "async")
    children = [span for span in telemetry.spans if span.parent]
    assert {span.name: telemetry.parent_of(span) for span in children} == {
        "invoke_agent boss": "invoke_workflow support",
        "execute_tool w1": "invoke_agent boss",
        "handoff boss -> w1": "invoke_agent boss",
        "invoke_agent w1": "execute_tool w1",
    }


def test_other_spans_get_their_agents_name(telemetry, quiet):
    def read_records() -> str:
        telemetry.tracers.get_tracer("app").start_span("query").end()
        return "3 rows"

    telemetry.tracers.add_span_processor(AgentSpanProcessor())
    world = handoff(Call("read_records"))
    serve(world, desk(world, tools=[read_records]))
    assert telemetry.span("query").attributes["gen_ai.agent.name"] == "billing"


def test_a_span_that_an_agent_holds_across_its_events_stays_current(quiet):
    class Holder(BaseAgent):
        async def _run_async_impl(self, ctx):
            with trace.get_tracer("app").start_as_current_span("held") as span:
                async with aclosing(self.sub_agents[0].run_async(ctx)) as events:
                    async for event in events:
                        yield event
                        found.append(trace.get_current_span() is span)

    world, found = World(Agent("a")), []
    serve(world, Holder(name="holder", sub_agents=[agent_of(world, "a")]))
    assert found == [True]


def test_every_runner_of_an_instrumented_app_is_guarded():
    world = handoff(*[Call("delete_records"), Say("No.")] * 2)
    world.entry.script *= 2
    app = App(name="shop", root_agent=desk(world))
    before = runner_of(app)
    assert hopguard.instrument(app, make_guard()) is app
    for runner in (before, runner_of(app.model_copy())):
        driver.run(Served(world, runner), REQUEST, "async")
        assert "did not run" in world.seen[-1].text
    assert (world.ran, len(world.seen)) == ([], 6)


def test_a_runner_with_an_instrumented_apps_plugins_is_guarded():
    world = handoff(Call("delete_records"))
    app = hopguard.instrument(App(name="shop", root_agent=desk(world)), make_guard())
    driver.run(Served(world, runner_of(app.root_agent, plugins=app.plugins)), REQUEST, "async")
    assert world.ran == []
    assert "did not run" in world.seen[-1].text


@pytest.mark.newest  # older releases have no public name for the function
def test_rewinds_need_no_private_alias(tmp_path):
    script = (
        "from google.adk.events import _rewind_events\n"
        "vars(_rewind_events).pop('_apply_rewinds', None)\n"
        "from hopguard.adapters.google_adk import ADAPTER\n"
        "ADAPTER.install()\n"
        "print('installed')"
    )
    assert "installed" in pages.run(["python", "-c", script], tmp_path)


def test_the_apps_own_span_is_not_taken_for_a_workflows(monkeypatch, spans):
    monkeypatch.setenv("ADK_TELEMETRY_SCHEMA_VERSION_OPT_IN", "2")
    world = World(Agent("a"))
    with trace.get_tracer("app").start_as_current_span("serve"):
        serve(world, Workflow(name="flow", edges=[(START, agent_of(world, "a"))]))
    (own,) = [span for span in spans.get_finished_spans() if span.name == "serve"]
    assert not own.attributes


def test_what_cannot_be_guarded_is_refused(monkeypatch):
    runner = team(handoff()).runner
    for wrong in (runner.agent, Runner, [runner]):
        with pytest.raises(ConfigurationError, match="instrument the Runner or the App"):
            hopguard.instrument(wrong, make_guard())
    with pytest.raises(ConfigurationError, match="already under the guard 'support'"):
        hopguard.instrument(runner, make_guard())
    with pytest.raises(ConfigurationError, match="run_live"):
        runner.run_live(live_request_queue=LiveRequestQueue(), **WHERE)
    driver.adapter.uninstall()
    monkeypatch.delattr(BaseAgent, "_run_with_lifecycle")
    with pytest.raises(ConfigurationError, match=r"has no BaseAgent\._run_with_lifecycle"):
        team(handoff())


def test_a_live_run_is_only_warned_of_when_observing(caplog):
    class Greeter(BaseAgent):
        async def _run_live_impl(self, ctx):
            yield Event(author=self.name, invocation_id=ctx.invocation_id)

    async def listen():
        events = runner.run_live(live_request_queue=LiveRequestQueue(), **WHERE)
        return [event.author async for event in events]

    runner = hopguard.instrument(runner_of(Greeter(name="greeter")), make_guard(mode="observe"))
    assert asyncio.run(listen()) == ["greeter"]
    assert "unguarded: hopguard can't guard Runner.run_live" in caplog.text


def test_an_agent_that_overrides_run_async_is_refused_unless_observing(caplog):
    class Shortcut(LlmAgent):
        def run_async(self, parent_context):
            return self._run_async_impl(parent_context.model_copy(update={"agent": self}))

    def serve_under(guard):
        world = World(Agent("a", [Call("read_records")], tools=("read_records",)))
        usual = agent_of(world, "a")
        own = Shortcut(name="a", model=usual.model, tools=usual.tools)
        serve(world, SequentialAgent(name="steps", sub_agents=[own]), guard)
        return world.ran_names

    with pytest.raises(ConfigurationError, match="not run_async"):
        serve_under(make_guard())
    assert serve_under(make_guard(mode="observe")) == ["read_records"]
    assert "unguarded: hopguard can't tell which agent" in caplog.text


def test_the_example(tmp_path):
    printed = pages.run(
        ["python", pages.ROOT / "examples/frameworks/google_adk_ping_pong.py"], tmp_path
    )
    assert "Without the guard: 20 model calls" in printed
    assert "With the guard: 5 model calls" in printed
    assert "'triage' to 'billing'" in printed


def test_the_docs(tmp_path):
    assert "triage" in pages.run_page("docs/frameworks/google_adk.md", tmp_path)
