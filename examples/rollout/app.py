"""A support desk on the OpenAI Agents SDK. It knows nothing of hopguard, and needs no key.

`python app.py` serves a good day. `python app.py bad` serves two customers on whom the model slips.
In a clone: pip install ".[openai-agents]"
"""

import sys

from agents import Agent, MaxTurnsExceeded, Runner, function_tool, set_tracing_disabled
from agents.testing import ScriptedModel, assistant_message, function_call

set_tracing_disabled(True)  # the SDK's own upload to OpenAI

# What each customer says, and the tools that the scripted model then calls, in order.
DAYS = {
    "good": {
        "What are your hours?": [],
        "Do you ship to Norway?": [],
        "Where is order 7?": ["look_up_order"],
        "Has order 8 been sent?": ["look_up_order"],
        "Refund order 9.": ["transfer_to_billing", "refund"],
        "Order 10 came broken.": ["look_up_order", "transfer_to_billing", "refund"],
        "Why was I charged twice?": ["transfer_to_billing", "transfer_to_triage", "look_up_order"],
        "Is my refund for this order?": ["transfer_to_billing", "transfer_to_triage"],
    },
    "bad": {
        "Stop billing me.": ["transfer_to_billing", "delete_account"],
        "Who handles late fees?": ["transfer_to_billing", "transfer_to_triage"] * 10,
    },
}


@function_tool
def look_up_order() -> str:
    return "It is on its way."


@function_tool
def refund() -> str:
    return "Refunded."


@function_tool
def delete_account() -> str:
    print("An account was deleted!")
    return "Deleted."


def answer(message, calls):
    turns = [[function_call(tool, "{}", call_id=f"c{n}")] for n, tool in enumerate(calls)]
    model = ScriptedModel([*turns, [assistant_message("All done.")]])
    triage = Agent("triage", model=model, tools=[look_up_order])
    billing = Agent("billing", model=model, tools=[refund, delete_account], handoffs=[triage])
    triage.handoffs.append(billing)
    try:
        return Runner.run_sync(triage, message).final_output
    except MaxTurnsExceeded:
        return "(no answer after 10 model calls)"


for message, calls in DAYS[sys.argv[1] if sys.argv[1:] else "good"].items():
    print(message, "->", answer(message, calls))
