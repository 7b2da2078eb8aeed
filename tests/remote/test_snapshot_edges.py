"""The less common things that a snapshot must keep, with both guards in this process."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from hopguard import (
    ConfigurationError,
    Handoff,
    HandoffRefused,
    HopLimitExceeded,
    PingPongDetected,
    UnknownReceiver,
    Violation,
    current,
)
from tests.remote.team import make_guard
from tests.watching import TEXT, relays


def paused(script, **options):
    """Run ``script(a, b)`` and return the snapshot that it leaves."""
    guard = make_guard(**options)
    with suppress(Violation), guard.request(TEXT) as request:
        script(*relays(guard, "ab"))
    return request.snapshot()


def resumed(token, script, declared=(), **options):
    guard = make_guard(**options)
    for name in declared:
        guard.declare(name, **declared[name])
    with guard.resume(token):
        return script(*relays(guard, "ab"))


def test_a_trip_is_raised_again_with_all_its_facts(telemetry):
    handoff = Handoff("nobody", "a refund")
    token = paused(lambda a, b: (a(), b(then=handoff)), tracer_provider=telemetry.tracers)
    with pytest.raises(UnknownReceiver, match="a refund") as caught:
        resumed(token, lambda a, b: None)
    error = caught.value
    assert (error.sender, error.receiver, error.hop) == ("b", "nobody", 2)
    assert error.path == ("a", "b", "nobody")
    assert error.trace_id == f"{telemetry.spans[0].context.trace_id:032x}"


def test_a_trip_of_a_kind_that_this_release_lacks_is_still_a_violation(monkeypatch):
    token = paused(lambda a, b: a(then=Handoff("nobody")))
    monkeypatch.delattr("hopguard.core.errors.UnknownReceiver")
    with pytest.raises(Violation) as caught:
        resumed(token, lambda a, b: None)
    assert (type(caught.value), caught.value.rule) == (Violation, "unknown_receiver")


@pytest.mark.parametrize(("context", "kept"), [({"n": [1]}, {"n": [1]}), ({"db": object()}, {})])
def test_the_last_agent_runs_again_with_what_it_was_told(context, kept):
    token = paused(lambda a, b: (a(then=Handoff("b", "why", "what", context)), b()))
    package = resumed(token, lambda a, b: b(then=current))
    assert (package.sender, package.reason, package.task) == ("a", "why", "what")
    assert package.context == kept


def test_a_key_that_json_would_change_is_refused_inside_a_list_too():
    with pytest.raises(ConfigurationError, match="must be JSON"):
        paused(lambda a, b: a(then=Handoff("b", context={"rows": [{1: 2}]})))


def test_each_waiting_handoff_keeps_its_own_sender():
    def script(a, b):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(b, then=Handoff("b", task="from b")).result()
        a(then=Handoff("b", task="from a"))

    for name in "ab":
        package = resumed(paused(script), lambda a, b, n=name: b(f"from {n}", then=current))
        assert (package.sender, package.task) == (name, f"from {name}")


def test_a_handoff_that_may_have_been_swapped_is_still_no_guess():
    def script(a, b):
        a(then=Handoff("b", context={"n": 1})), a(then=Handoff("b", context={"n": 2})), b()

    assert resumed(paused(script), lambda a, b: b(then=current)).context == {}


def test_a_waiting_handoff_with_no_receiver_may_be_a_repeat():
    def saying(task):
        def script(a, b):
            a(then=Handoff(task="same")), b(), a(then=Handoff(task=task))

        return paused(script, max_repeats=1)

    assert resumed(saying("new"), lambda a, b: b(then=current)).task == "new"
    with pytest.raises(PingPongDetected):
        resumed(saying("same"), lambda a, b: b())


@pytest.mark.parametrize("limit", ["max_hops", "max_total_hops"])
@pytest.mark.parametrize("receiver", ["a", "b"])
def test_a_waiting_handoff_may_reach_this_sides_limit_but_not_pass_it(limit, receiver):
    token = paused(lambda a, b: a(then=Handoff(receiver)))

    def take(a, b):
        return {"a": a, "b": b}[receiver](then=current)

    assert resumed(token, take, **{limit: 1}).hop == 1
    with pytest.raises(HopLimitExceeded, match=f"from 'a' .* {limit}=0") as caught:
        resumed(token, take, **{limit: 0})
    assert (caught.value.path, caught.value.ping_pong) == (("a", receiver), receiver == "a")


def test_a_waiting_handoff_meets_this_sides_routes_for_its_sender():
    token = paused(lambda a, b: a(then=Handoff("b")))
    with pytest.raises(HandoffRefused):
        resumed(token, lambda a, b: b(), declared={"a": {"hands_to": []}})
