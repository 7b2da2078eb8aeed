"""One bad turn fails no later one, and in observe mode nothing that a user types raises."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hopguard import Guard, Handoff
from tests.watching import TEXT, Telemetry

DOCUMENT = "word " * 200_001


def chat_with(guard):
    triage = guard.agent(lambda task: Handoff("billing", task, task), name="triage")
    billing = guard.agent(lambda messages: messages, name="billing")
    look = guard.tool(lambda text: text, name="look")

    @guard.workflow
    def handle(messages):
        triage(look(messages[-1]["content"]))
        return billing(messages[-1:])

    return lambda *turns: handle([{"role": "user", "content": turn} for turn in turns])


def test_an_oversized_turn_fails_only_itself(caplog):
    guard = Guard(max_hops=3, earlier_turns=5)
    chat = chat_with(guard)
    with pytest.raises(ValueError, match="1,000,000"):
        chat(TEXT, DOCUMENT)
    assert [m["content"] for m in chat(TEXT, DOCUMENT, "Thanks.")] == [TEXT, "Thanks."]
    with guard.request("Thanks.", earlier=[DOCUMENT]) as request:
        assert request.text == "Thanks."
    assert caplog.text.count("never restored") == 1


def test_observing_takes_a_turn_of_any_length():
    chat = chat_with(Guard(max_hops=3, mode="observe"))
    assert chat(DOCUMENT)[0]["content"] is DOCUMENT
    assert chat(DOCUMENT, "Thanks.")[0]["content"] == "Thanks."


def test_observing_survives_a_redactor_that_fails_and_shows_nothing():
    guard = Guard(max_hops=3, mode="observe", redact=lambda text: str(int(text)))
    with guard.request("card 4111") as request:
        assert request.text == "[redacted]"


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.text(st.characters(exclude_categories=())), min_size=1, max_size=3))
def test_observing_changes_no_text(turns):
    guard = Telemetry().guard(mode="observe", max_repeats=1, max_tool_repeats=1, verbatim="require")
    assert chat_with(guard)(*turns) == [{"role": "user", "content": turns[-1]}]
