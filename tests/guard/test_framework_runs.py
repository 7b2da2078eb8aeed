"""What a framework's agents are told and charged, through `hopguard.adapters` alone."""

from contextlib import contextmanager

import pytest

from hopguard import Guard, Handoff, ToolBlocked, UnknownReceiver, current, filters
from hopguard.adapters import Run
from tests.guard.receiving import user
from tests.watching import TEXT, relay


@contextmanager
def running(guard, text=TEXT, **options):
    with guard.request(text) as request:
        run = Run(guard, text, **options)
        run.open()
        try:
            yield run, request
        finally:
            run.close()


def test_each_agent_gets_its_task_and_a_step_back_names_who_returned(telemetry):
    with running(telemetry.guard()) as (run, _):
        first = run.start_agent("a", task="plan")
        second = run.start_agent("b", after=first, task="do")
        back = run.start_agent("a", after=second, fixed=True)
        assert (first.package.task, second.package.task, back.package.sender) == ("plan", "do", "b")
    assert telemetry.names.count("invoke_agent a") == 2


def test_an_agent_takes_no_handoff_from_one_that_it_does_not_follow():
    with running(Guard(max_hops=1)) as (run, _):
        a, b = run.start_agent("a"), run.start_agent("b")
        a.hand_off("c", reachable=["c"], task="from a")
        package = run.start_agent("c", after=b).package
    assert (package.sender, package.task) == ("b", "")


def test_a_transfer_inside_a_delegation_is_counted_once():
    with running(Guard(max_hops=2)) as (run, request):
        b = run.start_agent("b", under=run.start_agent("a"))
        b.hand_off("c", reachable=["c"], task="yours")
        assert run.start_agent("c", after=b).package.task == "yours"
    assert request.hops == 2


def test_a_handoff_with_no_receiver_may_go_to_a_frameworks_agent():
    guard = Guard(max_hops=1)
    with guard.request(TEXT):
        relay(guard, "a")(then=Handoff(task="yours"))
        run = Run(guard, TEXT)
        assert run.call(lambda: run.start_agent("undeclared").package.task) == "yours"


def test_the_closest_name_is_one_that_the_framework_can_reach():
    with (
        pytest.raises(UnknownReceiver, match="mean 'billing'"),
        running(Guard(max_hops=1)) as (run, _),
    ):
        run.start_agent("a").hand_off("biling", reachable=["billing"])


def test_a_declared_filter_leaves_alone_what_the_agent_has_added_since():
    guard, chat = Guard(max_hops=1), [user("old"), user(TEXT)]
    guard.declare("b", history=filters.keep_last(1))
    with running(guard) as (run, _):
        b = run.start_agent("b", after=run.start_agent("a"))
        assert b.read(chat) == [user(TEXT)]
        assert b.read([*chat, user("x"), user("y")]) == [user(TEXT), user("x"), user("y")]


def test_in_a_run_with_no_text_the_first_agents_request_stands_for_it():
    guard = Guard(max_hops=2, agents=["c"])
    told = []

    @guard.agent
    def b(task):
        told.extend([task, current().request])
        return Handoff("c", request=TEXT)

    with running(guard, "") as (run, request), run.start_agent("a", request=TEXT).inside():
        b("one order")
    assert (told, request.violations) == ([f"{TEXT}\n\none order", TEXT], ())


def test_with_no_text_and_no_agent_an_approver_is_shown_no_request():
    asked = []
    rule = {"id": "C1", "forbids": "pay", "unless_approved": True}
    guard = Guard(max_hops=1, constraints=[rule], approver=asked.append)
    with guard.request(""), pytest.raises(ToolBlocked):
        guard.tool(lambda: None, name="pay")()
    assert [question.request for question in asked] == [""]


def test_after_a_pause_fixed_steps_are_still_free_and_an_entry_is_not(telemetry):
    guard = telemetry.guard(max_hops=2)
    with running(guard) as (run, _):
        run.start_agent("c", after=run.start_agent("b", after=run.start_agent("a")), fixed=True)
        run.pause("key")
    with running(guard, resume="key") as (run, request):
        resumed = run.start_agent("c")
        run.start_agent("other")
        assert run.start_agent("d", after=resumed).package.path == tuple("abcd")
    assert request.hops == 4
    assert telemetry.spans[-1].attributes["hopguard.depth"] == 2


def test_a_delegate_may_start_after_its_caller_has_ended():
    with running(Guard(max_hops=1)) as (run, _):
        caller = run.start_agent("a")
        caller.end()
        assert run.start_agent("b", under=caller).package.path == ("a", "b")
