"""A second agent, which returns the prompt that it really gets."""

from hopguard import Guard
from tests.watching import TEXT, relay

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
