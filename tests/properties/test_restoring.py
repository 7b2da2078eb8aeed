"""Whatever the user wrote and whatever the sender passes on, the receiver gets both, once."""

import copy
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

import hopguard
from hopguard import Constraint, Guard
from hopguard.filters import keep_last
from tests.watching import relay

# Every code point, lone surrogates too, and the ones that the search for whole words looks at.
anything = st.text(st.characters(exclude_categories=())) | st.text("ab1 \n\r.,'_-\u0301中\0")
words = anything.filter(str.strip)
rules = st.lists(anything, max_size=3).map(
    lambda texts: [Constraint(f"C{n}", description=text) for n, text in enumerate(texts)]
)


def pass_along(prompt, text, *, earlier=(), constraints=(), hops=1, **options):
    """Return what each receiver gets, when each passes on just what it got."""
    guard = Guard(max_hops=hops, constraints=constraints)
    team = [guard.agent(lambda prompt: prompt, name=name, **options) for name in "ab"]
    got = [prompt]
    with guard.request(text, earlier=earlier):
        relay(guard, "first")()
        for hop in range(hops):
            got.append(team[hop % 2](got[-1]))
    return got[1:]


def is_within(part, whole):
    rest = iter(whole)
    return all(item in rest for item in part)


def plain(text):
    """A copy counts whatever its outer white space and its line endings."""
    return text.strip().replace("\r\n", "\n").replace("\r", "\n")


def tagged(turns):
    """Make each turn one that no other text holds, so that its copies can be counted."""
    return [f"<turn {n}>{turn}</turn {n}>" for n, turn in enumerate(turns)]


@given(anything, words, st.lists(words, max_size=3), rules)
def test_a_text_loses_nothing_and_is_restored_only_once(task, text, earlier, constraints):
    first, *later = pass_along(task, text, earlier=earlier, constraints=constraints, hops=4)
    assert all(plain(turn) in plain(first) for turn in [*earlier, text])
    assert all(f"- {constraint.id}:" in first for constraint in constraints)
    assert is_within(task, first)
    assert later == [first] * 3


@given(st.lists(anything, min_size=1, max_size=4), anything, rules)
def test_what_is_missing_comes_in_order_ahead_of_the_task(turns, task, constraints):
    *earlier, text = turns = tagged(turns)
    (got,) = pass_along(task, text, earlier=earlier, constraints=constraints)
    assert got.startswith("\n\n".join(turns))
    assert got.endswith(task)


@given(st.lists(anything, min_size=1, max_size=4), st.data())
def test_turns_that_the_sender_kept_are_not_copied(turns, data):
    *earlier, text = turns = tagged(turns)
    kept = data.draw(st.lists(st.sampled_from(turns), unique=True))
    task = data.draw(st.sampled_from(["\n\n", "\n", " ", ": "])).join([*kept, "Do it."])
    (got,) = pass_along(task, text, earlier=earlier)
    assert [got.count(turn) for turn in turns] == [1] * len(turns)
    assert got.endswith("Do it.")


@given(st.text("abcé", min_size=1), st.text("abcé1_", min_size=1))
def test_the_start_of_a_longer_word_is_not_the_request(text, rest):
    assert pass_along(text + rest, text) == [f"{text}\n\n{text}{rest}"]


@given(words, st.lists(words, max_size=2), rules)
def test_a_brief_needs_no_restoring(text, earlier, constraints):
    guard = Guard(max_hops=1, constraints=constraints)
    receiver = guard.agent(lambda task: task, name="receiver")
    with guard.request(text, earlier=earlier):
        brief = relay(guard, "first")("Do it.", lambda: hopguard.current().brief())
        assert receiver(brief) == brief


def say(role, content):
    return [{"role": role, "content": content}]


def openai_tools(ids):
    calls = [{"role": "assistant", "content": None, "tool_calls": [{"id": id_} for id_ in ids]}]
    return calls + [{"role": "tool", "tool_call_id": id_, "content": "42"} for id_ in ids]


def anthropic_tools(ids):
    calls = say("assistant", [{"type": "tool_use", "id": id_} for id_ in ids])
    return calls + say("user", [{"type": "tool_result", "tool_use_id": id_} for id_ in ids])


def responses_tools(ids):
    kinds = "function_call", "function_call_output"
    return [{"type": kind, "call_id": id_} for kind in kinds for id_ in ids]


def gemini_tools(ids):
    calls = [{"role": "model", "parts": [{"function_call": {"id": id_}} for id_ in ids]}]
    return [*calls, {"role": "user", "parts": [{"function_response": {"id": i}} for i in ids]}]


