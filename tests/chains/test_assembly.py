import random

from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from hopguard import Guard
from hopguard.telemetry._chains.chain import Span, Step, read_step
from hopguard.telemetry._chains.collector import read_span
from hopguard.telemetry._chains.forest import assemble
from tests.chains.team import provider_for, team


def spans_of(*requests):
    memory = InMemorySpanExporter()
    ask = team(provider_for(memory))
    for text in requests:
        ask(text)
    return [read_span(span) for span in memory.get_finished_spans()]


def test_order_and_repeats_do_not_matter():
    spans = spans_of("b c read", "b a b a", "erase")
    expected = assemble(spans)
    assert [chain.outcome for chain in expected] == ["finished", "stopped", "finished"]
    for seed in range(20):
        assert assemble(random.Random(seed).sample(spans * 2, 2 * len(spans))) == expected


def test_steps_outlive_a_lost_workflow_span():
    (chain,) = assemble(s for s in spans_of("b erase") if s.step.kind != "request")
    assert chain.outcome == "incomplete"
    assert [step.violation for step in chain.violations] == ["tool_blocked"]


def test_a_step_whose_parent_went_elsewhere_joins_its_agent():
    memory = InMemorySpanExporter()
    guard = Guard(max_hops=1, tracer_provider=provider_for(memory))
    tool = guard.tool(lambda: None, name="t")

    @guard.agent
    def a():
        with provider_for().get_tracer("x").start_as_current_span("elsewhere"):
            tool()

    with guard.request("go"):
        a()
    (chain,) = assemble(map(read_span, memory.get_finished_spans()))
    assert [(level, step.name) for level, step in chain.outline] == [(0, "a"), (1, "t")]


def test_a_span_that_a_framework_lent_is_ours():
    theirs = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "a"}
    assert read_step("framework", theirs, False) is None
    assert read_step("framework", theirs | {"hopguard.hop": 2}, False).hop == 2


def test_parents_in_a_ring_end():
    ring = [Span("t", "1", "2", 0, 0, None), Span("t", "2", "1", 0, 0, None)]
    (chain,) = assemble([*ring, Span("t", "3", "1", 0, 0, Step("tool", "x"))])
    assert chain.outcome == "incomplete"


def test_depth_needs_no_recursion():
    steps = [Span("t", str(n + 1), str(n), n, n, Step("agent", "a")) for n in range(5000)]
    (chain,) = assemble([Span("t", "0", "", 0, 0, Step("request", "g")), *steps])
    assert chain.outline[-1][0] == 4999
