"""`hopguard report` on corrections, last answers, loops, budgets and fan-outs."""

from pathlib import Path

import pytest
from opentelemetry.exporter.otlp.json.file.trace_exporter import FileSpanExporter

from hopguard import Budget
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
