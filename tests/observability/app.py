"""A small guarded app. It serves one request for each line of its input, then exits.

Its argument is a JSON object of options for `setup`, plus `guard` for the guard's name.
"""

import contextlib
import json
import sys
import time

from opentelemetry import trace

import hopguard.telemetry
from hopguard import Budget, Constraint, Guard, Handoff, Violation

SECRET = "my card is 4242-4242"


def team(name, mode, thinking, **options):
    rules = [Constraint(id="C1", forbids="erase")]
    limits = {"max_hops": 4, "max_tool_repeats": 2, "budget": Budget(tool_calls=5)}
    guard = Guard(name=name, mode=mode, constraints=rules, **limits, **options)

    def model():
        with trace.get_tracer("model").start_as_current_span("chat"):
            time.sleep(thinking)

    @guard.tool
    def erase():
        pass

    @guard.tool
    def search(page):
        pass

    @guard.agent
    def triage(task):
        model()
        if "lost" in hopguard.current().request:
            return Handoff(receiver="biling")
        if "tamper" in hopguard.current().request:
            return Handoff(receiver="billing", request="something else")
        return Handoff(receiver="billing", task="refund it")

    @guard.agent
    def billing(task):
        model()
        if "wipe" in hopguard.current().request:
            with contextlib.suppress(PermissionError):
                erase()
        for page in range(9):
            with contextlib.suppress(hopguard.ToolLoopDetected):
                if "stuck" in hopguard.current().request:
                    search(1)
            if "spend" in hopguard.current().request:
                search(page)
        return (
            Handoff(receiver="triage", task="not mine")
            if "loop" in hopguard.current().request
            else "done"
        )

    return guard, erase


def serve(line, name):
    """The words of the line pick what the agents do, and whether the guard only observes."""
    mode = "observe" if "observe" in line else "enforce"
    options = {"corrections": 1, "fallback_message": "Sorry."} if "politely" in line else {}
    guard, erase = team(name, mode, thinking=0.2 if "slowly" in line else 0.002, **options)
    if "outside" in line:
        try:
            erase()
        except Violation as error:
            return {"rule": error.rule}
    try:
        with guard.request(f"{line}, {SECRET}") as request:
            guard.run("triage", request.text)
    except Violation as error:
        return {"trace_id": request.trace_id, "rule": error.rule}
    return {"trace_id": request.trace_id, "rule": None}


if __name__ == "__main__":
    options = json.loads(sys.argv[1])
    name = options.pop("guard", "support")
    hopguard.telemetry.setup(**options)
    for line in sys.stdin:
        print(json.dumps(serve(line.strip(), name)), flush=True)
