"""Conditions that ask who makes a call, or that name another tool."""

import pytest

from hopguard import Constraint, Guard, ToolBlocked
from tests.watching import TEXT, relay


def test_a_condition_sees_the_agent_whose_pick_the_loop_runs():
    guard = Guard(max_hops=3, constraints=[Constraint("C1", "refund", when="agent == 'faq'")])
    refund = guard.tool(lambda: "refunded", name="refund")
    with guard.request(TEXT):
        relay(guard, "faq")(then={"name": "refund"})
        with pytest.raises(ToolBlocked):
            refund()
        relay(guard, "billing")(then={"name": "refund"})
        assert refund() == "refunded"


@pytest.mark.parametrize(("tool", "warns"), [("fetch_urls", True), ("fetch_url", False)])
def test_a_near_miss_in_a_list_of_tools_is_named(tool, warns, caplog):
    rule = Constraint("M1", "send_email", when="'fetch_url' in started")
    Guard(max_hops=3, constraints=[rule]).tool(lambda: None, name=tool)
    assert ("M1 names 'fetch_url'" in caplog.text) == warns
