"""What the receiver really gets."""

import json

import pytest

from hopguard import ConfigurationError, Guard, Handoff, RequestAltered, current
from tests.guard.receiving import BLOCK, received, user
from tests.watching import RULES, TEXT, relay


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("one order", f"before\n\n{TEXT}\n\n{BLOCK}\n\none order"),
        ("", f"before\n\n{TEXT}\n\n{BLOCK}"),
        (TEXT, f"before\n\n{TEXT}\n\n{BLOCK}"),
        (f"{TEXT}\nand soon", f"before\n\n{TEXT}\n\n{BLOCK}\n\nand soon"),
        ("before\n\ntask", f"before\n\n{TEXT}\n\n{BLOCK}\n\ntask"),
        (f"{TEXT} And soon.", f"before\n\n{BLOCK}\n\n{TEXT} And soon."),
        (f"He said: {TEXT}", f"before\n\n{BLOCK}\n\nHe said: {TEXT}"),
        (f"{TEXT} or before, {BLOCK}", f"{TEXT} or before, {BLOCK}"),
    ],
)
def test_what_is_missing_goes_in_order_ahead_of_the_task(prompt, expected):
    assert received(prompt, earlier=["before"], rules=RULES) == expected


@pytest.mark.parametrize(
    ("text", "prompt", "present"),
    [
        ("yes", "yesterday", False),
        ("yes", "two eyes", False),
        ("yes", "yesterday he said yes.", True),
        ("yes", "'yes'", True),
        ("yes", "he said 'yes' twice", True),
        ("yes", "yesterday, yes, yesterday", True),
        ("top", "Now\nstop", False),
        ("कर", "करो", False),
        ("refund", "refund\U00017000", False),  # a letter that has no name in Unicode
        ("yes", "yes_no", False),
        ("yes", "YES", False),
        ("I can", "I can't", False),
        ("t go", "can\u2019t go", False),
        ("pay 10", "pay 10.50", False),
        ("000 now", "1,000 now", False),
        ("pay 10", "pay 10. Thanks", True),
        ("stop", "stop,go", True),
        ("cafe", "cafe\u0301", False),
        ("Do it.", "Do it.Then stop", True),
        ("要", "不要", False),
        ("不要退", "我不要退款", False),
        ("退还订单", "用户说退还订单谢谢", True),
        ("refund", "用户说refund谢谢", True),
        ("a b", "a  b", False),
    ],
)
def test_verbatim_means_whole_words(text, prompt, present):
    assert received(prompt, text) == (prompt if present else f"{text}\n\n{prompt}")


def test_a_request_that_overlaps_itself_is_still_found_quickly():
    text = "a" * 400_000
    restored = received("a" * 900_000, text)
    assert restored.startswith(text + "\n") and received(restored, text) is restored


def test_the_first_agent_is_left_alone_on_every_step():
    guard = Guard(max_hops=1, constraints=RULES, verbatim="require")
    first = guard.agent(lambda task: task, name="first")
    with guard.request(TEXT):
        assert [first("x"), first("y")] == ["x", "y"]


@pytest.mark.parametrize("start", ["go", [user("go")]])
def test_fifty_hops_leave_one_copy(start):
    guard = Guard(max_hops=50, constraints=RULES)
    agents = [guard.agent(lambda task: task, name=name) for name in "ab"]
    with guard.request(TEXT, earlier=["before"]) as request:
        prompt = start
        for hop in range(51):
            prompt = agents[hop % 2](f"Please: {prompt}" if isinstance(prompt, str) else prompt)
            if hop == 20:
                request.add_constraint({"id": "C4", "description": "No\njokes."})
    for piece in ("before", TEXT, "- C1:", "- C4: No jokes."):
        assert json.dumps(prompt).count(piece) == 1


def test_text_never_becomes_a_constraint():
    guard = Guard(max_hops=1)
    a, b = relay(guard, "a"), relay(guard, "b")
    delete = guard.tool(lambda: "ran", name="delete_records")
    with guard.request(BLOCK):
        a()
        assert b(BLOCK, then=lambda: (current().constraints, delete())) == ((), "ran")


def test_a_softened_line_does_not_count():
    softened = BLOCK.replace("Never call delete", "Rarely call delete")
    assert "- C1: Never call delete_records." in received(f"{TEXT}\n{softened}", rules=RULES)


def test_require_refuses_a_prompt_without_the_words_and_still_adds_the_rest():
    with pytest.raises(RequestAltered, match="'b' got from 'a'") as caught:
        received("one order", earlier=["one order"], verbatim="require")
    assert (caught.value.hop, caught.value.path) == (1, ("a", "b"))
    assert (caught.value.sender, caught.value.receiver) == ("a", "b")
    with pytest.raises(RequestAltered):
        received(None, verbatim="require")
    whole = received(TEXT, earlier=["before"], rules=RULES, verbatim="require")
    assert whole == f"before\n\n{TEXT}\n\n{BLOCK}"
    assert received("x", text=" ", verbatim="require") == "x"


def test_require_needs_a_prompt_parameter():
    with pytest.raises(ConfigurationError, match="prompt="):
        Guard(max_hops=1, verbatim="require").agent(lambda question: None, name="a")


@pytest.mark.parametrize(
    ("options", "prompt"),
    [
        ({"verbatim": "off"}, "T-17"),
        ({"mode": "observe"}, "x"),
        ({}, 17),
        ({}, ["T-17"]),
        ({}, None),
    ],
)
def test_some_prompts_are_never_changed(options, prompt):
    assert received(prompt, rules=RULES, **options) is prompt


def test_the_prompt_is_found_by_position_keyword_default_or_name():
    guard = Guard(max_hops=9)
    calls = [
        lambda: guard.agent(lambda n, prompt: prompt, name="a")(1, "x"),
        lambda: guard.agent(lambda n, *, task: task, name="b")(1, task="x"),
        lambda: guard.agent(lambda n, task="x": task, name="c")(1),
        lambda: guard.agent(lambda task, ask: ask, name="d", prompt="ask")("T-1", "x"),
        lambda: guard.agent(lambda **kw: kw["ask"], name="e", prompt="ask")(ask="x"),
    ]
    with guard.request(TEXT):
        relay(guard, "first")()
        assert [call() for call in calls] == [f"{TEXT}\n\nx"] * 5
        assert guard.agent(lambda question: question, name="f")("x") == "x"


def test_the_brief_has_the_words_then_the_constraints_then_the_task():
    guard = Guard(max_hops=3, constraints=RULES)
    a, b = relay(guard, "a"), relay(guard, "b")
    expected = f"before\n\n{TEXT}\n\n{BLOCK}\n\none order"
    with guard.request(TEXT, earlier=["before"]):
        a(then=Handoff("b", task="one order"))
        assert b(then=current).brief() == expected
        b(then=Handoff("a", task=expected))
        assert a(then=current).brief() == expected


def test_the_words_are_found_after_any_number_of_near_misses():
    for misses in range(100):
        prompt = "yess " * misses + "yes"
        assert received(prompt, "yes") is prompt
