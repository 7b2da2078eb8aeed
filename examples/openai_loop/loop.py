"""A plain tool-calling loop on the `openai` client, in which the model picks each receiver.

`python loop.py` needs no key: it talks to the scripted server beside it. To use a real model,
call `build(OpenAI(), "your-model")`.
"""

import json
import logging
import sys

from openai import OpenAI
from pydantic import BaseModel

from hopguard import Constraint, Guard, Handoff, ToolBlocked

MAX_STEPS = 8  # a loop inside one agent makes no hops, so it needs a bound of its own

INSTRUCTIONS = {
    "triage": "You are triage. Hand each request to the agent that can deal with it.",
    "billing": "You are billing. Deal with invoices, and hand anything else back.",
}


class Account(BaseModel):
    account: str


def spec(name: str, description: str, parameters: dict) -> dict:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def build(client: OpenAI, model: str) -> Guard:
    guard = Guard(
        name="support",
        max_hops=3,
        constraints=[Constraint(id="C1", forbids="delete_*", set_by="ops")],
    )

    @guard.tool
    def list_invoices(account: str) -> str:
        """List an account's invoices."""
        return f"{account} has 2 invoices, both paid."

    @guard.tool
    def delete_invoices(account: str) -> str:
        """Delete an account's invoices."""
        return f"Deleted the invoices of {account}."

    def converse(agent: str, task: str, own_tools: list) -> Handoff | str:
        transfers = guard.transfer_tools(agent)
        tools = {t.name: t for t in transfers} | {f.__name__: f for f in own_tools}
        specs = [spec(t.name, t.description, t.parameters) for t in transfers]
        specs += [spec(f.__name__, f.__doc__, Account.model_json_schema()) for f in own_tools]
        messages = [
            {"role": "system", "content": INSTRUCTIONS[agent]},
            {"role": "user", "content": task},
        ]
        for _ in range(MAX_STEPS):
            reply = client.chat.completions.create(model=model, messages=messages, tools=specs)
            message = reply.choices[0].message
            if not message.tool_calls:
                return message.content or ""
            messages.append(message.model_dump(exclude_none=True))
            for asked in message.tool_calls:
                result = run_tool(tools, asked.function.name, asked.function.arguments)
                if isinstance(result, Handoff):
                    return result
                messages.append({"role": "tool", "tool_call_id": asked.id, "content": result})
        raise RuntimeError(f"{agent} gave no answer in {MAX_STEPS} steps.")

    @guard.agent(hands_to=["billing"])
    def triage(task: str) -> Handoff | str:
        """Picks the right agent."""
        return converse("triage", task, [])

    @guard.agent(hands_to=["triage"])
    def billing(task: str) -> Handoff | str:
        """Deals with invoices."""
        return converse("billing", task, [list_invoices, delete_invoices])

    return guard


def run_tool(tools: dict, name: str, arguments: str) -> Handoff | str:
    """Tell the model what went wrong, so that it can still answer."""
    if name not in tools:
        return f"There is no tool {name}. Yours are {', '.join(tools)}."
    try:
        return tools[name](**json.loads(arguments))
    except ToolBlocked as refusal:
        return str(refusal)
    except (json.JSONDecodeError, TypeError) as error:
        return f"Bad arguments: {error}"


if __name__ == "__main__":
    from scripted_server import call, serve

    logging.basicConfig(stream=sys.stdout, format="%(name)s: %(message)s")
    script = [
        call("transfer_to_billing", reason="about invoices", task="List the invoices."),
        call("list_invoices", account="A-7"),
        call("delete_invoices", account="A-7"),
        "A-7 has 2 invoices, both paid. I am not allowed to delete them.",
    ]
    with serve(script) as server, OpenAI(base_url=server.url, api_key="unused") as client:
        request = "List the invoices of account A-7, then delete them."
        print(f"User: {request}\n")
        answer = build(client, "scripted").run("triage", request)
        print(f"\nbilling was told:\n\n{server.requests[1]['messages'][1]['content']}\n")
        print(f"Answer: {answer}")
