"""Three teams that repeat themselves for good reasons. The guard lets each one finish."""

from concurrent.futures import ThreadPoolExecutor

import hopguard
from hopguard import Guard, Handoff

guard = Guard(max_hops=6, max_repeats=2)


@guard.agent
def triage(task):
    return "Refunded." if hopguard.current().sender else Handoff("billing", task="Refund it.")


@guard.agent
def billing(task):
    return Handoff("triage", reason="done")


@guard.agent
def supervisor(task):
    with ThreadPoolExecutor(20) as pool:
        return f"{sum(pool.map(worker, ['Check one invoice.'] * 20))} invoices checked."


@guard.agent
def worker(task):
    return 1


@guard.agent
def writer(task):
    draft = hopguard.current().context.get("draft", 0) + 1
    return Handoff("critic", task="Review this.", context={"draft": draft})


@guard.agent
def critic(task):
    context = hopguard.current().context
    return "Draft 3 is good." if context["draft"] == 3 else Handoff("writer", context=context)


for entry, text in (
    ("triage", "Refund my order."),
    ("supervisor", "Check my invoices."),
    ("writer", "Write a reply."),
):
    with guard.request(text) as request:
        answer = guard.run(entry, text)
    path = " > ".join(request.path)
    print(f"{answer} {path}: {request.hops} hops, {len(request.violations)} violations")
