"""`hopguard report` on corrections, last answers, loops, budgets and fan-outs."""

from contextlib import nullcontext, suppress
from pathlib import Path

import pytest
from opentelemetry.exporter.otlp.json.file.trace_exporter import FileSpanExporter

from hopguard import Budget, Guard
from tests.chains.shop import fan_out, shop
from tests.chains.team import provider_for, team

OLD = Path(__file__).with_name("jaeger.json")  # it has no outcomes and no counts


@pytest.fixture
def file(tmp_path):
    return tmp_path / "traces.jsonl"


@pytest.fixture
def provider(file):
    provider = provider_for(FileSpanExporter(file))
    yield provider
    provider.shutdown()


@pytest.fixture
def serve(provider):
    def run(*requests, **options):
        guard, ask = shop(provider, **{"max_tool_repeats": 2, "max_hops": 2, **options})
        for text in requests:
            ask(text)
        return guard

    return run


@pytest.fixture
def printed(command):
    def run(*sources):
        out = command("report", *sources).out
        assert all(len(line) <= 80 for line in out.splitlines())
        return " ".join(out.split())

    return run


def test_outcomes(serve, file, report, printed):
    serve("?nobody ?helper", "1 1 1 1", corrections=1, fallback_message="Sorry.")
    found = report(file)
    assert (found["outcomes"], found["healthy"]) == ({"finished": 1, "last_answer": 1}, 1)
    assert {(v["rule"], v["outcome"], v["count"]) for v in found["violations"]} == {
        ("unknown_receiver", "corrected", 1),
        ("tool_loop", "corrected", 1),
        ("tool_loop", "fallback", 1),
    }
    assert found["edges"] == [{"sender": "front", "receiver": "helper", "count": 1}]
    out = printed(file)
    assert "(1 finished, 1 stopped with a last answer)" in out
    assert "1 tool_loop fallback front -> search" in out
    assert "enforcing" not in out


def test_a_request_that_was_told_to_answer_was_cut_short_once(serve, file, report):
    serve("?helper ?helper", max_hops=0, corrections=2)
    found = report(file)
    assert (found["healthy"], found["advice"]["cut_short"]) == (0, 1)


def test_what_loops_cost(serve, file, report, printed):
    serve("1", "1 2", "1 2 3", "1 " * 20, mode="observe")
    none, loop = report(file)["costs"]
    assert (none["limit"], none["requests"], loop["limit"]) == (None, 3, "tool_loop")
    assert none["median"] == {"model_calls": 2, "tool_calls": 2, "tokens": 200}
    assert report(file)["chains"][-1]["used"] == loop["max"]
    assert "none 3 2 (3) 2 (3) 200 (300) tool_loop 1 20 (20) 20 (20) 2,000" in printed(file)


def test_what_enforcing_would_stop_is_what_it_stops(serve, file, report, printed):
    requests = "1 2", "1 1 1", "1 1 1 2 3 4", "1 2 3 4 5", ">back"
    serve(*requests, mode="observe", budget=Budget(tool_calls=4))
    assert report(file)["would_stop"] == {
        "observed": 5,
        "requests": 4,
        "rules": [
            {"rule": "budget", "requests": 2, "finished": 2},
            {"rule": "tool_loop", "requests": 2, "finished": 2},
            {"rule": "hop_limit", "requests": 1, "finished": 0},
        ],
        "blocked_calls": 0,
    }
    assert "It would stop 4 of 5 observed requests" in printed(file)
    assert report(file)["healthy"] == 2  # the budget may be too low, but a loop is a loop
    before = report(file)["outcomes"]["stopped"]
    serve(*requests, budget=Budget(tool_calls=4))
    assert report(file)["outcomes"]["stopped"] - before == 4


def test_an_observed_block_stops_no_request(provider, file, printed):
    team(provider, mode="observe")("erase")
    assert "stop 0 of 1 observed request, and block 1 tool call." in printed(file)


def test_a_fan_out_that_came_apart_gets_advice(serve, file, report, printed):
    fan_out(serve(), as_agent=False)
    assert (report(file)["requests"], report(file)["separate"]) == (3, {"front": 2})
    assert "put @guard.agent on the function that starts them" in printed(file)


def test_following_that_advice_makes_one_chain(serve, file, report, printed):
    fan_out(serve(), as_agent=True)
    assert (report(file)["requests"], report(file)["separate"]) == (1, {})
    assert "@guard.agent" not in printed(file)


