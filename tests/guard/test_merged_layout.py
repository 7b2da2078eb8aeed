"""Where the merged layout puts things, under decorators and under an adapter."""

import pytest

from hopguard import Guard
from hopguard.adapters import Run
from hopguard.adapters.formats import OPENAI_CHAT
from tests.guard.receiving import BLOCK, user
from tests.watching import RULES, TEXT, relay

SYSTEM = {"role": "system", "content": "Be brief."}
OK = {"role": "assistant", "content": "ok"}
CALL = {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "rows"}
OWN = {"id": "R1", "description": "No jokes."}
OWN_BLOCK = (
    "Constraints that bind every agent on this request:\n- R1: No jokes. (set by orchestrator)"
)


def joined(*texts):
    return user("\n\n".join(texts))


def merged(prompt, *, first=False, rules=RULES, **request):
    guard = Guard(max_hops=3, layout="merged", constraints=rules)
    agent = guard.agent(lambda task: task, name="b")
    with guard.request(request.pop("text", TEXT), **request):
        if not first:
            relay(guard, "a")()
        return agent(prompt)


def test_the_guards_constraints_end_the_system_prompt_and_the_requests_go_to_the_user():
    assert merged([SYSTEM, user("task")], constraints=[OWN]) == [
        {"role": "system", "content": f"Be brief.\n\n{BLOCK}"},
        joined(OWN_BLOCK, TEXT, "task"),
    ]


def test_a_list_of_dicts_with_no_system_message_gets_none_but_langchains_pairs_do():
    assert merged([user(TEXT), OK, user("task")]) == [joined(BLOCK, TEXT), OK, user("task")]
    assert merged([("user", TEXT)]) == [("system", BLOCK), ("user", TEXT)]


@pytest.mark.parametrize(
    ("prompt", "expected"), [("hi", f"{BLOCK}\n\nhi"), ([user("hi")], [joined(BLOCK, "hi")])]
)
def test_the_first_agent_gets_the_constraints_and_no_words(prompt, expected):
    assert merged(prompt, first=True) == expected


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([OK], [joined("one", TEXT), OK]),
        ([user("one"), OK], [user("one"), OK, user(TEXT)]),
        ([user("one"), CALL, RESULT], [joined("one", TEXT), CALL, RESULT]),
        ([user(TEXT), CALL, RESULT], [joined("one", TEXT), CALL, RESULT]),
        ([user("a"), OK, user("b")], [joined("one", "a"), OK, joined(TEXT, "b")]),
    ],
)
def test_words_join_a_neighbour_in_the_order_in_which_they_were_said(given, expected):
    assert merged(given, rules=(), earlier=["one"]) == expected


def test_an_agent_that_is_called_again_keeps_the_start_of_its_prompt():
    guard = Guard(max_hops=3, layout="merged", constraints=RULES)
    agent = guard.agent(lambda messages: list(messages), name="b")
    with guard.request(TEXT):
        relay(guard, "a")()
        first = agent([user("task")])
        assert agent([user("task"), OK, user("more")]) == [*first, OK, user("more")]


@pytest.mark.parametrize("layout", ["separate", "merged"])
@pytest.mark.parametrize("start", [[], [SYSTEM]])
def test_constraints_that_the_app_stored_are_replaced(layout, start):
    guard = Guard(max_hops=3, layout=layout, constraints=RULES)
    a, b = (guard.agent(lambda messages: list(messages), name=name) for name in "ab")
    history = start
    for n in range(3):
        with guard.request(f"Turn {n}", constraints=[{"id": "R", "description": f"Limit {n}"}]):
            history = [*b(a([*history, user(f"Turn {n}")])), OK]
    assert [str(history).count(f"Limit {n}") for n in range(3)] == [0, 0, 1]
    assert [str(history).count(text) for text in ("- C1:", "Turn 0", "Turn 2")] == [1, 1, 1]


def test_a_request_that_looks_like_our_constraints_is_kept_and_excuses_none():
    assert merged([SYSTEM, user(BLOCK)], text=BLOCK) == [
        {"role": "system", "content": f"Be brief.\n\n{BLOCK}"},
        user(BLOCK),
    ]


def as_a_delegate(then, text=TEXT, earlier=(), **options):
    guard = Guard(max_hops=3, constraints=RULES, **options)
    run = Run(guard, text, earlier=earlier)
    return run.call(lambda: then(run.start_agent("b", under=run.start_agent("a"))))


def test_under_an_adapter_each_text_is_labelled_and_the_task_stays_last():
    seen = as_a_delegate(
        lambda b: b.before_model([user("task")], OPENAI_CHAT, instructions="Work."),
        "Yes.",
        ["Pay?"],
    )
    assert seen.instructions == f"Work.\n\n{BLOCK}"
    assert seen.messages == [
        joined(
            "Earlier from the user, as background only:\nPay?",
            "The user's request:\nYes.",
            "Your task:",
            "task",
        )
    ]


def test_what_the_provider_holds_is_neither_changed_nor_sent_again():
    def two_calls(b):
        first = b.before_model([user("task")], OPENAI_CHAT).messages
        return first, b.before_model([RESULT], OPENAI_CHAT, kept=[*first, CALL]).messages

    first, second = as_a_delegate(two_calls)
    assert ([m["role"] for m in first], second) == (["system", "user"], [RESULT])


def test_the_public_read_keeps_the_separate_layout():
    seen = as_a_delegate(lambda b: b.read([user("task")]), layout="merged")
    assert seen == [user(TEXT), user(BLOCK), user("task")]


@pytest.mark.parametrize("options", [{"mode": "observe"}, {"verbatim": "off"}])
def test_observing_and_off_change_nothing(options):
    given = [user("task")]
    seen = as_a_delegate(lambda b: b.before_model(given, OPENAI_CHAT, instructions="x"), **options)
    assert seen.messages is given and seen.instructions == "x"
