"""Attempts to get a fresh budget, an ungated call or another user's text."""

import asyncio
import contextvars
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider, sampling
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter

from hopguard import (
    ConfigurationError,
    Guard,
    Handoff,
    HopLimitExceeded,
    NoRequest,
    ToolBlocked,
    Violation,
    current,
)
from tests.pages import run
from tests.watching import RULES, TEXT, relay, relays

SECRET = [{"id": "R1", "forbids": "send"}]


@pytest.fixture
def guard():
    return Guard(max_hops=1, constraints=RULES)


@pytest.fixture
def send(guard):
    return guard.tool(lambda: "sent", name="send")


def in_thread(work):
    outcome = []

    def target():
        try:
            outcome.append(work())
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=target)
    thread.start(), thread.join()
    return outcome[0]


def test_a_forgotten_wrapper_shows_the_line_to_add(guard, send):
    for call in (relay(guard, "a"), send):
        with pytest.raises(NoRequest, match=r"with guard\.request\("):
            call()


def test_a_bare_thread_is_outside(guard, send):
    with guard.request(TEXT):
        assert isinstance(in_thread(send), NoRequest)
        assert isinstance(in_thread(relay(guard, "a")), NoRequest)


def test_work_left_running_is_outside(guard, send):
    a, go = relay(guard, "a"), threading.Event()

    def late(call):
        go.wait()
        assert current() is None
        return call()

    with ThreadPoolExecutor() as pool:
        with guard.request(TEXT):
            futures = a(then=lambda: [pool.submit(late, call) for call in (a, send)])
        with guard.request("Someone else's words."):
            go.set()
            assert [type(future.exception()) for future in futures] == [NoRequest] * 2


def test_a_swallowed_violation_is_raised_by_each_later_call_and_on_leaving(guard, send):
    a, b = relays(guard, "ab")
    with pytest.raises(HopLimitExceeded) as outside, guard.request(TEXT) as request:
        with pytest.raises(HopLimitExceeded) as first:
            a(), b(), a()
        for call in (a, b, send, lambda: guard.run("a", TEXT)):
            with pytest.raises(HopLimitExceeded) as again:
                call()
            assert again.value is first.value
    assert request.violations == (outside.value,) == (first.value,)
    with guard.request(TEXT):
        assert send() == "sent"


def test_an_error_that_hides_a_violation_gives_way_to_it(guard):
    with pytest.raises(KeyError) as caught, guard.request(TEXT):
        with suppress(Violation):
            relay(guard, "a")(then=Handoff("ghost"))
        raise OSError
    assert isinstance(caught.value.__context__, OSError)


def test_an_agent_that_swallows_a_trip_cannot_hand_off():
    handed = []
    guard = Guard(max_hops=5, on_handoff=handed.append)
    a, b = relays(guard, "ab")

    def swallow():
        with suppress(Violation):
            b(then=Handoff("ghost"))
        return Handoff("b")

    with pytest.raises(KeyError), guard.request(TEXT):
        a(then=swallow)
    assert len(handed) == 1


def test_a_blocked_tool_trips_nothing(guard, send):
    with guard.request(TEXT) as request:
        with pytest.raises(PermissionError, match="constraint C3, set by legal") as caught:
            guard.tool(lambda: 1 / 0, name="drop_table")()
        assert send() == "sent"
    assert (caught.value.tool, request.violations) == ("drop_table", (caught.value,))


def test_workflow_and_run_join_and_get_no_new_budget(guard, send):
    a, _ = relays(guard, "ab")
    loop = guard.workflow(lambda task, agent: agent(then=current))
    with pytest.raises(HopLimitExceeded), guard.request(TEXT) as request:
        assert loop("Other words.", a).request == TEXT
        guard.run("b", "Other words.", constraints=SECRET)
        with pytest.raises(ToolBlocked):
            send()
        loop(TEXT, a)
    assert request.path == ("a", "b")


