"""Corrections, last answers, tool loops and budgets, where CrewAI has ways of its own."""

import asyncio
import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import crewai
import pytest
from crewai.events.event_context import get_current_parent_id
from crewai.hooks import InterceptionPoint
from crewai.hooks.dispatch import scoped_hooks
from crewai.tools import tool
from pydantic import BaseModel

import hopguard
from hopguard import Budget, BudgetExceeded, PingPongDetected, ToolLoopDetected
from hopguard.testing.conformance.endings import SORRY
from hopguard.testing.conformance.loops import READ, WRONG
from hopguard.testing.conformance.teams import bouncing, handoff, make_guard, serve
from hopguard.testing.conformance.world import (
    CARD,
    REQUEST,
    TOKENS,
    Agent,
    Call,
    Delegate,
    Pass,
    Say,
    World,
    redacted,
)
from tests.frameworks.crewai import driver as driver_module
from tests.frameworks.crewai.driver import App, driver, task

INPUTS = {"request": REQUEST}
STREAMS = ["stream", "async-stream", "thread-stream"]


class Verdict(BaseModel):
    refund: bool


def looping(name="clerk", call=READ):
    return Agent(name, lambda seen: call, ("read_records", "verify_identity"))


def polite(**options):
    return make_guard(**{"max_tool_repeats": 2, "fallback_message": SORRY, **options})


@pytest.mark.parametrize("style", ["sync", "text", "async", "thread", *STREAMS])
def test_a_delegates_loop_ends_the_crew_in_one_last_answer(style):
    world = World(Agent("boss", [Delegate("w1")], delegates_to=("w1",)), looping("w1"))
    before = get_current_parent_id()
    assert serve(driver, world, polite(), style) == SORRY
    assert [seen.agent for seen in world.seen] == ["boss", "w1", "w1", "w1"]
    assert world.shown == ([SORRY] if style in STREAMS else [])
    assert get_current_parent_id() == before


def test_the_last_chunk_names_its_agent_and_the_result_is_there_when_it_arrives(spans):
    crew = hopguard.instrument(driver.team(World(looping())).crew, polite())
    crew.stream = True
    stream = crew.kickoff(INPUTS)
    chunks = iter(stream)
    chunk = next(chunks)
    chunks.close()
    stream.close()
    assert (chunk.content, chunk.agent_role) == (SORRY, "clerk")
    assert stream.get_full_text() == stream.result.raw == SORRY
    assert spans.get_finished_spans()[-1].name == "invoke_workflow support"


def test_the_output_keeps_this_kickoffs_finished_tasks_and_no_older_one():
    world = World(Agent("a"), Agent("b", tools=("read_records",)), Agent("c"))
    crew = hopguard.instrument(driver.pipeline(world).crew, polite())
    crew.kickoff(INPUTS)
    world.agents["a"].script, world.agents["b"].script = lambda s: Say("New."), lambda s: READ
    output = crew.kickoff(INPUTS)
    assert [(done.agent, done.raw) for done in output.tasks_output] == [("a", "New."), ("b", SORRY)]
    assert str(output) == SORRY
    assert output.token_usage.total_tokens == len(world.seen) * TOKENS


def test_a_refused_step_ends_in_the_last_answer_and_is_never_corrected():
    world, caught = World(Agent("a"), Agent("b"), Agent("c")), []
    guard = polite(max_total_hops=1, corrections=2, on_violation=caught.append)
    output = hopguard.instrument(driver.pipeline(world).crew, guard).kickoff(INPUTS)
    assert [done.raw for done in output.tasks_output] == ["a is done", "b is done", SORRY]
    assert [violation.outcome for violation in caught] == ["fallback"]


def test_a_loop_in_an_async_task_ends_in_the_last_answer():
    world = World(looping("a"), Agent("b"))
    crew = driver.pipeline(world).crew
    crew.tasks[0].async_execution = True
    assert hopguard.instrument(crew, polite()).kickoff(INPUTS).raw == SORRY
    assert not world.seen_by("b")


def test_the_last_answer_meets_no_guardrail_callback_or_output_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    called, agent = [], App(World(looping())).agent("clerk")

    def guardrail(output):
        called.append(output)
        return True, output

    step = task(agent=agent, guardrail=guardrail, callback=called.append, output_file="out.txt")
    crew = crewai.Crew(agents=[agent], tasks=[step], after_kickoff_callbacks=[called.append])
    assert hopguard.instrument(crew, polite()).kickoff(INPUTS).raw == SORRY
    assert (called, list(tmp_path.iterdir())) == ([], [])


