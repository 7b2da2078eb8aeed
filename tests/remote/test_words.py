"""An envelope holds only the words that may be restored, and only as they were redacted."""

import json
import re

import pytest
from cryptography.fernet import Fernet

from hopguard import Guard, Handoff
from hopguard.adapters import Run
from tests.watching import TEXT, relay

KEY = Fernet.generate_key()


def make_guard(**options):
    return Guard(max_hops=3, keys=[KEY], agents=["worker"], **options)


def payload(token):
    return json.loads(Fernet(KEY).decrypt(token.split(".")[1]))


def after_finding(guard, text, earlier):
    with guard.request(text) as request:
        run = Run(guard, text)
        run.call(run.recall, earlier)
        relay(guard, "first")(then=Handoff("worker", task=text))
        return request.snapshot()


@pytest.mark.parametrize(
    ("text", "options", "carried"),
    [(TEXT, {}, []), ("Yes.", {}, ["three"]), (TEXT, {"earlier_turns": 2}, ["two", "three"])],
)
def test_found_turns_that_nobody_gets_back_stay_at_home(text, options, carried):
    token = after_finding(make_guard(**options), text, ["one", "two", "three"])
    assert payload(token)["earlier"] == carried


def test_turns_that_one_agent_asks_for_reach_no_other_on_the_far_side():
    guard = make_guard()
    guard.declare("archive", earlier_turns=2)
    token, far = after_finding(guard, TEXT, ["one", "two"]), make_guard()
    assert payload(token)["earlier"] == ["one", "two"]
    with far.resume(token):
        assert far.agent(lambda task: task, name="worker")("task") == f"{TEXT}\n\ntask"


def test_only_the_redacted_words_cross_and_the_original_is_still_whole_there():
    def guard():
        return make_guard(redact=lambda text: text.replace("4111", "[CARD]"), verbatim="require")

    token, far = after_finding(guard(), "Use 4111.", ["Is 4111 fine?"]), guard()
    assert not re.search(r"\b4111\b", json.dumps(payload(token)))
    with far.resume(token):
        prompt = "Is 4111 fine? Use 4111."
        assert far.agent(lambda task: task, name="worker")(prompt) is prompt
