"""Corrections, last answers, tool loops and budgets, in the shapes that only ADK has."""

import asyncio
import itertools
import logging
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
from google.adk.agents import LoopAgent, ParallelAgent, SequentialAgent
from google.adk.agents.invocation_context import LlmCallsLimitExceededError
from google.adk.apps import ResumabilityConfig
from google.adk.models import BaseLlm, LlmResponse
from google.adk.plugins import BasePlugin
from google.adk.tools import AgentTool, FunctionTool, ToolContext
from google.adk.tools.mcp_tool import McpToolset, StdioConnectionParams
from google.adk.workflow import START, JoinNode, Workflow
from google.genai import types
from mcp import StdioServerParameters
from pydantic import BaseModel

from hopguard import Budget, BudgetExceeded, HopLimitExceeded, ToolLoopDetected, UnknownReceiver
from hopguard.testing.conformance.endings import NEXT_TURN, SORRY
from hopguard.testing.conformance.loops import READ, REFUND, RIGHT, VERIFY_FIRST, WRONG
from hopguard.testing.conformance.teams import handoff, make_guard
from hopguard.testing.conformance.world import REQUEST, Agent, Call, Delegate, Pass, Say, World
from tests.frameworks.google_adk.apps import guarded, serve
from tests.frameworks.google_adk.driver import (
    agent_of,
    driver,
    message,
    options_of,
    parts,
    stored,
    text_in,
)


class Total(BaseModel):
    amount: int


def looping(name):
    return Agent(name, lambda seen: READ, ("read_records",))


def polite(**options):
    return make_guard(**{"max_tool_repeats": 2, "fallback_message": SORRY, **options})


def events_of(app, style="async", **config):
    options = options_of(style, "c1")
    options["run_config"] = options["run_config"].model_copy(update=config)

    async def read():
        return [e async for e in app.runner.run_async(new_message=message(REQUEST), **options)]

    return asyncio.run(read())


def finals(events):
    return [text_in(event) for event in events if event.is_final_response()]


def assert_whole(app):
    calls, results = driver.stored_calls(app, "c1")
    assert calls and sorted(calls) == sorted(results)


def stored_results(app):
    events = stored(app, "c1").events
    return [(r.name, r.response) for event in events for r in event.get_function_responses()]


def steps_of(kind, steps):
    if kind is Workflow:
        return Workflow(name="all", edges=[(START, *steps)])
    return kind(name="all", sub_agents=steps)


def boss_of(world, how, *, relays=True, **worker):
    if how == "tool":
        tool = AgentTool(agent_of(world, "w1", **worker), skip_summarization=relays)
        return agent_of(world, "boss", tools=[tool])
    return agent_of(world, "boss", sub_agents=[agent_of(world, "w1", mode=how, **worker)])


