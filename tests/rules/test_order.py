"""Conditions on ``ran`` and ``started``."""

import asyncio
from contextlib import suppress

import pytest

from hopguard import Guard, ToolBlocked
from hopguard.adapters import Run
from hopguard.adapters.formats import OPENAI_CHAT
from hopguard.core import gate
from tests.guard.styles import every_style, finished, tools
from tests.watching import TEXT, relays

NOT_BEFORE = {"id": "ID", "forbids": "refund", "when": "!('verify' in ran)"}
NOT_AFTER = {"id": "LEAK", "forbids": "mail", "when": "'fetch' in started"}


@pytest.fixture
def guard():
    return Guard(max_hops=3, constraints=[NOT_BEFORE, NOT_AFTER])


def is_blocked(tool):
    with suppress(ToolBlocked):
        finished(tool())
        return False
    return True


@every_style
def test_a_refund_waits_for_a_check_that_succeeded_in_this_request(guard, style):
    _, verify, refund = tools(guard, "verify", "refund", style=style)
    a, b = relays(guard, "ab")
    for _ in range(2):
        with guard.request(TEXT):
            assert is_blocked(refund)
            with pytest.raises(OSError):
                verify("fail")
            assert is_blocked(refund)
            a(then=verify), b(then=refund)


@every_style
def test_no_mail_follows_a_fetch_even_one_that_failed(guard, style):
    _, fetch, mail = tools(guard, "fetch", "mail", style=style)
    for _ in range(2):
        with guard.request(TEXT):
            mail()
            with pytest.raises(OSError):
                fetch("fail")
            assert is_blocked(mail)


def test_a_blocked_tool_has_not_started(guard):
    _, fetch, mail = tools(guard, "fetch", "mail")
    with guard.request(TEXT, constraints=[{"id": "NO", "forbids": "fetch"}]):
        assert is_blocked(fetch) and not is_blocked(mail)


def test_a_tool_that_is_still_running_has_started_and_has_not_run(guard):
    _, refund, mail = tools(guard, "refund", "mail")

    async def slow():
        await asyncio.sleep(0)

    async def look():
        return is_blocked(refund), is_blocked(mail)

    async def main():
        verify, fetch = (guard.tool(slow, name=name) for name in ("verify", "fetch"))
        async with guard.request(TEXT):
            return (await asyncio.gather(verify(), fetch(), look()))[-1], await look()

    assert asyncio.run(main()) == ((True, True), (False, True))


def test_a_stream_has_run_only_once_it_is_read_to_its_end(guard):
    _, refund = tools(guard, "refund")
    verify = guard.tool(lambda: (step for step in "ab"), name="verify")
    with guard.request(TEXT):
        next(dropped := verify()), dropped.close()
        assert is_blocked(refund)
        list(verify()), refund()


def test_a_constraint_that_is_added_later_sees_the_earlier_calls():
    guard = Guard(max_hops=1)
    _, fetch, mail = tools(guard, "fetch", "mail")
    with guard.request(TEXT) as request:
        fetch(), request.add_constraint(NOT_AFTER)
        assert is_blocked(mail)


def test_of_two_calls_side_by_side_only_one_is_the_first():
    once = {"id": "ONCE", "forbids": "pay", "when": "'pay' in started"}
    guard = Guard(max_hops=1, constraints=[once])
    ran, pay = tools(guard, "pay")

    async def main():
        async with guard.request(TEXT):
            await asyncio.gather(*(asyncio.to_thread(is_blocked, pay) for _ in range(8)))

    asyncio.run(main())
    assert ran == ["pay"]


def test_a_tool_that_starts_while_the_condition_is_read_still_counts(guard, monkeypatch):
    """A model asks for both in one turn, and the framework gives each call a thread."""
    run, holds = Run(guard, TEXT), gate.holds

    def body():
        agent = run.start_agent("clerk")
        agent.before_model([], OPENAI_CHAT)
        agent.after_model("", ["fetch", "mail"], None)

        def as_fetch_starts(condition, variables):
            agent.call_tool("fetch", {}).end()
            return holds(condition, variables)

        monkeypatch.setattr(gate, "holds", as_fetch_starts)
        with pytest.raises(ToolBlocked, match="LEAK"):
            agent.call_tool("mail", {})

    run.call(body)