def test_a_request_that_the_app_opened_in_another_gets_no_advice(serve, file, report):
    guard = serve()
    with guard.request("A batch."), guard.request("1"):
        guard.run("front", "1")
    assert (report(file)["requests"], report(file)["separate"]) == (2, {})


def test_old_traces_get_outcomes_and_no_made_up_costs(provider, file, report, printed):
    found = report(OLD)
    assert [v["outcome"] for v in found["violations"]] == ["stopped", "blocked"]
    assert (found["costs"], found["chains"][0]["used"]) == ([], None)
    assert "used" not in printed(OLD)
    team(provider)("read")
    assert "No figures for 2 requests from an older hopguard." in printed(OLD, file)


def test_the_tools_that_each_agent_called(provider, file, report, printed):
    ask = team(provider)
    for text in ("read", "b read", "b read", "b erase"):
        ask(text)
    guard = Guard(name="desk", max_hops=1, tracer_provider=provider)
    divide = guard.tool(lambda number: 1 / number, name="divide")
    with guard.request("Divide."), suppress(ZeroDivisionError):
        divide(2), divide(1), divide(0)
    assert [tuple(use.values()) for use in report(file)["tools"]] == [
        ("", "divide", 3, 1, 3, 0, 1),
        ("b", "read", 2, 2, 1, 0, 0),
        ("a", "read", 1, 1, 1, 0, 0),
        ("b", "erase", 1, 1, 1, 1, 0),
    ]
    assert "(no agent) divide 3 1 3 0 1 a read 1 1 1 0 0 b read 2 2 1 0 0 b erase" in printed(file)


def test_tools_are_not_guessed_from_traces_with_only_handoffs(provider, file, report, printed):
    team(provider, spans="handoffs")("erase")
    assert report(file)["tools"] == []
    assert "called in these requests are not listed" in printed(file)


def test_the_costliest_requests(serve, file, report, printed):
    serve("1", "1 " * 20, *["1 2"] * 3, "1 2 3", mode="observe")
    ids = [chain["trace_id"] for chain in report(file)["chains"]]
    table = printed(file).partition("Costliest requests")[2]
    assert f"tokens {ids[1]} tool_loop 20 20 2,000 {ids[5]} none 3 3 300" in table
    assert [trace in table for trace in ids] == [False] + [True] * 5


def review(provider, rounds, joined=False):
    """One web request whose own code passes a draft between a writer and a critic."""
    guard = Guard(max_hops=9, mode="observe", tracer_provider=provider)
    for name in ("writer", "critic"):
        guard.agent(lambda task: "Done.", name=name)
    with (
        provider.get_tracer("web").start_as_current_span("POST /"),
        guard.request("Write.") if joined else nullcontext(),
    ):
        for name in ("writer", "critic") * rounds:
            guard.run(name, "Write.")


def test_many_one_agent_requests_in_a_trace_get_advice(provider, file, report, printed):
    for rounds in (2, 1, 3):
        review(provider, rounds)
    agents = {"critic": 5, "writer": 5}
    assert report(file)["unjoined"] == {"traces": 2, "most_in_one_trace": 6, "agents": agents}
    assert "In 2 traces, up to 6 requests each ran a single agent." in printed(file)
    assert printed(file).count("with guard.request(user_text):") == 1
    assert "max_hops=" not in printed(file)


def test_joining_them_gives_a_limit(provider, file, report, printed):
    review(provider, 2, joined=True)
    assert (report(file)["unjoined"]["traces"], report(file)["advice"]["max_hops"]) == (0, 3)
    assert "guard.request" not in printed(file)


@pytest.mark.parametrize(
    ("requests", "limit"), [(["done"] * 4, None), (["done", "b a b done"], 3), (["b crash"], None)]
)
def test_a_limit_of_0_is_never_advised(provider, file, report, printed, requests, limit):
    ask = team(provider)
    for text in ["done", *requests]:
        ask(text)
    found = report(file)
    assert list(found["advice"].values())[:3] == [limit, limit, None]
    assert found["unjoined"]["traces"] == 0  # each request had a trace of its own
    assert "max_hops=0" not in printed(file)
    assert ("No healthy request made a hop" in printed(file)) == (limit is None)
