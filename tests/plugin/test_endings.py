"""Corrections, last answers, tool loops and budgets, as `chains` holds and draws them."""

import pytest

from hopguard import Budget, Guard, ToolLoopDetected
from hopguard.adapters import Run
from tests.chains.shop import shop

SORRY = {"fallback_message": "Sorry."}


def ask(text, **options):
    return shop(**{"max_tool_repeats": 2, "max_hops": 2, **options})[1](text)


def test_healthy_work_is_counted_and_drawn_plainly(chains):
    assert ask("1 2 3", corrections=2, **SORRY) == "Done."
    chain = chains.last
    chain.assert_no_violations()
    assert (chain.model_calls, chain.tool_calls, chain.tokens) == (3, 3, 300)
    assert (chain.corrections, chain.answered) == ([], False)
    assert "used" not in chain.draw()


def test_a_corrected_step_is_no_hop_and_no_stop(chains):
    assert ask("?nobody ?helper", corrections=1) == "Done."
    chain = chains.last
    assert chain.corrections == [chain.assert_corrected("unknown_receiver")]
    assert (chain.path, chain.handoffs) == (("front", "helper"), [("front", "helper")])
    assert "front > helper  finished after 1 hop\n" in chain.draw()
    assert "nobody  hop 1  CORRECTED unknown_receiver" in chain.draw()


def test_a_loop_that_ignores_its_correction_ends_in_the_last_answer(chains):
    assert ask("1 1 1 1 1", corrections=1, **SORRY) == "Sorry."
    chain = chains.last
    stop = chain.assert_last_answer(ToolLoopDetected)
    assert stop is chain.assert_violation("tool_loop", tool="search", outcome="fallback")
    assert stop is not chain.assert_corrected()
    assert (chain.tools, chain.blocked, chain.answered) == (["search"] * 2, [], True)
    assert chain.draw().splitlines() == [
        "shop: front  stopped with a last answer after 0 hops",
        "├── front",
        "│   ├── calls search  x2",
        "│   ├── calls search  CORRECTED tool_loop",
        "│   └── calls search  REFUSED tool_loop",
        "└── used 4 model calls, 2 tool calls, 400 tokens",
    ]


def test_a_correction_that_reached_no_model_is_drawn_as_the_stop_that_it_became(chains):
    ask("?nobody!", corrections=1)
    assert chains.last.corrections == []
    assert "stopped after 0 hops  REFUSED unknown_receiver" in chains.last.draw()


def test_the_fallback_agent_is_no_last_answer(chains):
    assert ask(">back", fallback="human") == "I'll take this."
    assert not chains.last.answered
    assert "finished" in chains.last.draw()


def test_an_observed_run_that_guard_run_cut_off_did_not_finish(chains):
    assert ask(">back", mode="observe", **SORRY) == "Sorry."
    assert chains.last.assert_last_answer("hop_limit").outcome == "observed"
    assert "stopped with a last answer" in chains.last.draw()


def test_two_observed_rules_are_both_drawn(chains):
    ask("1 1 1 2 3", mode="observe", budget=Budget(tokens=450))
    assert chains.last.tools == ["search"] * 5
    assert all(f"OBSERVED {rule}" in chains.last.draw() for rule in ("tool_loop", "budget"))


def test_an_agent_that_is_refused_a_model_call_had_started(chains):
    run = Run(Guard(max_hops=3, budget=Budget(model_calls=1)), "Hello.")

    def app():
        agent = run.start_agent("a")
        while True:
            agent.read([{"role": "user", "content": "Hello."}])

    with pytest.raises(RuntimeError):
        run.call(app)
    assert "a  makes a call  REFUSED budget" in chains.last.draw()


def test_a_bounce_ends_in_the_last_answer(chains, faults):
    faults.bounce_back(by="human")
    assert ask(">human", corrections=2, **SORRY) == "Sorry."
    chains.last.assert_last_answer("hop_limit")


@pytest.mark.parametrize(
    ("options", "method", "arguments", "message"),
    [
        ({}, "assert_corrected", [], r"Expected a violation \(corrected\), but .*\(stopped\)"),
        ({}, "assert_last_answer", [], "none was given. Violations: budget from front"),
        (SORRY, "assert_last_answer", ["tool_loop"], "after tool_loop, but it followed budget"),
        ({}, "assert_ran", ["search"], "but it was refused for budget"),
        ({}, "assert_blocked", ["search"], "refused for budget: use assert_violation"),
        ({"corrections": 1}, "assert_no_violations", [], r"calling search \(corrected\)"),
    ],
)
def test_assertions_that_fail(chains, options, method, arguments, message):
    ask("1", budget=Budget(tool_calls=0), **options)
    with pytest.raises(AssertionError, match=message):
        getattr(chains.last, method)(*arguments)