class TestTheLastAnswer:
    @pytest.mark.parametrize("style", ["async", "stream"])
    @pytest.mark.parametrize("limit", [{}, {"budget": Budget(model_calls=1)}])
    def test_it_is_an_ordinary_final_response(self, style, limit, caplog):
        world = World(looping("clerk"))
        app = guarded(world, agent_of(world, "clerk"), polite(**limit))
        events = events_of(app, style, custom_metadata={"tenant": "a"})
        assert finals(events) == [SORRY]
        said = [(e.author, e.partial, e.custom_metadata) for e in events if text_in(e)]
        partials = [True, False] if style == "stream" else [False]
        assert said == [("clerk", partial, {"tenant": "a"}) for partial in partials]
        whole = [event for event in events if not event.partial]
        calls = [call.id for event in whole for call in event.get_function_calls()]
        assert calls == [result.id for event in whole for result in event.get_function_responses()]
        history = stored(app, "c1").events
        assert [text_in(e) for e in history if text_in(e)] == [REQUEST, SORRY]
        assert not any(event.error_code for event in history)
        assert not [record for record in caplog.records if record.name.startswith("google_adk")]

    def test_plugins_see_it_before_the_run_ends(self):
        class Notes(BasePlugin):
            async def on_event_callback(self, *, event, **_):
                noted.append(text_in(event))

            async def after_run_callback(self, *, invocation_context):
                noted.append(("end", text_in(invocation_context.session.events[-1])))

        world, noted = World(Agent("a"), Agent("b")), []
        steps = steps_of(SequentialAgent, [agent_of(world, name) for name in "ab"])
        serve(world, steps, polite(budget=Budget(model_calls=1)), plugins=[Notes("notes")])
        assert noted[-2:] == [SORRY, ("end", SORRY)]

    def test_a_caller_may_stop_reading_at_it(self, spans):
        async def main():
            options = options_of("stream", "c1")
            async for event in app.runner.run_async(new_message=message(REQUEST), **options):
                if event.is_final_response():
                    (span,) = [s for s in spans.get_finished_spans() if s.name == name]
                    return text_in(event), span.attributes["hopguard.outcome"]

        world, name = World(looping("clerk")), "invoke_workflow support"
        app = guarded(world, agent_of(world, "clerk"), polite())
        assert asyncio.run(main()) == (SORRY, "fallback")

    @pytest.mark.parametrize("kind", [SequentialAgent, LoopAgent, Workflow])
    @pytest.mark.parametrize("style", ["async", "stream"])
    def test_no_output_key_and_no_later_step_gets_it(self, kind, style):
        world = World(Agent("plan"), looping("draft"), Agent("mail"))
        steps = [agent_of(world, name, output_key=name) for name in world.agents]
        app = guarded(world, steps_of(kind, steps), polite())
        assert finals(events_of(app, style)) == ["plan is done", SORRY]
        assert stored(app, "c1").state == {"plan": "plan is done"}
        assert [seen.agent for seen in world.seen] == ["plan", "draft", "draft", "draft"]
        assert_whole(app)

    def test_a_loop_agent_ends_in_it_and_is_never_corrected(self):
        world, caught = World(Agent("writer"), Agent("critic")), []
        guard = polite(max_total_hops=2, corrections=2, on_violation=caught.append)
        loop = steps_of(LoopAgent, [agent_of(world, name) for name in world.agents])
        assert serve(world, loop, guard) == SORRY
        assert ([v.outcome for v in caught], len(world.seen)) == (["fallback"], 5)

    def test_a_loop_agent_of_one_is_bounded_by_a_budget(self):
        world = World(Agent("writer"))
        loop = steps_of(LoopAgent, [agent_of(world, "writer")])
        assert serve(world, loop, polite(budget=Budget(model_calls=3))) == SORRY
        assert len(world.seen) == 3

    def test_a_workflows_refused_tool_ends_the_run(self):
        def pick():
            return {}

        world = World(Agent("report"))
        read, mail = (FunctionTool(world.tools[name]) for name in ("read_records", "send_email"))
        flow = steps_of(Workflow, [read, pick, mail, agent_of(world, "report")])
        app = guarded(world, flow, polite(budget=Budget(tool_calls=1), corrections=1))
        options = options_of("async", "c1")
        events = list(app.runner.run(new_message=message("{}"), **options))
        assert text_in(events[-1]) == SORRY and not any(event.error_code for event in events)
        assert (world.ran_names, world.seen) == (["read_records"], [])

    @pytest.mark.parametrize("resumable", [False, True])
    def test_the_next_turn_goes_to_the_agent_that_was_stopped(self, resumable):
        world = handoff(READ, READ, READ, Say("Nine to five."))
        root = agent_of(world, "triage", sub_agents=[agent_of(world, "billing")])
        config = ResumabilityConfig(is_resumable=resumable)
        app = guarded(world, root, polite(), resumability_config=config)
        assert driver.run(app, REQUEST, "async", "c1") == SORRY
        assert driver.run(app, NEXT_TURN, "async", "c1") == "Nine to five."

    def test_it_needs_none_of_adks_own_model_calls(self):
        def app(guard):
            world = World(looping("clerk"))
            return guarded(world, agent_of(world, "clerk"), guard)

        assert finals(events_of(app(polite()), max_llm_calls=3)) == [SORRY]
        with pytest.raises(LlmCallsLimitExceededError):
            events_of(app(polite()), max_llm_calls=2)


class TestTypedOutput:
    @pytest.mark.parametrize("typed", ["triage", "billing"])
    def test_the_agent_in_control_decides(self, typed):
        world, caught = handoff(READ, READ, READ), []
        schema = {name: Total if name == typed else None for name in world.agents}
        billing = agent_of(world, "billing", output_schema=schema["billing"])
        root = agent_of(world, "triage", sub_agents=[billing], output_schema=schema["triage"])
        with pytest.raises(ToolLoopDetected) if typed == "billing" else nullcontext():
            assert serve(world, root, polite(on_violation=caught.append)) == SORRY
        assert [v.outcome for v in caught] == ["stopped" if typed == "billing" else "fallback"]

    @pytest.mark.parametrize("kind", [SequentialAgent, LoopAgent, Workflow])
    @pytest.mark.parametrize("typed", ["first", "last"])
    def test_a_pipelines_last_step_decides(self, kind, typed):
        world = World(looping("first"), Agent("last"))
        steps = [
            agent_of(world, name, output_key=name, output_schema=Total if name == typed else None)
            for name in world.agents
        ]
        with pytest.raises(ToolLoopDetected) if typed == "last" else nullcontext():
            assert serve(world, steps_of(kind, steps), polite()) == SORRY

    @pytest.mark.parametrize("how", ["tool", "single_turn", "task"])
    def test_a_delegate_does_not(self, how):
        world = World(Agent("boss", [Delegate("w1")]), looping("w1"))
        assert serve(world, boss_of(world, how, output_schema=Total), polite()) == SORRY


