"""Corrections and last answers, in each of PraisonAI's result types and stores."""

import asyncio
import sys

import pytest
from praisonaiagents import AgentFlow, AgentTeam, ExecutionConfig, MemoryConfig, Task, parallel
from praisonaiagents.agent.autonomy import AutonomyResult
from praisonaiagents.streaming.events import StreamEventType
from pydantic import BaseModel

import hopguard
from hopguard import Budget, HopLimitExceeded, PingPongDetected
from hopguard.testing.conformance.teams import handoff, make_guard, serve
from hopguard.testing.conformance.world import (
    CARD,
    REQUEST,
    Agent,
    Call,
    Delegate,
    Pass,
    Say,
    World,
    redacted,
)
from tests.frameworks.praisonai.driver import LiteLLMDriver, driver

SORRY = "Let me get a colleague."
both = pytest.mark.parametrize("style", ["sync", "async"])
styles = pytest.mark.parametrize("style", driver.styles)
paths = pytest.mark.parametrize("using", [driver, LiteLLMDriver()], ids=["openai", "litellm"])


class Invoice(BaseModel):
    total: int


def stopping(app, **options):
    """Its first handoff is one too many."""
    return hopguard.instrument(app, make_guard(max_hops=0, fallback_message=SORRY, **options))


def said(agent):
    return [(message["role"], message["content"]) for message in agent.chat_history]


@pytest.mark.parametrize("option", ["output_pydantic", "output_json"])
def test_typed_output_gets_the_violation(option):
    caught = []
    app = stopping(driver.team(handoff()), on_violation=caught.append)
    with pytest.raises(HopLimitExceeded):
        app.chat(REQUEST, **{option: Invoice})
    assert [violation.outcome for violation in caught] == ["stopped"]


@both
def test_an_outcome_holds_the_last_answer(style):
    app = stopping(driver.team(handoff()))
    if style == "sync":
        outcome = app.run(REQUEST, return_outcome=True)
    else:
        outcome = asyncio.run(app.astart(REQUEST, return_outcome=True))
    assert (outcome.succeeded, outcome.output) == (True, SORRY)


@pytest.mark.parametrize("method", ["start", "run_autonomous"])
def test_an_autonomous_result_holds_the_last_answer(method):
    world = handoff()
    result = getattr(stopping(driver.build(world, autonomy=True)[0]), method)(REQUEST)
    assert isinstance(result, AutonomyResult)
    assert (result.output, len(world.seen)) == (SORRY, 1)


def test_a_scored_loop_gets_the_violation():
    with pytest.raises(HopLimitExceeded):
        stopping(driver.team(handoff())).run_until(REQUEST, criteria="It is polite.")


def test_a_handoff_in_code_is_not_corrected_and_its_result_holds_the_last_answer():
    world, caught = handoff(), []
    triage, billing = driver.build(world)
    stopping(triage, corrections=2, on_violation=caught.append)
    assert triage.handoff_to(billing, REQUEST).response == SORRY
    assert ([violation.outcome for violation in caught], world.seen) == (["fallback"], [])


def test_on_a_terminal_start_returns_the_last_answer(monkeypatch):
    app = stopping(driver.team(handoff()))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert app.start(REQUEST, stream=False) == SORRY


def team_of(world, **last):
    first, second = driver.build(world)
    tasks = [Task(description="One.", agent=first), Task(description="Two.", agent=second, **last)]
    return AgentTeam(agents=[first, second], tasks=tasks)


@both
def test_a_team_ends_in_the_last_answer_and_runs_no_later_task(style, tmp_path):
    world = handoff()
    team = stopping(team_of(world, output_file="answer.txt"))
    assert driver.run(team, REQUEST, style) == SORRY
    assert not world.seen_by("billing") and not (tmp_path / "answer.txt").exists()


def test_a_team_with_no_place_for_text_gets_the_violation():
    with pytest.raises(HopLimitExceeded):
        stopping(team_of(handoff(), output_pydantic=Invoice)).start(REQUEST)
    with pytest.raises(HopLimitExceeded):
        stopping(team_of(handoff())).start(REQUEST, True)


def test_a_flow_gives_its_usual_keys_and_runs_no_later_function():
    mailed = []
    usual = AgentFlow(steps=driver.build(World(Agent("a")))).run(REQUEST)
    steps = [parallel(driver.build(handoff())), lambda context: mailed.append(context)]
    result = stopping(AgentFlow(steps=steps)).run(REQUEST)
    assert (result["output"], set(result), mailed) == (SORRY, set(usual), [])


def test_a_flow_whose_last_step_is_typed_gets_the_violation():
    triage, billing = driver.build(handoff())
    last = Task(name="bill", description="Bill.", agent=billing, output_pydantic=Invoice)
    with pytest.raises(HopLimitExceeded):
        stopping(AgentFlow(steps=[triage, last])).run(REQUEST)


