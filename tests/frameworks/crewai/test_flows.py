"""A Flow is one request, whichever way it and its crews are started."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from contextvars import Context

import pytest
from crewai import CheckpointConfig
from crewai.events import crewai_event_bus
from crewai.flow import (
    Flow,
    HumanFeedbackPending,
    and_,
    human_feedback,
    listen,
    or_,
    start,
)
from crewai.flow.persistence import SQLiteFlowPersistence

import hopguard
from hopguard import Budget, BudgetExceeded, ConfigurationError, HopLimitExceeded, PingPongDetected
from hopguard.testing.conformance.outcomes import errors, outcomes
from hopguard.testing.conformance.teams import make_guard
from hopguard.testing.conformance.world import REQUEST, Call
from tests.frameworks.crewai.driver import task
from tests.frameworks.crewai.flows import (
    STYLES,
    crew_loop,
    crew_of,
    flow_of,
    kick_off,
    newsroom,
    review_loop,
    run_flow,
)

each_style = pytest.mark.parametrize("style", STYLES)
DELETES = {"script": [Call("delete_records")], "tools": ("delete_records",)}


def guarded(flow, **options):
    return hopguard.instrument(flow, make_guard(**options))


def handoffs(spans):
    found = [s for s in spans.get_finished_spans() if s.name.startswith("handoff ")]
    return [s.name.removeprefix("handoff ") for s in sorted(found, key=lambda s: s.start_time)]


def depths(spans):
    found = (span.attributes for span in spans.get_finished_spans())
    return [one["hopguard.depth"] for one in found if "hopguard.hops" in one]


@each_style
def test_a_loop_across_crews_stops_at_max_hops(style, spans):
    flow = guarded(crew_loop(newsroom())())
    with pytest.raises(HopLimitExceeded) as stop:
        run_flow(flow, style)
    assert stop.value.path == ("writer", "critic") * 3
    assert outcomes(spans) == ["failed"]


@each_style
def test_a_healthy_loop_is_one_request_in_one_trace(style, spans):
    assert run_flow(guarded(crew_loop(newsroom(approves_at=2))()), style) == "Published."
    assert handoffs(spans) == ["writer -> critic", "critic -> writer", "writer -> critic"]
    assert (outcomes(spans), errors(spans), depths(spans)) == (["finished"], [], [2])
    ours = [s for s in spans.get_finished_spans() if s.instrumentation_scope.name == "hopguard"]
    assert len({span.context.trace_id for span in ours}) == 1


async def raw(running):
    return (await running).raw


def streamed(crew, inputs):
    crew.stream = True
    list(stream := crew.kickoff(inputs))
    return stream.result.raw


def pooled(crew, inputs):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(crew.kickoff, inputs).result().raw


WAYS = {
    "kickoff": lambda crew, inputs: crew.kickoff(inputs).raw,
    "kickoff_async": lambda crew, inputs: raw(crew.kickoff_async(inputs)),
    "akickoff": lambda crew, inputs: raw(crew.akickoff(inputs)),
    "stream": streamed,
    "pool": pooled,
    "for_each": lambda crew, inputs: crew.kickoff_for_each([inputs])[0].raw,
    "agent": lambda crew, inputs: crew.agents[0].kickoff(inputs["text"]).raw,
    "agent_async": lambda crew, inputs: raw(crew.agents[0].kickoff_async(inputs["text"])),
    "task": lambda crew, inputs: task(inputs["text"], crew.agents[0]).execute_sync().raw,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("limit", "error", "calls"),
    [
        ({"max_hops": 1}, HopLimitExceeded, 3),
        ({"max_hops": 50, "budget": Budget(model_calls=3)}, BudgetExceeded, 3),
    ],
    ids=["hops", "budget"],
)
def test_every_kind_of_kickoff_shares_the_limits(way, limit, error, calls):
    world = newsroom()
    loop = review_loop(lambda name, text: WAYS[way](crew_of(world, name), {"text": text}))
    with pytest.raises(error):
        guarded(loop(), **limit).kickoff()
    assert len(world.seen) == calls


@pytest.mark.parametrize("way", WAYS)
def test_every_kind_of_kickoff_is_gated(way):
    world = newsroom(**DELETES)
    flow = flow_of(lambda: WAYS[way](crew_of(world, "writer"), {"text": "Go."}))
    assert guarded(flow).kickoff() == "writer is done"
    assert world.ran == [] and "did not run" in world.seen[-1].text


def test_a_flow_that_is_not_instrumented_is_left_alone(spans):
    guarded(flow_of(str))
    world = newsroom(**DELETES)
    flow_of(lambda: kick_off(world, "writer")).kickoff()
    assert world.ran_names == ["delete_records"] and outcomes(spans) == []


def test_the_same_draft_again_is_ping_pong():
    flow = crew_loop(newsroom(words=lambda: "Tides."))()
    with pytest.raises(PingPongDetected):
        guarded(flow, max_hops=50, max_repeats=2).kickoff()


def test_new_drafts_and_new_verdicts_are_no_ping_pong():
    flow = crew_loop(newsroom(approves_at=5))()
    assert guarded(flow, max_hops=50, max_repeats=2).kickoff() == "Published."


def test_a_loop_through_a_crew_of_two_gets_deeper():
    world, crews = newsroom(), {"writer": ("researcher", "writer"), "critic": ("critic",)}
    loop = review_loop(lambda name, text: kick_off(world, *crews[name], text=text))
    with pytest.raises(HopLimitExceeded, match="max_hops=3"):
        guarded(loop()).kickoff()
    assert len(world.seen) == 6


def test_a_loop_through_inner_flows_gets_deeper(spans):
    world = newsroom()
    loop = review_loop(lambda name, text: flow_of(lambda: kick_off(world, name)).kickoff())
    with pytest.raises(HopLimitExceeded) as stop:
        guarded(loop()).kickoff()
    assert stop.value.path == ("writer", "critic") * 3 and outcomes(spans) == ["failed"]


def test_the_apps_own_loop_in_one_method_draws_only_on_the_total():
    def chapters(count):
        world = newsroom()
        return flow_of(lambda: [kick_off(world, "researcher", "writer") for _ in range(count)])

    assert len(guarded(chapters(4), max_hops=0, max_total_hops=4).kickoff()) == 4
    with pytest.raises(HopLimitExceeded, match="max_total_hops=4"):
        guarded(chapters(5), max_hops=0, max_total_hops=4).kickoff()


def test_parallel_methods_each_follow_the_one_that_triggered_them(spans):
    world, reviewed = newsroom(), threading.Event()

    class Fan(Flow):
        @start()
        def write(self):
            kick_off(world, "writer")

        @listen(write)
        def review(self):
            kick_off(world, "critic")
            reviewed.set()

        @listen(write)
        def research(self):
            assert reviewed.wait(30)
            kick_off(world, "researcher")

        @listen(and_(review, research))
        def publish(self):
            return kick_off(world, "publisher")

    assert guarded(Fan(), max_hops=0).kickoff() == "publisher is done"
    assert handoffs(spans)[:2] == ["writer -> critic", "writer -> researcher"]
    assert handoffs(spans)[2].endswith("-> publisher") and outcomes(spans) == ["finished"]


@each_style
def test_an_open_request_gives_its_words_and_constraints(style, spans):
    world = newsroom(approves_at=1, script=[Call("send_email")], tools=("send_email",))
    guard = make_guard()
    flow = hopguard.instrument(crew_loop(world)(), guard)
    request = guard.request(REQUEST, constraints=[{"id": "C2", "forbids": "send_email"}])
    run_flow(flow, style, around=request)
    assert world.ran == [] and REQUEST in world.seen_by("critic")[0].text
    assert handoffs(spans) == ["writer -> critic"] and outcomes(spans) == ["finished"]


def test_flows_that_run_in_turn_in_one_request_are_transfers():
    world, guard = newsroom(), make_guard(max_hops=1)
    with pytest.raises(HopLimitExceeded) as stop, guard.request(REQUEST):
        for name in ("writer", "critic", "writer"):
            hopguard.instrument(flow_of(lambda name=name: kick_off(world, name)), guard).kickoff()
    assert stop.value.path == ("writer", "critic", "writer")


def test_a_request_that_a_method_opens_has_its_own_words():
    world, guard = newsroom(), make_guard()

    def serve():
        with guard.request(REQUEST):
            kick_off(world, "writer", "critic")
        kick_off(world, "researcher", "publisher")

    hopguard.instrument(flow_of(serve), guard).kickoff()
    assert [seen.agent for seen in world.seen if REQUEST in seen.text] == ["critic"]


def test_users_served_at_once_share_nothing(spans):
    worlds, guard = [newsroom(approves_at=2) for _ in range(3)], make_guard(max_total_hops=3)

    async def serve(number):
        with guard.request(f"I am the user with the number {number}."):
            return await hopguard.instrument(crew_loop(worlds[number])(), guard).kickoff_async()

    async def serve_all():
        return await asyncio.gather(*map(serve, range(3)))

    assert asyncio.run(serve_all()) == ["Published."] * 3
    for number, world in enumerate(worlds):
        read = "".join(seen.text for seen in world.seen)
        assert [n for n in range(3) if f"the number {n}." in read] == [number]


@each_style
def test_the_last_answer_is_the_flows_result_and_no_later_method_runs(style, spans):
    flow, shown = guarded(crew_loop(newsroom())(), fallback_message="Please call us."), []
    assert run_flow(flow, style, shown) == "Please call us."
    assert "published" not in flow.state
    assert shown.count("Please call us.") == style.endswith("stream")


def test_a_method_that_catches_the_stop_triggers_no_other():
    world = newsroom()

    def ask(name, text):
        with suppress(HopLimitExceeded):
            return kick_off(world, name, text=text)
        return "Approved."

    flow = guarded(review_loop(ask)())
    with pytest.raises(HopLimitExceeded):
        flow.kickoff()
    assert "published" not in flow.state


@pytest.mark.parametrize("message", [None, "Please call us."])
def test_a_stop_that_racing_listeners_swallow_still_ends_the_flow(message):
    world = newsroom()

    class Race(Flow):
        @start()
        def write(self):
            return kick_off(world, "writer")

        @listen(write)
        def review(self):
            return kick_off(world, "critic")

        @listen(write)
        def research(self):
            return kick_off(world, "researcher")

        @listen(or_(review, research))
        def publish(self):
            return "Published."

    flow = guarded(Race(), budget=Budget(model_calls=1), fallback_message=message)
    with nullcontext() if message else pytest.raises(BudgetExceeded):
        assert flow.kickoff() == message


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_a_blocking_kickoff_in_an_event_loop_raises_the_violation():
    """There CrewAI takes any RuntimeError to mean that no loop is running."""

    async def serve():
        guarded(crew_loop(newsroom())()).kickoff()

    with pytest.raises(HopLimitExceeded):
        asyncio.run(serve())


def test_observing_stops_nothing():
    found = []
    flow = guarded(crew_loop(newsroom(approves_at=4))(), mode="observe", on_violation=found.append)
    assert flow.kickoff() == "Published."
    assert found[0].rule == "hop_limit"


def test_a_class_guards_each_of_its_flows_with_new_counts(spans):
    worlds = []
    review = guarded(review_loop(lambda name, text: kick_off(worlds[-1], name, text=text)))
    for _ in range(2):
        worlds.append(newsroom(approves_at=2))
        assert review().kickoff() == "Published."
    assert depths(spans) == [2, 2]


def test_a_second_guard_is_refused():
    for flow in (guarded(flow_of(str)), guarded(review_loop(str))()):
        with pytest.raises(ConfigurationError, match="already under the guard 'support'"):
            guarded(flow, name="other")


def test_a_crew_that_is_instrumented_too_counts_once(spans):
    world, guard = newsroom(approves_at=2), make_guard(fallback_message="Please call us.")

    def ask(name, text):
        return hopguard.instrument(crew_of(world, name), guard).kickoff({"text": text}).raw

    assert hopguard.instrument(review_loop(ask)(), guard).kickoff() == "Published."
    assert len(handoffs(spans)) == 3 and outcomes(spans) == ["finished"]


def test_a_crews_stream_that_is_read_after_the_flow_is_still_gated():
    world = newsroom(**DELETES)
    crew = crew_of(world, "writer")
    crew.stream = True
    flow = flow_of(lambda: streams.append(crew.kickoff({"text": "Go."})))
    streams = []
    guarded(flow).kickoff()
    list(streams[0])
    assert streams[0].result.raw == "writer is done" and world.ran == []


def test_in_a_tool_a_flows_crews_are_delegates(spans):
    world = newsroom(script=[Call("consult")], tools=("consult",))

    def consult() -> str:
        """Ask the others."""
        return flow_of(lambda: [kick_off(world, "critic"), kick_off(world, "researcher")]).kickoff()

    world.tools["consult"] = consult
    guarded(flow_of(lambda: kick_off(world, "writer"))).kickoff()
    assert handoffs(spans) == ["writer -> critic", "writer -> researcher"]


class AsksLater:
    def request_feedback(self, context, flow):
        raise HumanFeedbackPending(context)


@pytest.mark.parametrize("style", ["resume", "resume_async"])
@pytest.mark.parametrize("model_calls", [2, 3])
def test_a_pause_keeps_the_budget_and_the_constraints(style, model_calls, spans, tmp_path):
    world = newsroom(script=[Call("send_email")], tools=("send_email",))
    guard = make_guard(budget=Budget(model_calls=model_calls))
    saved = SQLiteFlowPersistence(str(tmp_path / "flows.db"))

    class Signed(Flow):
        @start()
        @human_feedback(message="Go on?", provider=AsksLater())
        def research(self):
            return kick_off(world, "researcher")

        @listen(research)
        def write(self):
            return kick_off(world, "writer")

    def resume():
        flow = Signed.from_pending(pause.context.flow_id, saved)
        return flow.resume("Yes.") if style == "resume" else asyncio.run(flow.resume_async("Yes."))

    hopguard.instrument(Signed, guard)
    with guard.request(REQUEST, constraints=[{"id": "C2", "forbids": "send_email"}]):
        pause = Signed(persistence=saved).kickoff()
    with pytest.raises(BudgetExceeded) if model_calls == 2 else nullcontext():
        assert resume() == "writer is done"
    assert world.ran == []
    assert outcomes(spans) == ["paused", "failed" if model_calls == 2 else "finished"]


def test_a_flow_that_is_restored_from_a_checkpoint_keeps_its_guard(tmp_path):
    world = newsroom(**DELETES)
    outages = [OSError("down")]

    class Saved(Flow):
        @start()
        def plan(self):
            return "A plan."

        @listen(plan)
        def write(self):
            if outages:
                crewai_event_bus.flush()  # another thread saves the flow, as it finds it by then
                raise outages.pop()
            return kick_off(world, "writer")

    saving = CheckpointConfig(location=str(tmp_path), on_events=["method_execution_finished"])
    # A checkpoint holds every agent that its context has seen, and ours can't be serialised.
    with pytest.raises(OSError, match="down"):
        Context().run(lambda: Saved(checkpoint=saving).kickoff())
    (first,) = tmp_path.rglob("*.json")
    flow, restoring = guarded(Saved()), CheckpointConfig(restore_from=first)
    assert Context().run(flow.kickoff, from_checkpoint=restoring) == "writer is done"
    assert world.ran == [] and "did not run" in world.seen[-1].text


@pytest.mark.newest
@pytest.mark.parametrize("method", ["handle_turn", "stream_turn"])
def test_each_turn_of_a_conversation_is_a_request(method, spans):
    world, guard = newsroom(), make_guard()

    class Chat(Flow):
        conversational = True

        def route_turn(self, context):
            return "write"

        @listen("write")
        def answer(self):
            return kick_off(world, "writer", "critic")

    chat = hopguard.instrument(Chat(), guard)
    for text in ("Write about the tides.", REQUEST):
        with guard.request(text):
            list(getattr(chat, method)(text))
        assert text in world.seen[-1].text
    assert outcomes(spans) == ["finished", "finished"]
