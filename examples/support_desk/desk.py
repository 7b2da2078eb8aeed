"""A support desk under the rules in policy.toml. Keyword tests stand in for the models.

Needs the `cel` extra. Run `python desk.py` for a tour, or give it a request of your own.
"""

import logging
import re
import sys
from pathlib import Path

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from pydantic import BaseModel

from hopguard import ApprovalRequest, Guard, Handoff, HandoffPackage, ToolBlocked
from hopguard.telemetry import ChainExporter

ORDERS = {
    "1001": {"status": "on its way", "amount": 40.0, "email": "1001@example.com"},
    "1002": {"status": "delivered", "amount": 250.0, "email": "1002@example.com"},
    "1003": {"status": "delivered", "amount": 900.0, "email": "1003@example.net"},
}
refunded: dict[str, float] = {}
outbox: list[tuple[str, str]] = []


def approve(call: ApprovalRequest) -> bool:
    """Stands in for the person who reads each email, and who trusts only one domain."""
    return call.args["to"].endswith("@example.com")


guard = Guard.from_file(Path(__file__).with_name("policy.toml"), approver=approve)


@guard.tool
def find_order(number: str) -> dict | None:
    return ORDERS.get(number)


@guard.tool
def issue_refund(number: str, amount: float) -> None:
    refunded[number] = amount


@guard.tool
def run_diagnostics(symptom: str) -> str | None:
    return "Clear the app's cache, then sign in again." if "sign in" in symptom.lower() else None


@guard.tool
def send_email(to: str, body: str) -> None:
    outbox.append((to, body))


class Escalation(BaseModel):
    """What a manager must be told."""

    order: str
    amount: float
    email: str


def order_number(text: str) -> str:
    found = re.search(r"\b\d{4,}\b", text)
    return found[0] if found else ""


@guard.agent
def triage(task: str, package: HandoffPackage) -> Handoff:
    """Picks the specialist."""
    words = package.request.lower()
    if "refund" in words or package.context.get("damaged"):
        return Handoff("refunds", reason="the customer wants money back", task="Refund the order.")
    if "order" in words:
        return Handoff("orders", reason="about an order", task="Look up the order.")
    if re.search(r"\b(app|crash\w*|sign in)\b", words):
        return Handoff("technical", reason="a fault", task="Find the fault.")
    return Handoff("human", reason="no specialist fits")


@guard.agent
def orders(task: str, package: HandoffPackage) -> Handoff | str:
    """Says where an order is."""
    order = find_order(number := order_number(task))
    if order is None:
        return "I can't find that order. What is its number?"
    if "broken" in package.request.lower():
        return Handoff("triage", reason="not about delivery", context={"damaged": True})
    return f"Order {number} is {order['status']}."


@guard.agent
def refunds(task: str) -> Handoff | str:
    """Refunds small orders."""
    # triage's task names no order: the number is here because the guard restored the request.
    order = find_order(number := order_number(task))
    if order is None:
        return "I can't find that order. What is its number?"
    try:
        issue_refund(number, order["amount"])
    except ToolBlocked:
        facts = {"order": number, "amount": order["amount"], "email": order["email"]}
        return Handoff("manager", reason="over the refund limit", context=facts)
    return f"Refunded {order['amount']:.2f} for order {number}."


@guard.agent
def technical(task: str, package: HandoffPackage) -> Handoff | str:
    """Fixes known faults."""
    return run_diagnostics(package.request) or Handoff("human", reason="not a known fault")


@guard.agent(input_type=Escalation)
def manager(task: str, package: HandoffPackage) -> Handoff | str:
    """Makes large refunds, and confirms them in writing."""
    case = package.input
    issue_refund(case.order, case.amount)
    try:
        send_email(case.email, f"We have refunded {case.amount:.2f} for order {case.order}.")
    except ToolBlocked:
        return Handoff("human", reason="refunded, but the email was not approved")
    return f"Refunded {case.amount:.2f} for order {case.order}, and confirmed by email."


@guard.agent
def human(task: str, package: HandoffPackage) -> str:
    """The last stop: puts the request in a person's queue."""
    why = "our agents went round in circles" if package.violation else package.reason
    return f"A person will take this up ({why})."


def answer(request: str) -> str:
    return guard.run("triage", request)


TOUR = [
    "Where is order 1001?",
    "Order 1001 arrived broken.",
    "Please refund order 1002.",
    "Please refund order 1003.",
    "The app crashes when I pay.",
]

if __name__ == "__main__":
    logging.getLogger("hopguard").setLevel(logging.ERROR)  # the drawings show each violation
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(ChainExporter(sys.stdout)))
    trace.set_tracer_provider(provider)
    for request in [" ".join(sys.argv[1:])] if sys.argv[1:] else TOUR:
        print(f"Customer: {request}")
        print(f"Desk: {answer(request)}\n")
