"""What a call takes along and what its reply brings back, with both guards in this process."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context

import pytest
from fastapi.responses import JSONResponse
from fastapi.testclient import TestClient

import hopguard
from hopguard import (
    Handoff,
    HandoffRefused,
    PingPongDetected,
    ToolBlocked,
    UnknownReceiver,
    Violation,
    current,
)
from hopguard.adapters import Run
from tests.remote.team import make_guard
from tests.watching import TEXT, relay, relays

TOO_BIG_FOR_A_HEADER = random.Random(0).randbytes(20_000).hex()


class Side:
    def __init__(self, **options):
        self.guard = make_guard(**options)
        self.a, self.b, self.c = relays(self.guard, "abc")
        self.look = self.guard.tool(lambda: "seen", name="look")


class Service(Side):
    """Calling it runs a function in its endpoint, on behalf of the ``caller``'s request."""

    def __init__(self, caller):
        super().__init__()
        self.client = TestClient(hopguard.instrument(self.endpoint, self.guard))
        hopguard.instrument(self.client, caller, hosts=["testserver"])

    async def endpoint(self, scope, receive, send):
        self.result = self.job()
        await JSONResponse(None)(scope, receive, send)

    def __call__(self, job, *args, **kwargs):
        self.job = lambda: job(*args, **kwargs)
        self.client.post("/").raise_for_status()
        return self.result


def sides(**options):
    near = Side(**options)
    return near, Service(near.guard)


def in_a_pool(job, *args, **kwargs):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(job, *args, **kwargs).result()


def directly(job, *args, **kwargs):
    return job(*args, **kwargs)


def test_each_call_adds_its_own_hops_to_the_total():
    near, far = sides()
    with near.guard.request(TEXT) as request:
        near.a(then=lambda: [far(far.b) for _ in range(3)])
    assert request.hops == 3


def test_the_endpoint_is_no_agent_and_its_first_agent_is_a_receiver():
    near, far = sides()
    echo = far.guard.agent(lambda task: task, name="echo")
    with near.guard.request(TEXT):
        assert far(echo, "go") == f"{TEXT}\n\ngo"
        assert near.a(then=lambda: far(current)) is None


@pytest.mark.parametrize("receiver", ["b", None])
@pytest.mark.parametrize("in_an_agent", [False, True])
def test_a_handoff_that_is_taken_over_there_waits_here_no_longer(receiver, in_an_agent):
    near, far = sides()

    def loop():
        near.a(then=Handoff(receiver, "why", "what", {"n": 1}))
        there = far(far.b, then=current)
        assert (there.reason, there.task, there.context) == ("why", "what", {"n": 1})
        near.c()
        assert near.b(then=current).context == {}

    with near.guard.request(TEXT):
        relay(near.guard, "boss")(then=loop) if in_an_agent else loop()


def test_a_handoff_that_is_not_taken_over_there_still_waits_here_once():
    near, far = sides()
    with near.guard.request(TEXT):
        near.a(then=Handoff("b", context={"n": 1}))
        far(far.look)
        assert near.b(then=current).context == {"n": 1}
        near.c()
        assert near.b(then=current).context == {}


def test_a_call_that_starts_no_agent_leaves_the_last_one_what_it_was_told():
    near, far = sides()
    with near.guard.request(TEXT):
        near.a(then=Handoff("b", task="yours")), near.b()
        far(far.look)
        assert near.b(then=current).task == "yours"


def test_a_handoff_may_be_taken_here_while_the_call_is_under_way():
    near, far = sides()
    with near.guard.request(TEXT) as request:
        near.a(then=Handoff(task="yours"))
        here = copy_context()
        taken = far(lambda: [here.run(near.b, then=current), far.c(then=current)])
    assert [package.task for package in taken] == ["yours", "yours"]
    assert request.path == ("a", "b")  # the first of two that are as long


def test_only_the_last_agents_handoff_goes_along():
    near, far = sides()
    with near.guard.request(TEXT):
        near.a(then=Handoff("b", context={"not JSON": object}))
        near.a(then=Handoff("b", context={"n": 2}))
        assert far(far.b, then=current).context == {"n": 2}
        assert near.b(then=current).context == {"not JSON": object}


def test_a_handoff_made_over_there_finds_its_receiver_here_or_in_the_next_call():
    near, far = sides()
    with near.guard.request(TEXT) as request:
        far(far.a, then=Handoff("b", task="one"))
        assert near.b(then=current).task == "one"
        far(far.a, then=Handoff("b", task="two"))
        assert far(far.b, then=current).task == "two"
    assert request.hops == 3


