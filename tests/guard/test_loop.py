"""``guard.run``, the callbacks, and observe mode."""

import asyncio
import enum
import pickle
from dataclasses import dataclass

import pytest

import hopguard
from hopguard import (
    ConfigurationError,
    Guard,
    Handoff,
    HandoffPackage,
    HopLimitExceeded,
    UnknownReceiver,
    Violation,
    current,
)
from tests.watching import RULES, TEXT, relay, relays


def bouncers(guard):
    guard.agent(lambda task: Handoff("b", task="yours"), name="a")
    guard.agent(lambda task: Handoff("a", task="no, yours"), name="b")


def test_run_follows_handoffs_to_the_first_result():
    guard = Guard(max_hops=3)
    triage = guard.agent(lambda question: Handoff("billing", task=question[:6]), name="triage")
    guard.agent(lambda messages: Handoff("last", context={"seen": messages}), name="billing")

    @guard.agent
    def last(package: HandoffPackage):
        return [message["content"] for message in package.context["seen"]]

    assert guard.run("triage", TEXT) == guard.run(triage, TEXT) == [TEXT, "Refund"]


def test_arun_mixes_sync_and_async_agents_and_run_says_when_it_is_needed():
    guard = Guard(max_hops=3)
    guard.agent(lambda task: Handoff("b", task="go"), name="a")

    @guard.agent
    async def b(task):
        return task

    assert asyncio.run(guard.arun("a", TEXT)) == f"{TEXT}\n\ngo"
    with pytest.raises(ConfigurationError, match="arun"):
        guard.run("a", TEXT)


def test_run_says_why_it_cannot_call_an_agent():
    guard = Guard(max_hops=3, agents=["elsewhere"])
    relay(guard, "twin"), relay(guard, "twin")
    guard.agent(lambda task: Handoff(), name="vague")
    guard.agent(lambda task: (yield), name="stream")
    guard.agent(lambda self, task: None, name="method")
    reasons = {
        "twin": "Two different functions",
        "elsewhere": "no function",
        "vague": "no receiver",
        "stream": "generator",
        "method": "bound method",
        len: "neither",
    }
    for agent, words in reasons.items():
        with pytest.raises(ConfigurationError, match=words):
            guard.run(agent, TEXT)
    with pytest.raises(UnknownReceiver, match="Did you mean 'vague'"):
        guard.run("vage", TEXT)


def test_run_calls_a_bound_method():
    class Desk:
        def answer(self, task):
            return self, task

    guard, desk = Guard(max_hops=1), Desk()
    guard.agent(desk.answer), guard.agent(desk.answer)
    assert guard.run("answer", TEXT) == (desk, TEXT)


class Name(enum.Enum):
    B = "b"


@dataclass
class Theirs:
    receiver: object
    reason: str = "why"


@pytest.mark.parametrize(
    "theirs", [Theirs("b"), Theirs(Name.B), {"receiver": "b", "reason": "why"}]
)
def test_an_app_keeps_its_own_handoff_type(theirs):
    guard = Guard(max_hops=1)
    a, b = (relay(guard, name, handoff=lambda result: result[1]) for name in "ab")
    result = "answer", theirs
    with guard.request(TEXT) as request:
        assert a(then=result) is result and request.hops == 1
        assert b(then=lambda: (current().reason, None))[0] == "why"
        b(then=("done", {}))
        with pytest.raises(ConfigurationError, match="a str with none of the fields"):
            b(then=("done", "a"))


def test_a_veto_is_the_users_own_and_costs_no_hop():
    def veto(package):
        if package.reason == "bad":
            raise LookupError

    handed = []
    guard = Guard(max_hops=1, max_repeats=1, before_handoff=veto, on_handoff=handed.append)
    a, b = relays(guard, "ab")
    with guard.request(TEXT) as request:
        for _ in range(3):
            with pytest.raises(LookupError):
                a(then=Handoff("b", "bad"))
        a(then=Handoff("b", "good", context={"n": [1]}))
        handed[0].context["n"].clear()
        assert b(then=current).context == {"n": [1]}
    assert (request.hops, request.violations) == (1, ())
    assert [(p.sender, p.receiver, p.hop, p.request) for p in handed] == [("a", "b", 1, TEXT)]


def test_observe_mode_records_each_rule_once_and_raises_nothing():
    guard = Guard(
        max_hops=1,
        max_repeats=1,
        constraints=RULES,
        mode="observe",
        verbatim="require",
        before_handoff=lambda package: 1 / 0,
    )
    a, b = relays(guard, "ab")
    delete = guard.tool(lambda: "ran", name="delete_records")
    with guard.request(TEXT) as request:
        for _ in range(2):
            a(then=Handoff("b", constraints=[]))
            assert b(then=delete) == "ran"
        for _ in range(5):
            a(then=Handoff("b")), b()
        b(then=Handoff("ghost"))
    assert [(v.rule, v.mode) for v in request.violations] == [
        (rule, "observe")
        for rule in (
            *("constraint_dropped", "request_altered", "tool_blocked", "hop_limit"),
            *("tool_blocked", "ping_pong", "unknown_receiver"),
        )
    ]
    assert request.hops == 14


def test_observe_mode_notes_a_call_outside_a_request_and_runs_it():
    caught = []
    guard = Guard(max_hops=1, constraints=RULES, mode="observe", on_violation=caught.append)
    assert relay(guard, "a")(TEXT, then=current).request == TEXT
    assert guard.tool(lambda: "ran", name="delete_records")() == "ran"
    assert [v.rule for v in caught] == ["no_request", "no_request", "tool_blocked"]


@pytest.mark.parametrize("mode", ["enforce", "observe"])
def test_run_stops_at_its_limits_in_either_mode(mode):
    guard = Guard(max_hops=4, mode=mode)
    bouncers(guard)
    with pytest.raises(HopLimitExceeded) as caught:
        guard.run("a", TEXT)
    assert caught.value.path == tuple("ababab")


ERRORS = [e for name in hopguard.__all__ if isinstance(e := getattr(hopguard, name), type)]


@pytest.mark.parametrize("kind", [error for error in ERRORS if issubclass(error, Violation)])
def test_every_violation_pickles(kind):
    error = kind("why", sender="a", receiver="b", hop=2, path="ab", trace_id="f", tool="t")
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (kind, "why", vars(error))