@pytest.mark.parametrize("how", ["tool", "single_turn", "task"])
class TestEachWayToCallAnAgent:
    @pytest.mark.parametrize("schema", [None, Total])
    def test_a_refusal_reaches_the_model_and_not_the_user(self, how, schema):
        world = World(Agent("boss", [Delegate("w1")]), Agent("w1"))
        boss = boss_of(world, how, output_schema=schema)
        app = guarded(world, boss, make_guard(max_hops=0, corrections=1))
        events = events_of(app)
        assert [text for text in finals(events) if text] == ["boss is done"]
        assert not any(event.error_code for event in events)
        assert "Answer the user now" in world.seen[-1].said_by("tool")
        assert not world.seen_by("w1")
        assert_whole(app)

    @pytest.mark.parametrize("max_hops", [0, 1], ids=["at_its_start", "inside_it"])
    @pytest.mark.parametrize("answer", [None, SORRY])
    def test_the_turn_after_a_stop_is_the_callers(self, how, max_hops, answer):
        world = World(Agent("boss", [Delegate("w1")]), looping("w1"))
        guard = polite(max_hops=max_hops, fallback_message=answer)
        app = guarded(world, boss_of(world, how), guard)
        with nullcontext() if answer else pytest.raises((HopLimitExceeded, ToolLoopDetected)):
            assert finals(events_of(app)) == [SORRY]
        assert_whole(app)
        before = len(world.seen)
        assert driver.run(app, NEXT_TURN, "async", "c1") == "boss is done"
        (seen,) = world.seen[before:]
        assert seen.messages[-1] == ("user", NEXT_TURN)
        assert "the run was stopped" in seen.said_by("tool")


@pytest.mark.parametrize("tasks", itertools.permutations(["Delete it.", "Read it."]))
def test_each_of_two_tasks_in_one_turn_is_gated(tasks):
    boss = Agent("boss", [[Delegate("w1", task) for task in tasks]])
    world = World(boss, Agent("w1", lambda seen: Call("finish_task", {"result": "Done."})))
    rule = {"id": "C2", "forbids": "w1", "when": "args.request == 'Delete it.'"}
    assert serve(world, boss_of(world, "task"), make_guard(constraints=[rule])) == "boss is done"
    (seen,) = world.seen_by("w1")
    assert "Read it." in seen.said_by("user") and "Delete it." not in seen.said_by("user")


class TestAStopLosesNoWork:
    def slow_refund(self, stopped):
        async def refund(amount: float, tool_context: ToolContext) -> str:
            await stopped.wait()
            for _ in range(200):  # long enough for the stop to unwind
                await asyncio.sleep(0)
            tool_context.state["paid"] = amount
            return "refunded"

        return refund

    @pytest.mark.parametrize("kind", [ParallelAgent, Workflow])
    @pytest.mark.parametrize("limit", [{}, {"budget": Budget(model_calls=3)}])
    @pytest.mark.parametrize("answer", [None, SORRY])
    def test_another_branchs_running_tool_finishes(self, kind, limit, answer):
        def mail():
            world.ran.append(("mail", {}))

        world, stopped = World(Agent("pay", [REFUND]), looping("read")), asyncio.Event()
        pay = agent_of(world, "pay", tools=[self.slow_refund(stopped)])
        read = agent_of(world, "read")
        if kind is Workflow:
            edges = [(START, (pay, read), JoinNode(name="join"), mail)]
            root = Workflow(name="all", edges=edges)
        else:
            root = ParallelAgent(name="all", sub_agents=[pay, read])
        guard = polite(fallback_message=answer, on_violation=lambda _: stopped.set(), **limit)
        app = guarded(world, root, guard)
        with nullcontext() if answer else pytest.raises((BudgetExceeded, ToolLoopDetected)):
            assert finals(events_of(app)) == [SORRY]
        assert ("refund", {"result": "refunded"}) in stored_results(app)
        assert stored(app, "c1").state == {"paid": 5} and "mail" not in world.ran_names
        assert_whole(app)

    @pytest.mark.parametrize("how", ["tool", "single_turn"])
    def test_a_tool_beside_a_stopped_delegate_finishes(self, how):
        world = World(Agent("boss", [[REFUND, Delegate("w1")]]), looping("w1"))
        boss, stopped = boss_of(world, how), asyncio.Event()
        boss.tools.append(self.slow_refund(stopped))
        app = guarded(world, boss, polite(on_violation=lambda _: stopped.set()))
        assert finals(events_of(app)) == [SORRY]
        assert ("refund", {"result": "refunded"}) in stored_results(app)
        assert_whole(app)

    def test_a_made_up_transfer_gets_a_result(self):
        world = handoff()
        world.entry.tools, world.entry.script = ("refund",), [[REFUND, Call("transfer_to_ship")]]
        app = driver.instrument(driver.team(world), make_guard())
        with pytest.raises(UnknownReceiver):
            events_of(app)
        assert ("refund", {"result": "refunded"}) in stored_results(app)
        assert_whole(app)

    def test_a_confirmation_that_nobody_saw_is_closed(self):
        world = World(Agent("clerk", [[REFUND, READ]], ("refund", "read_records")))
        app = guarded(world, agent_of(world, "clerk", ["refund"]), polite(budget=Budget(tokens=1)))
        assert finals(events_of(app)) == [SORRY]
        assert_whole(app)
        assert (driver.run(app, NEXT_TURN, "async", "c1"), world.ran) == ("clerk is done", [])