def test_what_an_agent_was_told_weighs_on_neither_the_call_nor_the_reply():
    near, far = sides()
    told = Handoff("b", task=TOO_BIG_FOR_A_HEADER)
    with near.guard.request(TEXT) as request:
        near.a(then=told)
        near.b(then=lambda: far(far.c))
        far(lambda: (far.a(then=told), far.b()))
    assert request.hops == 4


def test_a_request_that_stands_for_the_users_words_goes_along():
    near, far = sides()
    run = Run(near.guard, "")

    def app():
        with run.start_agent("a", request=TEXT).inside():
            return far(far.b, then=current).request

    assert run.call(app) == TEXT


@pytest.mark.parametrize(
    ("declared", "own"),
    [
        (["b1"], None),
        (None, ["b1"]),
        (["b*"], ["b1", "c1"]),
        (["b1", "c1"], ["b*"]),
    ],
)
@pytest.mark.parametrize("option", ["tools", "hands_to"])
def test_over_there_a_caller_may_do_what_both_its_lists_allow(option, declared, own):
    near, far = sides(agents=["served"])
    near.guard.declare("served", **{option: declared})
    serve = near.guard.agent(lambda name, job: far(job), name_from="name", **{option: own})
    decorate = far.guard.tool if option == "tools" else far.guard.agent

    def allowed(name):
        with suppress(ToolBlocked, HandoffRefused), near.guard.request(TEXT):
            return serve("served", decorate(lambda: True, name=name))

    assert list(filter(allowed, ["b1", "b2", "c1"])) == ["b1"]


def test_the_fallback_cannot_hand_off_over_there_either():
    near, far = sides(max_hops=0, max_total_hops=9, fallback="human")
    near.guard.agent(lambda task: Handoff("a"), name="first")
    near.guard.agent(lambda task: far(far.b), name="human")
    with pytest.raises(HandoffRefused):
        near.guard.run("first", TEXT)


@pytest.mark.parametrize("reason", ["a refund", TOO_BIG_FOR_A_HEADER], ids=["short", "long"])
def test_a_far_trip_trips_the_caller_and_keeps_a_reason_that_fits(reason):
    near, far = sides()
    with pytest.raises(UnknownReceiver) as caught, near.guard.request(TEXT), suppress(Violation):
        far(far.a, then=Handoff("nobody", reason))
    assert (reason in str(caught.value)) == (reason == "a refund")


@pytest.mark.parametrize("how", [directly, in_a_pool])
class TestRepeats:
    def setup_method(self):
        self.near, self.far = sides(max_repeats=3)

    def passed(self, step):
        """Count how many of six calls of one agent get through."""
        done = 0
        with suppress(PingPongDetected), self.near.guard.request(TEXT):
            for _ in range(6):
                with suppress(ZeroDivisionError):
                    self.near.a(then=lambda: step(done))  # noqa: B023 - called at once
                done += 1
        return done

    def test_the_same_call_is_stopped_at_the_limit(self, how):
        assert self.passed(lambda n: self.far(how, self.far.b, "x")) == 3
        assert self.passed(lambda n: self.far(how, self.far.b, str(n))) == 6

    def test_a_far_tool_is_progress(self, how):
        far = self.far
        for tools in (far.look, lambda: (far.look(), in_a_pool(far.c, then=far.look))):
            assert self.passed(lambda n, t=tools: (far(how, far.b, "x"), far(how, t))) == 6

    def test_a_far_failure_may_be_tried_again(self, how):
        def fail():
            with suppress(ZeroDivisionError):
                how(self.far.b, "x")

        self.far.b = self.far.guard.agent(lambda task: 1 / 0, name="flaky")
        assert self.passed(lambda n: self.far(fail)) == 6

    def test_a_caller_that_fails_may_make_all_its_calls_again(self, how):
        near, far = self.near, self.far
        assert self.passed(lambda n: (near.c("x"), far(how, far.b, "x"), 1 / 0)) == 6

    def test_a_call_whose_caller_failed_does_not_count_later(self, how):
        assert self.passed(lambda n: (self.far(how, self.far.b, "x"), 1 / n)) == 4

    def test_a_caller_that_fails_takes_back_only_its_own_calls(self, how):
        def step(n):
            self.far(how, self.far.b, "other" if n == 2 else "x")
            return 1 / (n - 2)

        assert self.passed(step) == 4

    def test_a_loops_handoffs_are_counted_across_calls(self, how):
        near, far = self.near, self.far
        with pytest.raises(PingPongDetected), near.guard.request(TEXT) as request:
            for _ in range(6):
                far(how, far.a, then=Handoff("b")), near.b()
        assert request.hops == 6