def test_an_output_guardrail_never_gets_the_last_answer():
    judged = []
    app = driver.build(handoff(), guardrails=lambda output: (judged.append(output), "No."))[0]
    assert (stopping(app).start(REQUEST), judged) == (SORRY, [])


def test_the_partial_text_is_what_the_apps_guardrail_let_through():
    boss = Agent("boss", lambda seen: Delegate("w1"), delegates_to=("w1",))
    world = World(boss, Agent("w1", lambda seen: Say(f"It is {CARD}.")))
    app = driver.build(world, {"w1": {"guardrails": lambda output: (True, redacted(output.raw))}})
    with pytest.raises(PingPongDetected) as caught:
        hopguard.instrument(app[0], make_guard(max_repeats=2)).start(REQUEST)
    assert caught.value.partial == "It is a hidden number."


@paths
@pytest.mark.parametrize("method", ["start", "iter_stream"])
def test_a_streams_chunks_and_events_both_have_the_last_answer_once(using, method):
    app, events = stopping(using.team(handoff())), []
    app.stream_emitter.add_callback(events.append)
    assert "".join(getattr(app, method)(REQUEST, stream=True)) == SORRY
    assert [event.content for event in events].count(SORRY) == 1
    assert [(event.type, event.content) for event in events[-2:]] == [
        (StreamEventType.DELTA_TEXT, SORRY),
        (StreamEventType.STREAM_END, None),
    ]


@paths
@styles
def test_a_session_keeps_the_last_answer_as_it_keeps_any_other(using, style, tmp_path):
    def stored(world, session):
        memory = {"triage": {"memory": MemoryConfig(session_id=tmp_path.name + session)}}
        using.run(stopping(using.build(world, memory)[0]), REQUEST, style)
        later = World(Agent("triage"))
        using.build(later, memory)[0].start("And now?")
        return [entry for entry in later.seen[0].messages[1:] if entry[0] != "tool" and entry[1]]

    usual = stored(World(Agent("triage", [Say(SORRY)])), "usual")
    assert stored(handoff(), "stopped") == usual
    assert style == "async" or usual.count(("assistant", SORRY)) == 1


def test_a_stopped_stream_stores_a_result_for_each_call():
    world = handoff()
    world.entry.tools = ("refund", "send_email")
    world.entry.script = [[Call("refund", {"amount": 5}), Pass("billing"), Call("send_email")]]
    app = stopping(driver.team(world))
    assert driver.run(app, REQUEST, "stream") == SORRY
    calls, results = driver.stored_calls(app, None)
    assert calls == results and world.ran_names == ["refund"]
    refunded, *stopped = (text for role, text in said(app) if role == "tool")
    assert refunded == "refunded" and ["was stopped" in text for text in stopped] == [True, True]
    assert said(app)[-1] == ("assistant", SORRY)


def test_a_stream_stores_the_result_of_a_call_that_finished_as_the_run_was_stopped():
    world = World(Agent("triage", [Call("refund")], ("refund",)), Agent("auditor"))

    def refund() -> str:
        """Refund, and tell the auditor."""
        with pytest.raises(HopLimitExceeded):
            auditor.chat("Note this.")
        return "refunded"

    world.tools["refund"] = refund
    triage, auditor = driver.build(world)
    assert driver.run(stopping(triage), REQUEST, "stream") == SORRY
    assert ("tool", "refunded") in said(triage)


@paths
@styles
def test_a_receiver_is_corrected_in_every_style(using, style):
    world = handoff(Pass("order"), Pass("orders"), passes_to=("orders",))
    world = World(*world.agents.values(), Agent("orders"))
    assert serve(using, world, make_guard(corrections=1), style) == "triage is done"
    assert "You may hand to orders" in world.seen_by("billing")[1].text and world.seen_by("orders")


@styles
def test_a_correction_inside_a_tools_own_code_reaches_the_model_with_no_retry(style):
    world, tries = World(Agent("triage", [Call("ask")], ("ask",)), Agent("expert")), []

    def ask() -> str:
        """Ask the expert."""
        tries.append(1)
        return expert.chat("Well?")

    world.tools["ask"] = ask
    triage, expert = driver.build(world)
    assert driver.run(stopping(triage, corrections=1), REQUEST, style) == "triage is done"
    assert "Answer the user now" in world.seen[-1].said_by("tool") and len(tries) == 1


def test_the_last_answer_needs_no_step_of_the_frameworks_own_limit():
    world = World(Agent("clerk", lambda seen: Call("read_records"), ("read_records",)))
    (app,) = driver.build(world, execution=ExecutionConfig(max_steps=2))
    guard = make_guard(budget=Budget(tool_calls=1), fallback_message=SORRY)
    assert hopguard.instrument(app, guard).start(REQUEST) == SORRY
    assert len(world.seen) == 2 and said(app)[-1] == ("assistant", SORRY)