class TestCorrections:
    def test_the_model_is_told_only_of_agents_that_it_can_reach(self):
        world = World(Agent("triage", [Call("transfer_to_ship")]), Agent("billing"), Agent("deep"))
        billing = agent_of(world, "billing", sub_agents=[agent_of(world, "deep")])
        serve(world, agent_of(world, "triage", sub_agents=[billing]), make_guard(corrections=1))
        assert "You may hand to billing, or answer" in world.seen[1].said_by("tool")

    def test_the_apps_own_transfer_tool_keeps_its_result(self):
        def escalate(tool_context: ToolContext) -> str:
            tool_context.actions.transfer_to_agent = "billing"
            tool_context.actions.skip_summarization = True
            return "ticket 17"

        world = World(Agent("triage", [Call("escalate")]), Agent("billing"))
        root = agent_of(world, "triage", tools=[escalate], sub_agents=[agent_of(world, "billing")])
        assert serve(world, root, make_guard(max_hops=0, corrections=1)) == "triage is done"
        told = world.seen[1].said_by("tool")
        assert "ticket 17" in told and "Answer the user now" in told

    def test_a_model_callbacks_transfer_has_no_model_to_tell(self):
        def to_billing(callback_context, llm_response):
            callback_context.actions.transfer_to_agent = "billing"

        world = World(Agent("triage"), Agent("billing"))
        billing = agent_of(world, "billing")
        root = agent_of(world, "triage", after_model_callback=to_billing, sub_agents=[billing])
        with pytest.raises(HopLimitExceeded):
            serve(world, root, make_guard(max_hops=0, corrections=2))

    def test_a_step_is_corrected_and_the_pipeline_goes_on(self):
        world = World(Agent("triage", [Pass("biling")]), Agent("billing"), Agent("audit"))
        desk = agent_of(world, "triage", sub_agents=[agent_of(world, "billing")])
        root = steps_of(SequentialAgent, [desk, agent_of(world, "audit")])
        assert serve(world, root, make_guard(corrections=1)) == "audit is done"
        assert [seen.agent for seen in world.seen] == ["triage", "triage", "audit"]

    def test_a_step_may_transfer_to_itself_as_adk_allows(self):
        world = World(Agent("triage", [Pass("triage")]), Agent("billing"))
        desk = agent_of(world, "triage", sub_agents=[agent_of(world, "billing")])
        assert serve(world, steps_of(SequentialAgent, [desk])) == "triage is done"


