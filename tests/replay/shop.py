"""A small app whose requests say what its agents are to do."""

from contextlib import suppress

from hopguard import Handoff, ToolBlocked, Violation

SECRET = "card 4111"


def serve(guard, *plan):
    """``plan`` has an agent's name and its calls, such as ("billing", "refund"), for each turn."""
    turns = [(turn,) if isinstance(turn, str) else turn for turn in plan]
    tools = {
        name: guard.tool(lambda what=SECRET, amount=500: None, name=name)
        for _, *calls in turns
        for name in calls
    }

    def agent(task):
        _, *calls = turns.pop(0)
        guard.count_model_call(tokens=100)
        for name in calls:
            if name == "crash":
                raise OSError
            guard.count_model_call(tokens=100)
            with suppress(ToolBlocked):
                tools[name](SECRET, 500)
        return Handoff(turns[0][0], task="Yours.") if turns else "Done."

    agents = {name: guard.agent(agent, name=name) for name, *_ in turns}
    with suppress(Violation, OSError), guard.request(f"Refund {SECRET}.") as request:
        task = f"Refund {SECRET}."
        while turns:
            agents[turns[0][0]](task)
            task = "Yours."
    return request


REFUND = "triage", ("billing", "look", "refund")
LOOP = *["triage", "billing"] * 4, ("triage", "crash")
