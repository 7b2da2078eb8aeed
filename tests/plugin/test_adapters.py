"""The plugin on the interface that every framework's adapter reports to."""

import pytest

import hopguard
from hopguard import Constraint, Guard
from hopguard.adapters import Run
from tests.chains.team import provider_for

REQUEST = "Refund ALL my orders."


def serve():
    """a hands to b, whose model reads the history and calls a tool. Returns what it read."""
    run = Run(Guard(max_hops=3, constraints=[Constraint(id="C1", forbids="erase")]), REQUEST)
    theirs = provider_for().get_tracer("framework")

    def app():
        a = run.start_agent("a", span=theirs.start_span("invoke_agent a"))
        a.hand_off("b", reachable=["b"])
        b = run.start_agent("b", after=a)
        told = b.read([{"role": "user", "content": REQUEST}])
        b.call_tool("read", {}, span=theirs.start_span("execute_tool read")).end()
        return "\n".join(message["content"] for message in told)

    return run.call(app)


def test_chains(chains):
    serve()
    chains.last.assert_path("a", "b")
    chains.last.assert_ran("read")


def test_narrow(chains, faults):
    faults.narrow_request("Refund one.")
    told = serve()
    assert told.index(REQUEST) < told.index("Refund one.")
    chains.last.assert_restored("b")


@pytest.mark.parametrize(
    ("inject", "error"),
    [
        (lambda faults: faults.drop_constraint("C1"), hopguard.ConstraintDropped),
        (lambda faults: faults.soften_constraint("C1"), hopguard.ConstraintAltered),
        (lambda faults: faults.bounce_back(by="b"), hopguard.HopLimitExceeded),
    ],
)
def test_faults_that_stop_the_run(chains, faults, inject, error):
    inject(faults)
    with pytest.raises(error):
        serve()
    assert f"REFUSED {error.rule}" in chains.last.draw()
