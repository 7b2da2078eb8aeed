"""Counts the characters that the guard adds to model calls. Run it with `nox -s prompt_size`.

The OpenAI Agents SDK and the `openai` client are real. A loopback server plays the model.
"""

import asyncio
import json
import sys
import threading
from collections import deque
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import NamedTuple

from agents import Agent, OpenAIResponsesModel, Runner, function_tool, set_tracing_disabled
from agents.extensions.handoff_prompt import prompt_with_handoff_instructions
from openai import AsyncOpenAI, DefaultAsyncHttpxClient

import hopguard

TARGET = 1.08  # for the support chat
CONSTRAINT = hopguard.Constraint(
    id="C1", description="Never delete a customer's account or order history.", forbids="delete_*"
)


class Call(NamedTuple):
    tool: str
    arguments: dict


class Turn(NamedTuple):
    user: str
    agent: str  # who answers
    steps: list  # what the models say until the turn ends: a Call, or text


@function_tool
def find_order(order_id: str) -> str:
    """Look up an order's items, price and delivery status."""
    return f"Order {order_id}: Tern tent, $240, and Ridge boots, size 42, $135. Shipped 3 May."


@function_tool
def track_parcel(order_id: str) -> str:
    """Ask the carrier where an order's parcels are."""
    return "Parcel 1 (boots): delivered 6 May. Parcel 2 (tent): Leeds depot, due 12 May."


@function_tool
def change_address(order_id: str, address: str) -> str:
    """Redirect the parcels of an order that are not yet out for delivery."""
    return f"Parcel 2 of order {order_id} now goes to {address}, due 13 May."


@function_tool
def check_stock(product: str, size: str) -> str:
    """Say how many of a product are in stock in one size."""
    return f"{product}, size {size}: 7 in stock."


@function_tool
def start_exchange(order_id: str, product: str, size: str) -> str:
    """Reserve a replacement and email the customer a return label."""
    return f"Exchange X-5521 opened for {product}, size {size}. Label sent. Return within 14 days."


@function_tool
def list_charges(order_id: str) -> str:
    """List the charges and refunds on an order."""
    return "2 May: $375.00 for goods. 2 May: $12.50 for express delivery. No refunds."


@function_tool
def refund(order_id: str, amount: float, reason: str) -> str:
    """Refund an amount to the card that paid for the order."""
    return f"Refund R-9034 of ${amount:.2f} issued. It takes 3 to 5 working days."


@function_tool
def search_help(question: str) -> str:
    """Search the shop's help pages."""
    return "Tents have a 2-year warranty on poles, zips and seams. Storm damage is not covered."


TRIAGE = (
    "You greet the customers of an outdoor equipment shop. Work out what they need and pass them "
    "to the right specialist. If you can't tell, ask one short question."
)
SPECIALISTS = {
    "orders": (
        "Finds orders, tracks parcels and changes delivery addresses.",
        "You look after deliveries. Get the order number first, unless the customer has given it. "
        "Look the order up before you say anything about it, and give dates as the carrier gives "
        "them. Read a new address back and wait for a yes before you change it. For any other "
        "subject, return the customer to triage.",
        [find_order, track_parcel, change_address],
    ),
    "returns": (
        "Arranges returns and exchanges.",
        "You arrange returns and exchanges. Goods must be unused and at most 30 days old. Check "
        "the stock before you offer a replacement, and open an exchange only once the customer "
        "agrees. Tell them how to send the goods back, and by when. For any other subject, return "
        "the customer to triage.",
        [check_stock, start_exchange],
    ),
    "billing": (
        "Explains charges and gives refunds.",
        "You explain charges and give refunds. List the order's charges before you discuss them. "
        "You may refund a delivery fee if the parcel came late; anything over $50 needs a manager. "
        "Never ask for a full card number. For any other subject, return the customer to triage.",
        [list_charges, refund],
    ),
    "advice": (
        "Answers questions on products, warranties and the shop's policies.",
        "You answer questions on products and policies. Search the help pages, and answer only "
        "from what you find there. If they have no answer, say so. For any other subject, return "
        "the customer to triage.",
        [search_help],
    ),
}

