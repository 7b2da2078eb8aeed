"""Ten times the messages take about ten times as long."""

import time

import pytest

from hopguard import filters
from tests.providers.conversations import STORED, Assistant, User
from tests.providers.rig import PROVIDERS, receiver


def only_the_users(messages):
    return [message for message in messages if message["role"] == "user"]


def seconds(size, name, route, history):
    """A third of the turns are kept, a third are lost, and a third follow a stored block."""
    turns = [f"Refund order {n} today." for n in range(size // 4)]
    events = []
    for n, turn in enumerate(turns):
        text = [turn, f"Task {n}", f"{STORED}\n\n{turn}"][n % 3]
        events += [User(text), Assistant(n, calls=1), Assistant(n, "Done.")]
    messages = PROVIDERS[name].write(events[:-1])
    with receiver(PROVIDERS[name], route, turns, history=history) as send:
        start = time.process_time()
        send(messages)
        return time.process_time() - start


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
def test_time_grows_linearly(case):
    assert seconds(10_000, *case) < 30 * seconds(1000, *case)