def test_a_worker_serving_someone_else_starts_its_own_request(guard, send):
    a = relay(guard, "a")
    serve = guard.workflow(lambda messages: a(then=current))
    with guard.request(TEXT, earlier=["mine"], constraints=SECRET), ThreadPoolExecutor(1) as pool:
        other = pool.submit(serve, "Someone else's words.").result()
        alike = pool.submit(serve, [("user", "theirs"), ("user", TEXT)]).result()
        same = pool.submit(serve, TEXT).result()
        helper = relay(guard, "boss")(then=lambda: pool.submit(serve, "A sub-task.").result())
    assert (other.request, other.earlier) == ("Someone else's words.", ())
    assert "R1" in [rule.id for rule in other.constraints]
    assert (alike.earlier, same.earlier) == (("theirs",), ("mine",))
    assert (helper.request, helper.path) == (TEXT, ("boss", "a"))


def test_a_worker_that_an_agent_left_behind_starts_its_own_request(guard):
    go, b = threading.Event(), relay(guard, "b")
    serve = guard.workflow(lambda task: b(then=current))
    with guard.request(TEXT), ThreadPoolExecutor(1) as pool:
        job = relay(guard, "a")(then=lambda: pool.submit(lambda: go.wait() and serve("Theirs.")))
        go.set()
        assert job.result().request == "Theirs."


def test_joined_loops_side_by_side_do_not_lengthen_each_others_path(guard):
    a, b = relays(guard, "ab")

    @guard.workflow
    async def loop(task):
        a()
        await asyncio.sleep(0)
        return b(then=current)

    async def main():
        async with guard.request(TEXT):
            return await asyncio.gather(*(loop(f"Part {n}.") for n in range(5)))

    assert {(p.request, p.path) for p in asyncio.run(main())} == {(TEXT, ("a", "b"))}


def test_a_request_inside_another_has_its_own_words_and_keeps_the_constraints(guard, send):
    a = relay(guard, "a")
    with guard.request(TEXT, constraints=SECRET) as outer:
        with guard.request("Inner.", constraints=[{"id": "R1"}]):
            assert a(then=current).request == "Inner."
            with pytest.raises(ToolBlocked):
                send()
        assert (a(then=current).request, outer.violations) == (TEXT, ())


def test_a_request_is_entered_once(guard):
    block = guard.request(TEXT)
    with block, pytest.raises(ConfigurationError, match="once"), block:
        pass


def test_pools_and_tasks_stay_inside_and_workers_keep_nothing(guard, send):
    theirs = contextvars.ContextVar("theirs", default="unset")

    async def main(pool):
        theirs.set("set")
        loop = asyncio.get_running_loop()
        async with guard.request(TEXT, constraints=SECRET):
            assert pool.submit(theirs.get).result() == "unset"
            calls = [
                asyncio.wrap_future(pool.submit(send)),
                loop.run_in_executor(pool, send),
                loop.run_in_executor(None, send),
                asyncio.to_thread(send),
            ]
            errors = await asyncio.gather(*calls, return_exceptions=True)
            assert isinstance(in_thread(lambda: pool.submit(send).result()), NoRequest)
        return errors

    with ThreadPoolExecutor(1) as pool:
        assert [type(error) for error in asyncio.run(main(pool))] == [ToolBlocked] * 4


def test_propagation_can_be_turned_off(guard):
    alone = Guard(max_hops=1, propagate=False)
    with guard.request(TEXT), alone.request(TEXT), ThreadPoolExecutor() as pool:
        assert isinstance(pool.submit(relay(alone, "a")).exception(), NoRequest)


def test_importing_and_building_a_guard_patches_and_installs_nothing(tmp_path):
    program = (
        "from concurrent.futures import ThreadPoolExecutor as Pool; submit = Pool.submit\n"
        "import sys, hopguard; hopguard.Guard(max_hops=1)\n"
        "from opentelemetry import trace\n"
        "heavy = {'rich', 'opentelemetry.sdk.trace', 'cryptography'} & set(sys.modules)\n"
        "print(Pool.submit is submit, type(trace.get_tracer_provider()).__name__, heavy)"
    )
    assert run([sys.executable, "-c", program], tmp_path) == "True ProxyTracerProvider set()\n"


def test_guards_are_independent(guard, send):
    other = Guard(max_hops=0)
    theirs = relay(other, "theirs")
    with guard.request(TEXT) as request:
        with pytest.raises(NoRequest):
            theirs()
        with other.request("Other.", constraints=SECRET):
            inner = relay(guard, "a")(then=lambda: theirs(then=lambda: (current(), send())))
    assert (inner[0].request, inner[1], request.path) == ("Other.", "sent", ("a",))