ORDER = {"order_id": "48213"}
ADDRESS = "14 Mill Lane, Keswick CA12 5DG"
SUPPORT_CHAT = [
    Turn(
        "Hi, I ordered a tent last week and it still hasn't turned up.",
        "orders",
        ["I'm sorry about the wait. What is your order number? It is in your confirmation email."],
    ),
    Turn(
        "It's 48213.",
        "orders",
        [
            Call("find_order", ORDER),
            Call("track_parcel", ORDER),
            "Your order left us on 3 May in two parcels. The boots were delivered on 6 May. The "
            "tent is at the carrier's Leeds depot, and is due on 12 May.",
        ],
    ),
    Turn(
        f"I'll be away by then. Can it go to my sister's instead? She's at {ADDRESS}.",
        "orders",
        [f"Yes, though it may add a day. Shall I send the tent to {ADDRESS}?"],
    ),
    Turn(
        "Yes, please.",
        "orders",
        [
            Call("change_address", {**ORDER, "address": ADDRESS}),
            "That's done. The tent will reach Keswick on 13 May. Is there anything else?",
        ],
    ),
    Turn(
        "The boots are too tight. I've only tried them on indoors. Could I swap them for a 43?",
        "returns",
        [
            Call("check_stock", {"product": "Ridge boots", "size": "43"}),
            "We have the Ridge boots in size 43, and as yours are unused the exchange is free. "
            "Would you like me to reserve a pair and send you a return label?",
        ],
    ),
    Turn(
        "Go ahead.",
        "returns",
        [
            Call("start_exchange", {**ORDER, "product": "Ridge boots", "size": "43"}),
            "I've opened exchange X-5521 and emailed you a label. Please hand the boots in at any "
            "post office within 14 days. The new pair leaves us once the parcel is scanned.",
        ],
    ),
    Turn(
        "Do they need to be in the original box? I think I recycled it.",
        "returns",
        ["No, any sturdy box will do. Write X-5521 on a note and put it in with the boots."],
    ),
    Turn(
        "Also, my card was charged $387.50, but the tent and boots only come to $375. Why?",
        "billing",
        [
            Call("list_charges", ORDER),
            "There were two charges on 2 May: $375.00 for the goods, and $12.50 for express "
            "delivery. Together they make the $387.50 on your statement.",
        ],
    ),
    Turn(
        "Well, it was hardly express. I'd like that back.",
        "billing",
        [
            Call("refund", {**ORDER, "amount": 12.5, "reason": "Express parcel was late"}),
            "You're right, and I'm sorry. I've refunded the $12.50 under reference R-9034. It "
            "should be on your card in 3 to 5 working days.",
        ],
    ),
    Turn(
        "Thanks. What happens if a pole breaks on the tent? Is there a warranty?",
        "advice",
        [
            Call("search_help", {"question": "tent warranty broken pole"}),
            "Yes. The poles, zips and seams are covered for two years, so we would replace a pole "
            "that fails in normal use. Damage from a storm isn't covered.",
        ],
    ),
    Turn(
        "Sorry, remind me which day my sister needs to be in?",
        "orders",
        [f"The tent is due at {ADDRESS} on 13 May. The carrier will text a time that morning."],
    ),
    Turn(
        "Great, that's everything. Thanks for your help!",
        "orders",
        ["You're welcome. Enjoy your trip, and get in touch if the tent doesn't arrive."],
    ),
]

