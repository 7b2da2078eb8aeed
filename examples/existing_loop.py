"""A hand-written loop that already worked, guarded by the five lines marked "added"."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import hopguard  # added

guard = hopguard.Guard(max_hops=1, agents=["booking_agent", "policy_agent"])  # added


@dataclass
class HandoffRequest:
    receiver: str
    reason: str
    task: str


# What the model would answer: for a word in the user's request, each agent's tools and handoff.
SCRIPT = {
    "change": {"booking_agent": (["B-17"], "policy_agent"), "policy_agent": (["fares"], None)},
    "refund": {"booking_agent": ([], "policy_agent"), "policy_agent": ([], "booking_agent")},
    "luggage": {"booking_agent": ([], "shipping_agent")},
}


@guard.tool  # added
def look_up(key):
    return f"found {key}"


@guard.agent(name_from="name", handoff=lambda result: result[1])  # added
def run_specialist(name, task, topic):
    keys, receiver = SCRIPT[topic][name]
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(look_up, keys))
    handoff = receiver and HandoffRequest(receiver, f"a {topic} question", "See to it.")
    return f"{name}: {', '.join(results)}", handoff


@guard.workflow(prompt="user_message")  # added
def handle(user_message):
    topic = next(word for word in SCRIPT if word in user_message)
    name, task = "booking_agent", user_message
    while True:
        answer, handoff = run_specialist(name, task, topic)
        if handoff is None:
            return answer
        name, task = handoff.receiver, handoff.task


if __name__ == "__main__":
    for message in ("Can I change my flight?", "I want a refund.", "Send my luggage home."):
        try:
            print(handle(message))
        except (RuntimeError, KeyError) as error:
            print(f"{type(error).__name__}: {error}")
