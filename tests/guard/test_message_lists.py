"""Restoring and filtering a prompt that is a list of chat messages."""

import copy
import pickle
from dataclasses import dataclass

import pytest

from hopguard import Guard, filters
from hopguard.adapters import user_turns
from tests.guard.receiving import BLOCK, received, user
from tests.watching import RULES, TEXT, relay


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


LEFT_OUT = user("(Part of this conversation was left out here.)")
RESPONSES = [
    {"type": "reasoning"},
    {"type": "function_call", "call_id": "3"},
    {"type": "function_call_output", "call_id": "3"},
]


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        (filters.remove_system, [ASK, CALL, RESULT, USE, USED, *RESPONSES]),
        (filters.remove_tools, [SYSTEM, ASK, {**USE, "content": USE["content"][:1]}, LEFT_OUT]),
        (filters.keep_last(6), [SYSTEM, ASK, USE, USED, *RESPONSES]),
        (filters.keep_last(4), [SYSTEM, ASK, *RESPONSES]),
        (filters.keep_last(0), [SYSTEM, ASK]),
        (lambda messages: [m for m in messages if m.get("role") != "assistant"][:4], [SYSTEM, ASK]),
    ],
)
def test_a_history_filter_runs_first_and_leaves_no_result_without_its_call(history, expected):
    given = [SYSTEM, ASK, CALL, RESULT, USE, USED, *RESPONSES]
    assert received(given, history=history) == expected
    assert received(given, history=history, mode="observe") is given


TWO_CALLS = {**CALL, "tool_calls": [{"id": "1"}, {"id": "2"}]}
SAY_1, SAY_2, OK = user("say one"), user("two, I say"), assistant("ok")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([E1, E2, TASK], [E1, E2, ASK, TASK]),
        ([SAY_1, SAY_2, TASK], [SAY_1, SAY_2, ASK, TASK]),
        ([SAY_2, SAY_1, TASK], [SAY_2, SAY_1, ASK, TASK]),
        ([SAY_2, SAY_1, SAY_2, TASK], [SAY_2, SAY_1, SAY_2, ASK, TASK]),
        ([SAY_1, SAY_1], [SAY_1, E2, ASK, SAY_1]),
        ([user("someone"), E2], [E1, user("someone"), E2, ASK]),
        ([E1, E2, 17], [E1, E2, 17, ASK]),
        # A call whose result is still to come stays last, but not one that was given up.
        ([E1, E2, CALL], [E1, E2, ASK, CALL]),
        ([E1, E2, TWO_CALLS, RESULT], [E1, E2, ASK, TWO_CALLS, RESULT]),
        ([E1, E2, CALL, OK], [E1, E2, CALL, OK, ASK]),
    ],
)
def test_the_request_goes_after_the_turns_that_came_before_it(given, expected):
    assert received(given, earlier=["one", "two"]) == expected


def test_a_lost_turn_goes_between_two_that_are_alike():
    yes = user("yes")
    assert received([yes, OK, yes], "yes", earlier=["yes", "one"]) == [yes, OK, E1, yes]


def test_constraints_go_ahead_of_a_request_that_opens_the_list():
    assert received([ASK, OK], rules=RULES) == [RULE, ASK, OK]


@pytest.mark.parametrize("key", ["content", "parts"])
def test_the_words_may_be_one_of_several_parts(key):
    given = [{"role": "user", key: [{"text": "Hello"}, {"text": TEXT}]}]
    assert received(given) is given


def test_a_users_message_sets_the_shape_where_they_differ():
    assert received([("system", "x"), TASK]) == [("system", "x"), ASK, TASK]


def test_a_class_that_takes_no_role_is_restored_in_kind():
    @dataclass
    class Human:
        content: str
        type: str = "human"

    assert received([Human("x")]) == [Human(TEXT), Human("x")]


def in_parts(key, field, **more):
    return lambda id_: {"role": "user", "parts": [{key: {field: id_, **more}}, {"image": "x"}]}


@pytest.mark.parametrize(
    ("call", "result"),
    [
        (
            lambda id_: {"type": "function_call", "call_id": id_},
            lambda id_: {"type": "function_call_output", "call_id": id_},
        ),
        (
            lambda id_: assistant([{"type": "function_call", "id": "item", "call_id": id_}]),
            lambda id_: {**RESULT, "tool_call_id": id_},
        ),
        (in_parts("function_call", "id", name="f"), in_parts("function_response", "id", name="f")),
        (in_parts("functionCall", "name"), in_parts("functionResponse", "name")),
        (in_parts("toolUse", "toolUseId", name="f"), in_parts("toolResult", "toolUseId")),
    ],
    ids=["Responses", "a part with two IDs", "Gemini by ID", "Gemini by name", "Bedrock"],
)
def test_a_result_is_kept_only_with_its_own_call(call, result):
    given = [call("1"), call("2"), result("1"), result("2")]
    assert received(given, history=filters.keep_last(3), verbatim="off") == given[1::2]


def test_the_users_turns_leave_out_tool_results_but_not_a_picture():
    picture = user([{"type": "image_url"}])
    remark = user([*USED["content"], {"type": "text", "text": "two"}])
    assert user_turns([SYSTEM, E1, OK, USE, USED, remark, picture]) == ["one", "two", ""]


def test_a_turn_that_stands_alone_is_not_looked_for_in_the_senders_task():
    task = user("one more thing")
    assert received([E1, E2, task], earlier=["one", "two", "one"]) == [E1, E2, ASK, task]