def bedrock_tools(ids):
    calls = say("assistant", [{"toolUse": {"toolUseId": id_}} for id_ in ids])
    return calls + say("user", [{"toolResult": {"toolUseId": id_}} for id_ in ids])


TOOL_SHAPES = [openai_tools, anthropic_tools, responses_tools, gemini_tools, bedrock_tools]
PICTURE = {"type": "image_url", "image_url": {"url": "data:,"}}


@st.composite
def chats(draw):
    """Draw the user's turns, and a chat that kept some, as runs that must stay together."""
    turns = tagged(draw(st.lists(anything, min_size=1, max_size=3)))
    runs = [say("system", draw(anything))] if draw(st.booleans()) else []
    for turn in turns:
        forms = [turn, f"They said: {turn}", [{"type": "text", "text": turn}, PICTURE]]
        role = draw(st.sampled_from(["user", "assistant", None]))
        runs += [say(role, draw(st.sampled_from(forms)))] if role else []
        for shape in draw(
            st.lists(st.sampled_from(["user", "assistant", *TOOL_SHAPES]), max_size=2)
        ):
            ids = [f"call {len(runs)}.{n}" for n in range(draw(st.integers(1, 2)))]
            runs.append(shape(ids) if callable(shape) else say(shape, draw(anything)))
    return turns, runs


def user_text(message):
    content = message.get("content", message.get("parts")) if message.get("role") == "user" else ""
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def ids(messages):
    return [id(message) for message in messages]


@given(chats(), rules)
def test_a_message_list_is_restored_in_a_copy(chat, constraints):
    (*earlier, text), runs = chat
    messages = [message for run in runs for message in run]
    before = copy.deepcopy(messages)
    first, *later = pass_along(messages, text, earlier=earlier, constraints=constraints, hops=3)

    assert messages == before
    assert later == [first] * 2
    assert is_within(ids(messages), ids(first))
    assert all(m["role"] == "user" for m in first if id(m) not in ids(messages))
    said = "\n".join(map(user_text, first))
    assert [said.count(turn) for turn in [*earlier, text]] == [1] * (len(earlier) + 1)
    assert all(said.index(a) < said.index(b) for a, b in pairwise([*earlier, text]))
    assert all(said.count(f"\n- {constraint.id}:") == 1 for constraint in constraints)
    for run in runs:
        at = ids(first).index(id(run[0]))
        assert ids(first[at : at + len(run)]) == ids(run)


@given(chats(), rules, st.sampled_from(TOOL_SHAPES))
def test_nothing_goes_after_a_call_that_the_receiver_has_yet_to_answer(chat, constraints, shape):
    (*earlier, text), runs = chat
    call, _ = shape(["open"])
    messages = [*(message for run in runs for message in run), call]
    (got,) = pass_along(messages, text, earlier=earlier, constraints=constraints)
    assert got[-1] is call


@given(chats(), st.integers(0, 6))
def test_the_first_agent_gets_the_request_back_from_its_history_filter(chat, n):
    (*earlier, text), runs = chat
    guard = Guard(max_hops=0)
    first = guard.agent(lambda messages: messages, name="first", history=keep_last(n))
    with guard.request(text, earlier=earlier):
        got = first([message for run in runs for message in run])
    assert "\n".join(map(user_text, got)).count(text) == 1


@given(chats(), st.integers(0, 6))
def test_a_history_filter_leaves_the_request_and_no_result_without_its_call(chat, n):
    (*earlier, text), runs = chat
    messages = [message for run in runs for message in run]
    (got,) = pass_along(messages, text, earlier=earlier, history=keep_last(n))
    assert "\n".join(map(user_text, got)).count(text) == 1
    for run in runs:
        kept = [message for message in run if id(message) in ids(got)]
        if len(run) > 1 and kept and "call_id" not in run[0]:
            assert kept == run
    calls = {m["call_id"] for m in got if m.get("type") == "function_call"}
    assert {m["call_id"] for m in got if m.get("type") == "function_call_output"} <= calls


@given(chats(), rules)
def test_what_the_receiver_appends_reaches_the_caller_and_nothing_else_does(chat, constraints):
    (*earlier, text), runs = chat
    messages = [message for run in runs for message in run]
    expected = messages + say("assistant", "Done.")
    (got,) = pass_along(messages, text, earlier=earlier, constraints=constraints)
    got.append(expected[-1])
    assert messages == expected
