"""Ten times the messages take about ten times as many function calls."""

import cProfile

import pytest

from hopguard import filters
from tests.providers.conversations import STORED, Assistant, User
from tests.providers.rig import PROVIDERS, receiver


def only_the_users(messages):
    return [message for message in messages if message["role"] == "user"]


def calls(size, name, route, history):
    """A third of the turns are kept, a third are lost, and a third follow a stored block."""
    turns = [f"Refund order {n} today." for n in range(size // 4)]
    events = []
    for n, turn in enumerate(turns):
        text = [turn, f"Task {n}", f"{STORED}\n\n{turn}"][n % 3]
        events += [User(text), Assistant(n, calls=1), Assistant(n, "Done.")]
    messages = PROVIDERS[name].write(events[:-1])
    with receiver(PROVIDERS[name], route, turns, history=history) as send:
        profile = cProfile.Profile()
        profile.runcall(send, messages)
        return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize(
    "case",
    [
        ("chat", "separate", None),
        ("anthropic", "adapter", None),
        ("gemini", "merged", filters.keep_last(9000)),
        ("bedrock", "adapter", only_the_users),
        ("responses", "adapter", filters.remove_tools),
    ],
    ids=lambda case: case[0],
)
def test_work_grows_linearly(case):
    assert calls(10_000, *case) < 15 * calls(1000, *case)