def test_a_generator_holds_its_request_open_and_its_consumer_is_outside(telemetry):
    guard = telemetry.guard()
    send = guard.tool(lambda: "sent", name="send")

    @guard.agent
    def stream(task):
        for _ in range(2):
            yield current().request, send()

    with guard.request(TEXT):
        steps = stream(TEXT)
    assert in_thread(lambda: next(steps)) == next(steps) == (TEXT, "sent")
    assert current() is None and "invoke_workflow agents" not in telemetry.names
    with pytest.raises(NoRequest):
        send()
    assert list(steps) == [] and telemetry.unfinished == 0


def test_a_trip_swallowed_in_a_stream_is_raised_at_its_end(guard):
    @guard.agent
    def stream(task):
        with suppress(Violation):
            relay(guard, "b")(then=Handoff("ghost"))
        yield "fine"

    with guard.request(TEXT):
        steps = stream(TEXT)
    with pytest.raises(KeyError):
        list(steps)


def test_a_workflow_generator_keeps_its_count_as_it_moves_between_threads(guard):
    a, b = relays(guard, "ab")

    @guard.workflow
    def stream(task):
        for agent in (a, b, a):
            yield agent(then=current).request

    mine, theirs = stream("Mine."), stream("Theirs.")
    seen = [in_thread(lambda steps=steps: next(steps)) for steps in (mine, theirs) * 3]
    assert seen[:4] == ["Mine.", "Theirs."] * 2
    assert [error.path for error in seen[4:]] == [("a", "b", "a")] * 2


def test_two_users_at_once_never_see_each_others_text(guard):
    a, together = relay(guard, "a"), threading.Barrier(2)
    b = guard.agent(lambda task: (together.wait(5), task)[1], name="b")

    def serve(text):
        with guard.request(text):
            a(then=Handoff("b", task="go"))
            together.wait(5)
            return shared.submit(b, "go").result()

    with ThreadPoolExecutor(2) as users, ThreadPoolExecutor(2) as shared:
        ann, bob = users.map(serve, ["Ann's words", "Bob's words"])
    assert ann.startswith("Ann's words") and "Bob" not in ann
    assert bob.startswith("Bob's words") and "Ann" not in bob


class Raises(SpanProcessor, SpanExporter):
    def __init__(self, where):
        setattr(self, where, lambda *args, **kwargs: 1 / 0)


class BrokenProvider:
    def __getattr__(self, name):
        raise OSError


def provider_with(processor):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(processor)
    return provider


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tracer_provider": TracerProvider(sampling.ALWAYS_OFF)},
        {"tracer_provider": provider_with(SimpleSpanProcessor(Raises("export")))},
        {"tracer_provider": provider_with(Raises("on_start"))},
        {"tracer_provider": provider_with(Raises("on_end"))},
        {"tracer_provider": BrokenProvider(), "meter_provider": BrokenProvider()},
        {"on_handoff": lambda _: 1 / 0, "on_violation": lambda _: 1 / 0},
    ],
)
def test_decisions_do_not_depend_on_telemetry_or_callbacks(options):
    guard = Guard(max_hops=2, constraints=RULES, **options)
    a, b = relays(guard, "ab")
    delete = guard.tool(lambda: 1 / 0, name="delete_records")
    with pytest.raises(HopLimitExceeded), guard.request(TEXT) as request:
        assert a(then=guard.tool(lambda: "rows", name="read_records")) == "rows"
        with pytest.raises(ToolBlocked):
            b(then=delete)
        a(then=Handoff("b"))
    assert [v.rule for v in request.violations] == ["tool_blocked", "hop_limit"]
    assert (request.hops, request.path) == (2, ("a", "b", "a"))


def test_without_require_request_an_agent_opens_its_own_and_a_tool_meets_the_guards_rules():
    guard = Guard(max_hops=1, constraints=RULES, require_request=False)
    a, b = relays(guard, "ab")
    assert a(TEXT, then=lambda: b(then=current)).request == TEXT
    assert guard.tool(lambda: "rows", name="read_records")() == "rows"
    with pytest.raises(ToolBlocked):
        guard.tool(lambda: 1 / 0, name="delete_records")()
    with pytest.raises(HopLimitExceeded):
        a(TEXT, then=lambda: b(then=a))
