"""``inherit_tools``."""

import pytest

from hopguard import Guard, Handoff, ToolBlocked
from tests.guard.styles import every_style, tools
from tests.watching import TEXT, relay, relays


@every_style
def test_a_delegate_has_only_what_all_of_its_callers_have(style):
    guard = Guard(max_hops=3, inherit_tools=True)
    ran, read, write = tools(guard, "read_file", "write_file", style=style)
    boss, worker = relay(guard, "boss", tools=["read_*"]), relay(guard, "worker", tools=["*_file"])
    middle = relay(guard, "middle")
    with guard.request(TEXT):
        boss(then=lambda: middle(then=lambda: worker(then=read)))
        with pytest.raises(ToolBlocked, match="inherit_tools") as caught:
            boss(then=lambda: middle(then=lambda: worker(then=write)))
    assert (caught.value.rule, ran) == ("tool_not_allowed", ["read_file"])


def test_a_transfer_inherits_nothing_from_its_sender_and_all_from_their_caller():
    guard = Guard(max_hops=3, inherit_tools=True)
    _, write = tools(guard, "write")
    boss, (a, b) = relay(guard, "boss", tools=[]), relays(guard, "ab")
    with guard.request(TEXT):
        boss(then=Handoff("a")), a(then=write)
    with pytest.raises(ToolBlocked), guard.request(TEXT):
        boss(then=lambda: (a(then=Handoff("b")), b(then=write)))


@pytest.mark.parametrize(
    ("options", "seen"), [({}, []), ({"inherit_tools": True, "mode": "observe"}, ["observed"])]
)
def test_off_or_observed_the_delegate_keeps_its_tools(options, seen):
    guard = Guard(max_hops=3, **options)
    ran, write = tools(guard, "write")
    with guard.request(TEXT) as request:
        relay(guard, "boss", tools=[])(then=lambda: relay(guard, "worker")(then=write))
    assert (ran, [v.outcome for v in request.violations]) == (["write"], seen)