SUPERVISOR = (
    "You help the customers of an outdoor equipment shop, with specialists that you call as tools. "
    "Split the customer's message into tasks, and give each specialist one short task with the "
    "facts that it needs. Never guess what a specialist could look up. Then write one friendly "
    "answer from what they report."
)
SUPERVISED_CHAT = [
    Turn(
        "I ordered a tent and boots last week, order 48213. Only the boots came, and they're too "
        "tight. Where is the tent, and do you have the boots in a 43?",
        "supervisor",
        [
            Call("orders", {"input": "Find where the tent of order 48213 is."}),
            Call("track_parcel", ORDER),
            "The tent is at the Leeds depot, and is due on 12 May.",
            Call("returns", {"input": "Check the stock of Ridge boots in size 43."}),
            Call("check_stock", {"product": "Ridge boots", "size": "43"}),
            "There are 7 pairs in size 43.",
            "Your tent is at the carrier's Leeds depot, and is due on 12 May. We have the boots in "
            "size 43. Shall I arrange a free exchange?",
        ],
    ),
    Turn(
        "Yes, do it.",
        "supervisor",
        [
            Call("returns", {"input": "Exchange the Ridge boots of order 48213 for size 43."}),
            Call("start_exchange", {**ORDER, "product": "Ridge boots", "size": "43"}),
            "Exchange X-5521 is open, and the label is sent. The boots must be back in 14 days.",
            "I've opened exchange X-5521 and emailed you a label. Please post the boots within "
            "14 days.",
        ],
    ),
    Turn(
        "I paid for express delivery and the tent is a week late, so I'd like that fee back. And "
        "is there a warranty if a pole breaks?",
        "supervisor",
        [
            Call("billing", {"input": "Refund the express fee of order 48213: it is late."}),
            Call("list_charges", ORDER),
            Call("refund", {**ORDER, "amount": 12.5, "reason": "Express parcel was late"}),
            "I refunded $12.50 as R-9034. It takes 3 to 5 working days.",
            Call("advice", {"input": "Does the tent warranty cover a broken pole?"}),
            Call("search_help", {"question": "tent warranty broken pole"}),
            "Poles are covered for two years, except for storm damage.",
            "I've refunded the $12.50, which should reach your card in 3 to 5 working days. The "
            "poles are covered for two years, unless a storm breaks them.",
        ],
    ),
]


