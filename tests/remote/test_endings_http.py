"""Corrections, last answers, tool loops and budgets, between real services."""

from contextlib import nullcontext, suppress

import pytest
import redis

from hopguard import Budget, BudgetExceeded, ToolBlocked, ToolLoopDetected, UnknownReceiver, current
from tests.remote import processes
from tests.remote.team import WORDS

NOT_BEFORE = {"id": "C1", "forbids": "erase", "when": "!('look' in ran)"}
NOT_AFTER = {"id": "C1", "forbids": "erase", "when": "'look' in started"}


@pytest.fixture(scope="module")
def forgiving():
    with processes.services({"guard": {"corrections": 2}}) as (url,):
        yield url


def supervised(team, work):
    with team.guard.request(WORDS) as request:
        team.guard.agent(lambda: work(), name="supervisor")()
    return request


@pytest.mark.parametrize("path", ["/agents/reader", "/read"])
def test_the_same_call_in_every_round_is_a_loop_and_paging_is_not(pair, caller, path):
    team, got = caller(pair[0], max_tool_repeats=2), []

    def ask_for(pages):
        supervised(team, lambda: [got.append(team.client.post(path, json=p)) for p in pages])

    with pytest.raises(ToolLoopDetected) as caught:
        ask_for("aaaaa")
    assert (len(got), caught.value.tool, caught.value.outcome) == (2, "read", "stopped")
    ask_for("abacadaeaf")


def test_a_new_call_over_there_clears_the_counts_here(pair, caller):
    team = caller(pair[0], max_tool_repeats=2)
    supervised(team, lambda: [(team.look(), team.reach("reader", page)) for page in "abcdef"])
    with pytest.raises(ToolLoopDetected):
        supervised(team, lambda: [(team.look(), team.reach("reader", page)) for page in "aaaaaa"])


def test_the_callers_polling_tools_are_exempt_over_there(pair, caller):
    team = caller(pair[0], max_tool_repeats=1, repeatable=["look"])
    assert supervised(team, lambda: [team.reach("looker") for _ in range(4)]).violations == ()


@pytest.mark.parametrize(
    "budget", [Budget(tool_calls=3), Budget(model_calls=3), Budget(tokens=30)], ids=str
)
@pytest.mark.parametrize("last", ["here", "there"])
def test_both_sides_spend_one_budget(pair, caller, budget, last):
    team = caller(pair[0], budget=budget)
    steps = {"here": lambda: team.reader("a"), "there": lambda: team.reach("reader", "a")}
    three = ["there", "here", "there"]
    supervised(team, lambda: [steps[side]() for side in three])
    with pytest.raises(BudgetExceeded):
        supervised(team, lambda: [steps[side]() for side in [*three, last]])


def test_the_callers_span_has_what_the_service_used(pair, caller, telemetry):
    team = caller(pair[0], tracer_provider=telemetry.tracers)
    supervised(team, lambda: (team.look(), team.reach("reader", "a b"), team.reach("reader", "c")))
    used = telemetry.span("invoke_workflow shop").attributes
    assert [used[f"hopguard.{key}"] for key in ("model_calls", "tool_calls", "tokens")] == [
        2,
        4,
        20,
    ]


def test_a_correction_crosses_without_tripping_and_its_count_comes_along(forgiving, caller):
    team, errors = caller(forgiving, corrections=2), []
    with pytest.raises(UnknownReceiver), team.guard.request(WORDS):
        for slip in (team.lost, lambda _: team.reach("lost"), team.lost):
            with pytest.raises(UnknownReceiver) as caught:
                slip("go")
            errors.append(caught.value)
    assert [error.outcome for error in errors] == ["corrected", "corrected", "stopped"]
    assert "You may hand to" in str(errors[1])
    with pytest.raises(UnknownReceiver) as caught, team.guard.request(WORDS) as request:
        for _ in range(3):
            with suppress(UnknownReceiver):
                team.reach("lost")
    assert (len(request.violations), caught.value.outcome) == (3, "stopped")


def test_a_stop_over_there_ends_in_the_callers_last_answer(pair, caller):
    team = caller(pair[0], max_hops=4, fallback_message=lambda stop: f"{stop.rule} {stop.outcome}")
    assert team.guard.run("triage", WORDS) == "hop_limit fallback"


@pytest.mark.parametrize("looks", ["here", "there"])
@pytest.mark.parametrize("erases", ["here", "there"])
@pytest.mark.parametrize("rule", [NOT_BEFORE, NOT_AFTER], ids=["ran", "started"])
def test_both_lists_cross_in_both_directions(pair, caller, looks, erases, rule):
    team = caller(pair[0], constraints=[rule])
    call = {"here": lambda name: team.agents[name]("go"), "there": team.reach}
    with team.guard.request(WORDS):
        before = call[erases]("careful")["erased"]
        call[looks]("looker")
        after = call[erases]("careful")["erased"]
    assert (before, after) == ((None, "erased") if rule is NOT_BEFORE else ("erased", None))


@pytest.mark.parametrize("inherit", [True, False])
def test_a_callers_tools_bind_a_delegate_two_services_away(pair, caller, inherit):
    team = caller(pair[0], inherit_tools=inherit, max_hops=3)
    boss = team.guard.agent(lambda: team.reach("errand"), name="boss", tools=["look"])
    with pytest.raises(ToolBlocked) if inherit else nullcontext(), team.guard.request(WORDS):
        assert boss() == "erased"


@pytest.mark.parametrize("has_store", [True, False])
def test_a_long_reply_goes_through_the_store_if_both_sides_have_one(
    pair, caller, redis_url, has_store
):
    team = caller(pair[0], store=redis.Redis.from_url(redis_url) if has_store else None)
    back = team.guard.agent(lambda: current().task, name="back")
    with team.guard.request(WORDS):
        response = team.client.post("/agents/wordy", json="go")
        assert back() == "a long task " * 250
    assert (len(response.headers["hopguard-reply"]) <= 3000) == has_store
