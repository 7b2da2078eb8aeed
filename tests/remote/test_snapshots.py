"""A request that is saved, and continued later."""

import json
import sys
import time
from pathlib import Path

import pytest
import redis.asyncio
from pydantic import BaseModel

import hopguard
from hopguard import (
    ConfigurationError,
    EnvelopeRejected,
    Guard,
    Handoff,
    HandoffRefused,
    HopLimitExceeded,
    ToolBlocked,
)
from tests.pages import ROOT, run
from tests.remote.team import (
    KEY,
    LONG_WORDS,
    NO_ERASING,
    OTHER_KEY,
    WORDS,
    described,
    facts,
    make_guard,
    make_team,
)

CENTURY = 100 * 365 * 86400
RESUME = """
import json, pathlib, sys
from hopguard import Violation
from tests.remote.team import make_guard, make_team

guard = make_guard()
team = make_team(guard)
try:
    with guard.resume(pathlib.Path(sys.argv[1]).read_text()) as request:
        print(json.dumps([request.text, request.path, request.hops]))
        for name in sys.argv[2:]:
            team.agents[name]("go")
except Violation as error:
    print(json.dumps([type(error).__name__, str(error)]))
"""


def in_new_process(token, folder, *agents):
    (folder / "token").write_text(token + "\n")
    printed = run([sys.executable, "-c", RESUME, folder / "token", *agents], ROOT)
    return [json.loads(line) for line in printed.splitlines()]


def saved(text=WORDS, *agents, constraints=(), **options):
    guard = make_guard(**options)
    team = make_team(guard)
    with guard.request(text, constraints=constraints) as request:
        for name in agents:
            team.agents[name]("go")
        return request.snapshot()


def test_a_new_process_keeps_the_path_and_the_budget(tmp_path):
    token = saved(LONG_WORDS, "front", "back", max_hops=3)
    with pytest.raises(HopLimitExceeded) as alone:
        saved(LONG_WORDS, "front", "back", "front", "back", max_hops=3)
    assert in_new_process(token, tmp_path, "front", "back") == [
        [LONG_WORDS, ["front", "back"], 2],
        ["HopLimitExceeded", str(alone.value)],
    ]


def test_a_new_process_keeps_the_trip(tmp_path):
    guard = make_guard(max_hops=1)
    make_team(guard)
    with pytest.raises(HopLimitExceeded) as first, guard.request(WORDS) as request:
        guard.run("front", WORDS)
    token = request.snapshot()
    assert in_new_process(token, tmp_path, "witness")[-1] == ["HopLimitExceeded", str(first.value)]
    with pytest.raises(HopLimitExceeded) as again, guard.resume(token):
        pass
    assert described(again.value) == described(first.value)


def test_the_version_1_token_still_opens():
    """Never make this token again: it stands for those that users have stored."""
    token = (Path(__file__).parent / "fixtures/version1.token").read_text()
    guard = make_guard()
    team = make_team(guard)
    back = guard.agent(lambda task: facts(), name="back")
    with guard.resume(token, max_age=CENTURY) as request:
        assert (request.path, request.hops) == (("witness", "front"), 2)
        assert back("go") == {
            "request": WORDS,
            "earlier": ["こんにちは"],
            "path": ["witness", "front", "back"],
            "context": {"order": 7},
            "constraints": ["C1", "C2"],
        }
        assert request.trace_id == "0af7651916cd43dd8448eb211c80319c"
        assert request.constraints[1].when == "args.amount > 100"
        with pytest.raises(ToolBlocked):
            team.erase()
    with pytest.raises(HopLimitExceeded, match="max_hops=3"), guard.resume(token, CENTURY):
        back("go")
        team.triage("go")


@pytest.mark.parametrize("limit", ["max_hops", "max_total_hops"])
@pytest.mark.parametrize(("there", "here"), [(2, 9), (9, 2)])
def test_the_stricter_limit_holds(limit, there, here):
    token = saved(WORDS, "witness", **{limit: there})
    guard = make_guard(**{limit: here})
    team = make_team(guard)
    with pytest.raises(HopLimitExceeded, match=f"{limit}=2") as error, guard.resume(token):
        team.triage("go")
    assert error.value.hop == 3


def test_both_sides_constraints_hold_where_ids_clash():
    token = saved(constraints=[NO_ERASING])
    guard = make_guard(constraints=[{"id": "C1", "forbids": "look"}])
    team = make_team(guard)
    with guard.resume(token):
        for call in (team.erase, lambda: team.busy("go")):
            with pytest.raises(ToolBlocked):
                call()


class Order(BaseModel):
    order: int


class Invoice(BaseModel):
    invoice: int


def test_a_pending_handoff_is_counted_once_and_gets_its_input():
    guard = make_guard()
    back = guard.agent(lambda task: hopguard.current(), name="back", input_type=Order)
    with guard.resume(saved(WORDS, "front")) as request:
        package = back("go")
    assert (package.sender, package.task, package.input) == ("front", "yours", Order(order=7))
    assert (request.hops, request.path) == (1, ("front", "back"))


