"""A small real app whose path each request spells out."""

import contextlib

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from hopguard import Constraint, Guard, Handoff, HandoffPackage, ToolBlocked, Violation


def provider_for(*exporters, **options):
    provider = TracerProvider(shutdown_on_exit=False, **options)
    for exporter in exporters:
        provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider


def team(provider, names="abcd", **options):
    """The request "b c read" goes from a to b to c, which then does the last word."""
    options = {"name": "desk", "max_hops": 3, **options}
    rules = [Constraint(id="C1", forbids="erase")]
    guard = Guard(constraints=rules, tracer_provider=provider, **options)
    read, erase = (guard.tool(lambda: None, name=name) for name in ("read", "erase"))

    def act(task: str, package: HandoffPackage):
        word = package.request.split()[package.hop]
        if word == "read":
            read()
        elif word == "erase":
            with contextlib.suppress(ToolBlocked):
                erase()
        elif word == "crash":
            raise ZeroDivisionError
        elif word != "done":
            return Handoff(word, task=package.request)
        return "done"

    agents = {name: guard.agent(act, name=name) for name in names}

    def ask(text):
        with contextlib.suppress(Violation, ZeroDivisionError), guard.request(text) as request:
            result = Handoff(names[0])
            while isinstance(result, Handoff):
                result = agents[result.receiver](text)
        return request

    return ask