@pytest.mark.parametrize("style", ["sync", "stream"])
@pytest.mark.parametrize("field", ["output_pydantic", "output_json", "response_model"])
def test_only_a_typed_last_task_raises_the_violation(field, style):
    def run(typed):
        app = driver.pipeline(World(looping("a"), Agent("b")))
        setattr(app.crew.tasks[typed], field, Verdict)
        return driver.run(driver.instrument(app, polite()), REQUEST, style)

    assert run(typed=0) == SORRY
    with pytest.raises(ToolLoopDetected) as caught:
        run(typed=1)
    assert caught.value.outcome == "stopped"


def test_each_kickoff_of_a_batch_gets_its_own_last_answer():
    script = lambda seen: READ if "Loop." in seen.text else Say("Fine.")  # noqa: E731
    world = World(Agent("clerk", script, ("read_records",)))
    crew = hopguard.instrument(driver.team(world).crew, polite())
    batch = [{"request": text} for text in ("Loop.", "Hello.", "Loop.")]
    for outputs in (crew.kickoff_for_each(batch), asyncio.run(crew.akickoff_for_each(batch))):
        assert [output.raw for output in outputs] == [SORRY, "Fine.", SORRY]


def test_a_manager_serves_the_next_kickoff_after_a_last_answer():
    world = World(Agent("boss", [Delegate("w1")]), looping("w1"))
    app = driver.instrument(driver.supervisor(world), polite())
    assert [driver.run(app, REQUEST, "sync") for _ in range(2)] == [SORRY, "boss is done"]


def test_a_stop_at_max_iter_asks_for_no_forced_answer():
    world = World(looping())
    app = driver.instrument(driver.team(world), polite())
    app.crew.agents[0].max_iter = 3
    assert (driver.run(app, REQUEST, "sync"), len(world.seen)) == (SORRY, 3)


def test_the_forced_answer_spends_a_model_call():
    world = World(looping())
    app = driver.instrument(driver.team(world), make_guard(budget=Budget(model_calls=1)))
    app.crew.agents[0].max_iter = 1
    with pytest.raises(BudgetExceeded):
        driver.run(app, REQUEST, "sync")
    assert len(world.seen) == 1


@pytest.mark.parametrize("call", [READ, WRONG], ids=["skipped", "retried"])
def test_the_text_protocol_counts_what_the_model_asks_for(call):
    world = World(looping(call=call))
    world.entry.script = lambda seen: Say("Fine.") if "already called" in seen.text else call
    assert serve(driver, world, polite(corrections=1), "text") == "Fine."
    assert len(world.seen) == 4


def test_the_text_protocol_corrects_a_repeated_delegation():
    world = bouncing(driver)
    world.entry.script = lambda s: Say("Fine.") if "user now" in s.text else Pass("billing")
    assert serve(driver, world, make_guard(max_repeats=2, corrections=1), "text") == "Fine."
    assert len(world.seen_by("triage")) == 4


def test_observing_the_text_protocol_changes_nothing():
    plain, world, caught = handoff(READ, READ, READ), handoff(READ, READ, READ), []
    driver.run(driver.team(plain), REQUEST, "text")
    guard = polite(mode="observe", corrections=2, on_violation=caught.append)
    assert serve(driver, world, guard, "text") == "triage is done"
    assert world.seen == plain.seen and [v.rule for v in caught] == ["tool_loop"]


SLIPS = {
    "made_up": ("look_it_up", "{}"),
    "no_json": ("read_records", "orders, please"),
    "no_coworker": ("delegate_work_to_coworker", '{"task": "Refund."}'),
    "vetoed_by_the_app": ("verify_identity", '{"code": "right"}'),
}


@pytest.mark.parametrize("style", ["sync", "text"])
@pytest.mark.parametrize("slip", SLIPS)
def test_a_repeated_slip_is_corrected(slip, style, monkeypatch):
    monkeypatch.setattr(driver_module, "as_call", lambda action: SLIPS[slip])
    world = World(looping(), Agent("w1"))
    world.entry.delegates_to = ("w1",)
    world.entry.script = lambda seen: Say("Fine.") if "already called" in seen.text else READ
    veto = {InterceptionPoint.PRE_TOOL_CALL: [lambda c: c.tool_name != "verify_identity"]}
    with scoped_hooks(veto):
        assert serve(driver, world, polite(corrections=1), style) == "Fine."
    assert (len(world.seen), world.ran) == (4, [])


@pytest.mark.parametrize("style", ["sync", "text"])
def test_a_correction_is_never_the_answer_of_a_result_as_answer_tool(style):
    world = World(Agent("clerk", [READ, Call("send_email")], ("read_records", "send_email")))
    app = driver.team(world)
    app.crew.agents[0].tools[1].result_as_answer = True
    driver.instrument(app, make_guard(budget=Budget(tool_calls=1), corrections=1))
    assert driver.run(app, REQUEST, style) == "clerk is done"
    assert "no tool calls left" in world.seen[-1].text