class ScriptedProvider(HTTPServer):
    """Answers the Responses API from `script`, and keeps each request."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.script = deque()
        self.requests = []

    def answer(self, request):
        self.requests.append(request)
        step, number = self.script.popleft(), len(self.requests)
        if isinstance(step, Call):
            item = {"type": "function_call", "call_id": f"call_{number}", "name": step.tool}
            item["arguments"] = json.dumps(step.arguments)
        else:
            text = {"type": "output_text", "text": step, "annotations": []}
            item = {"type": "message", "role": "assistant", "content": [text]}
        output = [{"id": f"item_{number}", "status": "completed", **item}]
        return {"id": f"resp_{number}", "object": "response", "output": output}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(self.server.answer(request)).encode())

    def log_message(self, *_):
        pass


def specialists(model, instruct):
    return [
        Agent(name, handoff_description=does, instructions=instruct(job), tools=tools, model=model)
        for name, (does, job, tools) in SPECIALISTS.items()
    ]


async def support_chat(runner, model, script, *, restart):
    """Each turn starts with the agent that answered the last, or with `restart`, at triage."""
    team = specialists(model, prompt_with_handoff_instructions)
    instructions = prompt_with_handoff_instructions(TRIAGE)
    agent = triage = Agent("triage", instructions=instructions, handoffs=team, model=model)
    for specialist in team:
        specialist.handoffs = [triage]
    items = []
    for turn in SUPPORT_CHAT:
        if agent.name != turn.agent:
            route = [turn.agent] if agent is triage else ["triage", turn.agent]
            script.extend(Call(f"transfer_to_{name}", {}) for name in route)
        items, answerer = await play(runner, agent, items, turn, script)
        agent = triage if restart else answerer


async def supervised_chat(runner, model, script):
    workers = specialists(model, lambda job: job.replace("return the customer to triage", "say so"))
    tools = [worker.as_tool(worker.name, worker.handoff_description) for worker in workers]
    supervisor = Agent("supervisor", instructions=SUPERVISOR, tools=tools, model=model)
    items = []
    for turn in SUPERVISED_CHAT:
        items, _ = await play(runner, supervisor, items, turn, script)


async def play(runner, agent, items, turn, script):
    script.extend(turn.steps)
    result = await runner.run(agent, [*items, {"role": "user", "content": turn.user}])
    if script or (result.last_agent.name, result.final_output) != (turn.agent, turn.steps[-1]):
        raise RuntimeError(f"The turn {turn.user!r} did not follow its script.")
    return result.to_input_list(), result.last_agent


def serialise(request):
    """A request in the order in which a prompt cache reads it: tools, instructions, messages.

    IDs and the JSON around the messages are left out, since they would dilute the ratios.
    """
    lines = [json.dumps(tool, separators=(",", ":")) for tool in request.get("tools", [])]
    lines.append(f"system: {request['instructions']}")
    for item in request["input"]:
        if item.get("type") == "function_call":
            lines.append(f"call: {item['name']}{item['arguments']}")
        elif item.get("type") == "function_call_output":
            lines.append(f"result: {item['output']}")
        else:
            content = item["content"]
            text = content if isinstance(content, str) else "".join(p["text"] for p in content)
            lines.append(f"{item['role']}: {text}")
    return "".join(f"{line}\n" for line in lines)


def shared(one, other):
    differences = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def uncached(prompts):
    """The characters of each prompt past the longest prefix that it shares with an earlier one."""
    return sum(
        len(prompt) - max((shared(prompt, earlier) for earlier in prompts[:n]), default=0)
        for n, prompt in enumerate(prompts)
    )


async def record(scenario, guard):
    """Plays a scenario, and returns the prompt of each model call."""
    runner = Runner if guard is None else hopguard.instrument(Runner, guard)
    with ScriptedProvider() as provider:
        threading.Thread(target=provider.serve_forever, args=[0.01], daemon=True).start()
        try:
            async with AsyncOpenAI(
                base_url=f"http://127.0.0.1:{provider.server_port}/v1",
                api_key="unused",
                max_retries=0,
                http_client=DefaultAsyncHttpxClient(trust_env=False),  # no proxy
            ) as client:
                await scenario(runner, OpenAIResponsesModel("scripted", client), provider.script)
        finally:
            provider.shutdown()
    return [serialise(request) for request in provider.requests]


async def compare(title, scenario):
    """Prints a scenario's rows, and returns its highest ratio."""
    guards = {
        "None": None,
        "No constraint": hopguard.Guard(max_hops=5),
        "One constraint": hopguard.Guard(max_hops=5, constraints=[CONSTRAINT]),
    }
    baseline, ratios = None, []
    for label, guard in guards.items():
        prompts = await record(scenario, guard)
        sizes = sum(map(len, prompts)), uncached(prompts)
        baseline = baseline or sizes
        cells = [f"{title}, {len(prompts)} calls" if guard is None else "", label]
        for size, unguarded in zip(sizes, baseline, strict=True):
            ratios.append(size / unguarded)
            cells += [f"{size:,}", "" if guard is None else f"{ratios[-1]:.3f}"]
        print(f"| {' | '.join(cells)} |")
    return max(ratios)


async def main():
    set_tracing_disabled(True)  # or the SDK would upload its own traces
    print("| App | Guard | Sent | Ratio | Uncached | Ratio |\n|---|---|---|---|---|---|")
    worst = max(
        await compare("Support chat", partial(support_chat, restart=False)),
        await compare("Support chat, each turn from triage", partial(support_chat, restart=True)),
    )
    await compare("Supervisor", supervised_chat)
    met = worst <= TARGET
    print(f"\nThe support chat's target of {TARGET} is {'met' if met else 'not met'}.")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
