"""What a violation's metrics name, and what they never do."""

import contextlib

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from hopguard import Constraint, Guard, Violation
from hopguard.adapters import Run


def labels(act, **options):
    """Every metric's label sets, after an agent has done `act` three times."""
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader], shutdown_on_exit=False)
    rules = [Constraint(id="C1", forbids="erase")]
    guard = Guard(
        meter_provider=provider, constraints=rules, max_hops=3, max_tool_repeats=1, **options
    )
    run = Run(guard, "Hello.")

    def app():
        agent = run.start_agent("a")
        for _ in range(3):
            with contextlib.suppress(Violation):
                agent.read([{"role": "user", "content": "Hello."}])
                act(agent)

    with contextlib.suppress(Violation):
        run.call(app)
    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    return [dict(point.attributes) for metric in scope.metrics for point in metric.data.data_points]


@pytest.mark.parametrize(
    ("tool", "named"),
    [
        ("search", {("tool_loop", "search", "none")}),
        ("erase", {("tool_blocked", "erase", "C1"), ("tool_loop", "erase", "none")}),
    ],
)
def test_a_real_tool_is_named(tool, named):
    found = labels(lambda agent: agent.call_tool(tool, {}).end())
    assert {
        (one["rule"], one["tool"], one["constraint"]) for one in found if "rule" in one
    } == named


@pytest.mark.parametrize("options", [{}, {"corrections": 2}, {"mode": "observe"}])
@pytest.mark.parametrize(
    "act",
    [
        lambda agent: agent.failed_call("made_up", {}),
        lambda agent: agent.failed_call("made_up", {}, receivers=["b"]),
        lambda agent: agent.failed_call("transfer_to_made_up", {}, receivers=["b"]),
        lambda agent: agent.hand_off("made_up", reachable=["b"], picked=True),
    ],
)
def test_a_name_that_a_model_made_up_is_no_label(act, options):
    found = labels(act, **options)
    assert any("rule" in one for one in found)
    assert "made_up" not in str(found)