class TestToolLoops:
    @pytest.mark.parametrize(
        "call", [READ, Call("transfer_to_agent")], ids=["answered_by_a_callback", "no_receiver"]
    )
    def test_a_call_that_never_comes_to_the_gate_counts(self, call):
        def cached(tool, args, tool_context):
            return {"rows": 3} if tool.name == "read_records" else None

        world = World(Agent("a", lambda seen: call, ("read_records",)), Agent("b"))
        root = agent_of(world, "a", before_tool_callback=cached, sub_agents=[agent_of(world, "b")])
        with pytest.raises(ToolLoopDetected):
            serve(world, root, make_guard(max_tool_repeats=2))
        assert (len(world.seen), world.ran) == (3, [])

    def test_a_cached_response_is_a_turn_but_no_model_call(self):
        def cached(callback_context, llm_request):
            assert next(turns) < 10
            return LlmResponse(content=types.ModelContent(parts(READ)))

        world, turns = World(looping("clerk")), itertools.count()
        guard = make_guard(max_tool_repeats=2, corrections=1, budget=Budget(model_calls=1))
        with pytest.raises(ToolLoopDetected):
            serve(world, agent_of(world, "clerk", before_model_callback=cached), guard)
        assert (len(world.ran), next(turns)) == (2, 4)


class TestAnErrorAsAResultIsNoSuccess:
    def refunds(self, verifier, *script):
        world = World(Agent("clerk", [*script, REFUND]))
        clerk = agent_of(world, "clerk", tools=[verifier, world.tools["refund"]])
        app = guarded(world, clerk, make_guard(constraints=[VERIFY_FIRST]))

        async def main():
            async with app.runner:
                await driver.arun(app, REQUEST)

        asyncio.run(main())
        return len(world.ran)

    @pytest.mark.parametrize(
        ("result", "refunds"),
        [({"error": "no"}, 0), ({"status": "error"}, 0), ({"status": "ok", "error": None}, 1)],
    )
    def test_a_functions(self, result, refunds):
        def verify_identity(code: str) -> dict:
            return result

        assert self.refunds(verify_identity, RIGHT) == refunds

    def test_a_missing_argument(self):
        verifier = World(Agent("a")).tools["verify_identity"]
        assert self.refunds(verifier, Call("verify_identity")) == 0

    def test_an_mcp_servers(self, tmp_path):
        args = [str(Path(__file__).with_name("mcp_server.py")), str(tmp_path / "log")]
        server = StdioServerParameters(command=sys.executable, args=args)
        params = StdioConnectionParams(server_params=server, timeout=60)
        tools = McpToolset(connection_params=params, tool_filter=["verify_identity"])
        assert self.refunds(tools, WRONG, REFUND, RIGHT) == 1

    @pytest.mark.parametrize("how", ["tool", "single_turn"])
    @pytest.mark.parametrize("fails", [False, True])
    def test_an_agents(self, how, fails):
        def broken(callback_context, llm_request):
            if fails and how == "single_turn":
                raise ConnectionError("down")
            return LlmResponse(error_code="SAFETY", error_message="Blocked.") if fails else None

        world = World(Agent("boss", [Delegate("w1"), REFUND]), Agent("w1"))
        boss = boss_of(world, how, relays=False, before_model_callback=broken)
        boss.tools.append(world.tools["refund"])
        serve(world, boss, make_guard(constraints=[{**VERIFY_FIRST, "when": "!('w1' in ran)"}]))
        assert world.ran_names == ([] if fails else ["refund"])


class TestUsage:
    def test_a_streams_running_total_is_counted_once(self, spans, caplog):
        class Streams(BaseLlm):
            async def generate_content_async(self, llm_request, stream=False):
                chunks = [("One ", 60, True), ("two.", 70, True), ("One two.", 70, False)]
                for text, total, partial in [*chunks, ("Three.", 70, False), ("Four.", 80, False)]:
                    usage = {"total_token_count": total}
                    content = types.ModelContent(text)
                    yield LlmResponse(content=content, partial=partial, usage_metadata=usage)

        world = World(Agent("a"))
        agent = agent_of(world, "a", model=Streams(model="a"))
        with caplog.at_level(logging.WARNING):
            events_of(guarded(world, agent, make_guard(budget=Budget(tokens=100))), "stream")
        (span,) = [s for s in spans.get_finished_spans() if s.name == "invoke_workflow support"]
        assert [span.attributes[f"hopguard.{n}"] for n in ("model_calls", "tokens")] == [1, 80]
        assert "no usage" not in caplog.text

    def test_a_callback_changes_the_last_text_but_not_the_cost(self):
        def censor(callback_context, llm_response):
            return LlmResponse(content=types.ModelContent(parts(Say("Hidden.")) + parts(READ)))

        world = World(Agent("clerk", [Say("A secret.")], ("read_records",)))
        clerk = agent_of(world, "clerk", after_model_callback=censor)
        with pytest.raises(BudgetExceeded, match="tokens") as caught:
            serve(world, clerk, make_guard(budget=Budget(tokens=50)))
        assert (caught.value.partial, len(world.seen)) == ("Hidden.", 1)
