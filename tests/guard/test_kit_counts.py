"""What the kit counts, and what it doesn't, of the events that only some frameworks have."""

from contextlib import contextmanager, suppress

import pytest

from hopguard import Budget, BudgetExceeded, Guard, ToolLoopDetected, Violation
from hopguard.adapters import Run
from hopguard.adapters.formats import OPENAI_CHAT
from tests.watching import TEXT


@contextmanager
def clerk(**options):
    run = Run(Guard(max_hops=3, **options), TEXT)
    run.open()
    try:
        yield run.start_agent("clerk")
    finally:
        with suppress(Violation):
            run.close()


def call(agent, arguments):
    agent.before_model([], OPENAI_CHAT)
    agent.call_tool("look", arguments).end()


def test_calls_whose_arguments_are_not_known_are_no_loop():
    with clerk(max_tool_repeats=1) as agent:
        call(agent, None), call(agent, None), call(agent, {})
        with pytest.raises(ToolLoopDetected):
            call(agent, {})


def test_a_turn_that_no_model_made_spends_no_call_and_hides_no_loop():
    options = {"max_tool_repeats": 2, "budget": Budget(model_calls=0)}
    with clerk(**options) as agent, pytest.raises(ToolLoopDetected):
        for _ in range(3):
            agent.skip_model()
            agent.call_tool("look", {}).end()


def test_a_spent_budget_refuses_the_handoff_and_not_only_its_receiver():
    with clerk(budget=Budget(tokens=5)) as agent, pytest.raises(BudgetExceeded):
        agent.after_model("", [], 10)
        agent.hand_off("billing", reachable=["billing"], picked=True)


def test_the_last_text_may_be_given_after_the_response():
    with clerk(budget=Budget(tool_calls=0)) as agent:
        agent.answered("Card ****.")
        with pytest.raises(BudgetExceeded) as caught:
            call(agent, {})
    assert caught.value.partial == "Card ****."


def test_a_second_part_of_a_response_need_not_add_tokens(caplog):
    with clerk(budget=Budget(tokens=100)) as agent:
        agent.before_model([], OPENAI_CHAT)
        agent.after_model("", [], 10), agent.after_model("", ["look"], 0)
    assert not caplog.records


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (False, False)),
        ({"corrections": 1}, (True, True)),
        ({"fallback_message": "Sorry."}, (True, False)),
        ({"corrections": 1, "mode": "observe"}, (False, False)),
    ],
)
def test_a_run_says_how_it_can_recover(options, expected):
    with clerk(**options) as agent:
        assert (agent.run.recovers, agent.run.can_correct) == expected


def test_a_call_that_pauses_and_starts_over_counts_once():
    with clerk(max_tool_repeats=1, budget=Budget(tool_calls=2)) as agent:
        for paused in (True, True, True, False):
            agent.skip_model()
            tool = agent.call_tool("look", {})
            tool.paused = paused
            tool.end()
        with pytest.raises(ToolLoopDetected):
            call(agent, {})


def test_a_checked_handoff_is_refused_or_else_not_counted():
    with clerk(max_total_hops=1, corrections=1) as agent:
        for _ in range(3):
            agent.check_hand_off("billing", reachable=["billing"])
        with pytest.raises(Violation) as caught:
            agent.check_hand_off("biling", reachable=["billing"])
        assert agent.run.corrections == [caught.value]
        assert agent.run.start_agent("billing", after=agent).package.hop == 1


@pytest.mark.parametrize(
    ("receivers", "told"), [((), "Go on without that"), (["orders"], "You may hand to orders")]
)
def test_a_refused_start_says_only_what_is_known_of_the_other_receivers(receivers, told):
    with clerk(corrections=1) as agent, pytest.raises(Violation, match=told):
        agent.run.guard.declare("billing", accepts="none")
        agent.run.start_agent("billing", under=agent, receivers=receivers, picked=True)