@pytest.mark.parametrize(
    ("options", "rules", "rule"),
    [
        ({}, {"input_type": Invoice}, "invalid_input"),
        ({}, {"accepts": "none"}, "route_refused"),
        ({"max_hops": 0}, {}, "hop_limit"),
        ({"max_total_hops": 0}, {}, "hop_limit"),
    ],
)
def test_a_pending_handoff_meets_the_rules_of_the_side_that_takes_it(options, rules, rule):
    guard = make_guard(**options)
    back = guard.agent(lambda task: pytest.fail("it ran"), name="back", **rules)
    with pytest.raises(hopguard.Violation) as error, guard.resume(saved(WORDS, "front")):
        back("go")
    assert (error.value.rule, error.value.sender, error.value.receiver) == (rule, "front", "back")


@pytest.mark.parametrize("context", [{"db": object()}, {"a": {1: 2}}, {"a": float("nan")}])
def test_a_pending_context_must_be_json(context):
    guard = make_guard(agents=["back"])
    front = guard.agent(lambda: Handoff(receiver="back", context=context), name="front")
    with guard.request(WORDS) as request:
        front()
        with pytest.raises(ConfigurationError, match=r"'front'.*must be JSON"):
            request.snapshot()


def test_an_agent_that_paused_carries_on_with_its_context_and_its_routes():
    guard = make_guard(max_hops=5)
    team = make_team(guard)
    back = guard.agent(lambda task: (request.snapshot(), facts()), name="back", hands_to=["front"])
    with guard.request(WORDS) as request:
        team.front("go")
        token, before = back("go")
    with guard.resume(token) as request:
        assert back("approved")[1] == before
    assert request.hops == 1
    other = make_guard()
    with pytest.raises(HandoffRefused, match="may hand to front"), other.resume(token):
        make_team(other).witness("go")


def test_request_workflow_and_run_all_join_a_resumed_request():
    guard = make_guard()
    team = make_team(guard)
    loop = guard.workflow(lambda task: team.careful(task))
    with guard.resume(saved(WORDS, "witness")) as request:
        with guard.request("other"):
            assert loop("other")["request"] == WORDS
        assert guard.run("witness", "other")["path"] == ["witness", "careful", "witness"]
    assert request.hops == 2


def test_one_envelope_resumed_inside_another_keeps_its_own_words():
    guard = make_guard()
    with guard.resume(saved("one", constraints=[NO_ERASING])), guard.resume(saved("two")) as inner:
        assert (inner.text, inner.constraints[0].id) == ("two", "C1")


def test_age_and_keys(monkeypatch):
    token, now = saved(), time.time()
    with make_guard(keys=[OTHER_KEY, KEY]).resume(token.encode()) as request:
        rotated = request.snapshot()
    with make_guard(keys=[OTHER_KEY]).resume(rotated) as request:
        assert request.text == WORDS
    with pytest.raises(EnvelopeRejected, match="another key"), make_guard().resume(rotated):
        pass
    monkeypatch.setattr(time, "time", lambda: now + 86400 + 5)
    with pytest.raises(EnvelopeRejected, match="older than max_age"), make_guard().resume(token):
        pass
    with make_guard().resume(token, max_age=2 * 86400) as request:
        assert request.text == WORDS


@pytest.mark.parametrize("mode", ["enforce", "observe"])
@pytest.mark.parametrize(
    ("token", "cause"),
    [
        (None, "altered"),
        ("", "altered"),
        ("hg1.é", "altered"),
        ("hg3.AAAA", "newer format"),
        pytest.param("hg1." + "A" * 32_000_000, "longer than", id="oversized"),
    ],
)
def test_a_bad_token_is_reported_and_opens_nothing(token, cause, mode):
    seen = []
    guard = make_guard(mode=mode, on_violation=seen.append)
    with pytest.raises(EnvelopeRejected, match=cause) as error, guard.resume(token):
        pytest.fail("it opened")
    assert seen == [error.value]


def test_observe_mode_counts_a_rule_once_across_a_pause():
    token = saved(WORDS, "witness", "careful", max_hops=0, mode="observe")
    guard = make_guard(mode="observe")
    with guard.resume(token) as request:
        make_team(guard).witness("go")
    assert (request.hops, request.violations) == (2, ())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keys": KEY}, "must be a list"),
        ({"keys": [KEY, "hunter2"]}, r"`keys\[1\]` is no Fernet key"),
        ({"keys": [None]}, "no Fernet key"),
        ({"store": redis.Redis()}, "must be a list"),
        ({"keys": [KEY], "store": "redis://"}, "Redis client"),
        ({"keys": [KEY], "store": redis.asyncio.Redis()}, "synchronous"),
    ],
)
def test_misuse_is_named_and_shows_no_key(options, message):
    with pytest.raises(ConfigurationError, match=message) as error:
        Guard(max_hops=1, **options)
    assert KEY not in str(error.value)
    assert "hunter2" not in str(error.value)


def test_a_guard_with_no_keys_says_so():
    with (
        Guard(max_hops=1).request("hi") as request,
        pytest.raises(ConfigurationError, match="keys"),
    ):
        request.snapshot()
    with pytest.raises(ConfigurationError, match="max_age"):
        make_guard().resume(saved(), max_age=None)