def test_equal_delegations_in_one_turn_are_all_refused():
    script = [Delegate("w1"), [Delegate("w1")] * 3]
    world = World(Agent("boss", script, delegates_to=("w1",)), Agent("w1"))
    guard = make_guard(max_repeats=1, corrections=1)
    assert serve(driver, world, guard, "sync") == "boss is done"
    assert len(world.seen_by("w1")) == 1


def with_inner(kind, world, guard):
    """A crew whose one tool kicks off the agent "inner", alone or in a crew."""
    app = App(world)
    inner = app.agent("inner")

    def consult() -> str:
        """Ask the expert."""
        if kind == "agent":
            return inner.kickoff("Advise.").raw
        return crewai.Crew(agents=[inner], tasks=[task("Advise.", inner)]).kickoff().raw

    outer = app.agent("outer", tools=[tool(consult)])
    return hopguard.instrument(crewai.Crew(agents=[outer], tasks=[task(agent=outer)]), guard)


@pytest.mark.parametrize("kind", ["agent", "crew"])
def test_a_refused_kickoff_in_a_tool_is_corrected_once(kind):
    world, caught = World(Agent("outer", [Call("consult")]), Agent("inner")), []
    guard, before = (
        polite(max_hops=0, corrections=1, on_violation=caught.append),
        get_current_parent_id(),
    )
    assert with_inner(kind, world, guard).kickoff(INPUTS).raw == "outer is done"
    assert "Answer the user now" in world.seen[-1].said_by("tool")
    assert [violation.outcome for violation in caught] == ["corrected"]
    assert not world.seen_by("inner") and get_current_parent_id() == before


@pytest.mark.parametrize("kind", ["agent", "crew"])
def test_a_kickoff_in_a_tool_leaves_the_last_answer_to_the_outer_crew(kind):
    world = World(Agent("outer", [Call("consult")]), looping("inner"))
    assert with_inner(kind, world, polite()).kickoff(INPUTS).raw == SORRY
    assert len(world.seen_by("outer")) == 1


def test_the_partial_text_is_what_the_apps_hooks_leave():
    world = bouncing(driver)
    world.agents["billing"].script = lambda seen: Say(f"It is {CARD}.")
    hide = lambda c: redacted(c.response) if isinstance(c.response, str) else None  # noqa: E731
    hooks = scoped_hooks({InterceptionPoint.POST_MODEL_CALL: [hide]})
    with hooks, pytest.raises(PingPongDetected) as caught:
        serve(driver, world, make_guard(max_repeats=1), "sync")
    assert caught.value.partial == "It is a hidden number."


@pytest.fixture
def client():
    """CrewAI's own OpenAI client. Its server asks for a tool, and the first two calls overlap."""
    together, numbers = threading.Barrier(2, timeout=120), itertools.count()
    function = {"name": "read_records", "arguments": "{}"}
    calls = [{"index": 0, "id": "c1", "type": "function", "function": function}]
    usage = {"prompt_tokens": TOKENS - 10, "completion_tokens": 10, "total_tokens": TOKENS}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = json.loads(self.rfile.read(int(self.headers["content-length"])))
            if next(numbers) < 2:
                together.wait()
            message = {"role": "assistant", "tool_calls": calls}
            if sent.get("stream"):
                chunks = [
                    {"choices": [{"index": 0, "delta": message}]},
                    {"choices": [], "usage": usage},
                ]
                body = "".join(f"data: {json.dumps({'id': 'r', **c})}\n\n" for c in chunks)
            else:
                body = json.dumps({"choices": [{"message": message}], "usage": usage})
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        url = f"http://127.0.0.1:{server.server_port}"
        yield crewai.LLM("gpt-4o-mini", base_url=url, api_key="none")
        server.shutdown()


@pytest.mark.parametrize("style", ["sync", "stream"])
def test_two_requests_on_one_client_each_count_their_own_tokens(client, style, spans):
    guard = make_guard(budget=Budget(tokens=2 * TOKENS + 1), fallback_message=SORRY)

    apps = [driver.instrument(driver.team(World(looping())), guard) for _ in range(2)]
    for app in apps:
        app.crew.agents[0].llm = client
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda app: driver.run(app, REQUEST, style), apps)) == [SORRY] * 2
    found = [s.attributes for s in spans.get_finished_spans() if "invoke_workflow" in s.name]
    costs = [(one["hopguard.model_calls"], one["hopguard.tokens"]) for one in found]
    assert costs == [(3, 3 * TOKENS)] * 2
