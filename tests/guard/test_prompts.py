"""What the receiver really gets."""

import copy
import json
import pickle
from dataclasses import dataclass

import pytest

from hopguard import ConfigurationError, Guard, Handoff, RequestAltered, current, filters
from tests.watching import RULES, TEXT, relay

BLOCK = (
    "Constraints that bind every agent on this request:\n"
    "- C1: Never call delete_records. (set by ops)\n"
    "- C2: Answer in English. (set by orchestrator)\n"
    "- C3: Never call drop_*. (set by legal)"
)


def received(prompt, text=TEXT, earlier=(), rules=(), mode="enforce", **options):
    guard = Guard(max_hops=3, constraints=rules, mode=mode)
    receiver = guard.agent(lambda task: task, name="b", **options)
    with guard.request(text, earlier=earlier):
        relay(guard, "a")()
        return receiver(prompt)


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


SYSTEM = {"role": "system", "content": "Be brief."}
CALL = {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "type": "function"}]}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "rows"}
USE = {
    "role": "assistant",
    "content": [{"type": "text", "text": "Hm"}, {"type": "tool_use", "id": "2"}],
}
USED = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "2", "content": "x"}]}


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("one order", f"before\n\n{TEXT}\n\n{BLOCK}\n\none order"),
        ("", f"before\n\n{TEXT}\n\n{BLOCK}"),
        (TEXT, f"before\n\n{TEXT}\n\n{BLOCK}"),
        (f"{TEXT}\nand soon", f"before\n\n{TEXT}\n\n{BLOCK}\n\nand soon"),
        ("before\n\ntask", f"before\n\n{TEXT}\n\n{BLOCK}\n\ntask"),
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


PICTURE = {"role": "user", "content": [{"type": "image_url"}, {"type": "text", "text": TEXT}]}
E1, E2, ASK, TASK, RULE = map(user, ("one", "two", TEXT, "task", BLOCK))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([], [E1, E2, ASK, RULE]),
        ([SYSTEM, TASK], [SYSTEM, E1, E2, ASK, RULE, TASK]),
        ([E1, CALL, RESULT, TASK], [E1, CALL, RESULT, E2, ASK, RULE, TASK]),
        ([E1, USE, USED, ASK], [RULE, E1, USE, USED, E2, ASK]),
        ([E2, CALL, RESULT], [E1, E2, CALL, RESULT, ASK, RULE]),
        ([SYSTEM, E1, E2, PICTURE], [SYSTEM, RULE, E1, E2, PICTURE]),
        ([E1, E2, assistant(TEXT)], [E1, E2, assistant(TEXT), ASK, RULE]),
        ([E1, E2, ASK, assistant(BLOCK)], [RULE, E1, E2, ASK, assistant(BLOCK)]),
    ],
)
def test_a_message_list_is_restored_in_a_copy(given, expected):
    before = copy.deepcopy(given)
    assert received(given, earlier=["one", "two"], rules=RULES) == expected
    assert given == before


def test_a_turn_said_twice_keeps_both_places():
    given = [user("yes"), assistant("a"), user("yes"), assistant("b"), TASK]
    assert received(given, earlier=["yes", "yes"]) == [*given[:4], ASK, TASK]


def test_a_whole_list_is_passed_as_it_is():
    given = [{"role": "developer", "content": BLOCK}, ASK]
    assert received(given, rules=RULES) is given


@dataclass
class Said:
    role: str
    content: str


@pytest.mark.parametrize(
    "shape",
    [
        lambda role, text: (role, text),
        lambda role, text: {"role": role, "parts": [{"text": text}]},
        Said,
    ],
)
@pytest.mark.parametrize("role", ["user", "assistant"])
def test_restored_messages_take_the_shape_of_the_others(shape, role):
    assert received([shape(role, "x")]) == [shape("user", TEXT), shape(role, "x")]


def test_a_tuple_stays_a_tuple():
    assert received((TASK,)) == (ASK, TASK)


def test_appends_reach_the_callers_list_at_once_and_our_additions_do_not():
    guard, history = Guard(max_hops=3), [TASK]

    @guard.agent(history=filters.keep_last(1))
    def inner(messages):
        messages.append(assistant("4"))

    @guard.agent
    def outer(messages):
        messages.append(assistant("1"))
        assert history[-1] == assistant("1")
        messages.extend(assistant(n) for n in "2")
        messages += [assistant("3")]
        inner(messages)
        assert messages == [ASK, TASK, *map(assistant, "1234")]
        assert type(copy.deepcopy(messages)) is type(pickle.loads(pickle.dumps(messages))) is list
        del messages[1]

    with guard.request(TEXT):
        relay(guard, "first")()
        outer(history)
    assert history == [TASK, *map(assistant, "1234")]


RESPONSES = [
    {"type": "reasoning"},
    {"type": "function_call", "call_id": "3"},
    {"type": "function_call_output", "call_id": "3"},
]


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        (filters.remove_system, [ASK, CALL, RESULT, USE, USED, *RESPONSES]),
        (filters.remove_tools, [SYSTEM, ASK, {**USE, "content": USE["content"][:1]}]),
        (filters.keep_last(6), [ASK, USE, USED, *RESPONSES]),
        (filters.keep_last(4), [ASK, *RESPONSES]),
        (filters.keep_last(0), [ASK]),
        (lambda messages: [m for m in messages if m.get("role") != "assistant"][:4], [SYSTEM, ASK]),
    ],
)
def test_a_history_filter_runs_first_and_leaves_no_result_without_its_call(history, expected):
    given = [SYSTEM, ASK, CALL, RESULT, USE, USED, *RESPONSES]
    assert received(given, history=history) == expected
    assert received(given, history=history, mode="observe") is given
