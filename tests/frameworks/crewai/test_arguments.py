"""A condition reads a converted argument only where CrewAI gives the tool that same value."""

import pytest
from crewai.tools import BaseTool, tool
from pydantic import BaseModel

from hopguard import Constraint
from hopguard.testing.conformance.teams import make_guard
from hopguard.testing.conformance.world import Agent, Call, World
from tests.frameworks.crewai.driver import driver
from tests.frameworks.crewai.test_tools import alone


def as_function(paid):
    @tool
    def refund(amount: int) -> str:
        """Refund an amount."""
        paid.append(amount)
        return "Paid."

    return refund


def as_class(paid):
    class Refund(BaseTool):
        name: str = "refund"
        description: str = "Refund an amount."

        def _run(self, amount: int = 0) -> str:
            paid.append(amount)
            return "Paid."

    return Refund()


def call(refund, amount, style="sync", when="args.amount > 100"):
    """Return what the model is told."""
    world = World(Agent("clerk", [Call("refund", {"amount": amount})]))
    guard = make_guard(constraints=[Constraint("C2", "refund", when=when)])
    alone(world, guard, style, tools=[refund])
    return world.seen[-1].said_by("tool")


@pytest.mark.parametrize("style", driver.styles)
@pytest.mark.parametrize("make", [as_function, as_class])
def test_a_condition_reads_what_crewai_converts(make, style):
    paid = []
    told = [call(make(paid), amount, style) for amount in ("50", 50.0, "500")]
    assert list(map(repr, paid)) == ["50", "50"]
    assert ["C2" in text for text in told] == [False, False, True]


@pytest.mark.parametrize("method", ["run", "_validate_kwargs"])
def test_a_tool_that_skips_the_conversion_is_blocked(method):
    paid = []

    class OwnRun(type(as_class(paid))):
        def run(self, **kwargs):
            return self._run(**kwargs)

    class Unchecked(type(as_class(paid))):
        def _validate_kwargs(self, kwargs):
            return kwargs

    refund = OwnRun() if method == "run" else Unchecked()
    assert "C2" in call(refund, "50")
    call(refund, 50.0)
    assert list(map(repr, paid)) == ["50.0"]


def test_a_schema_with_no_fields_hides_no_argument_from_a_condition():
    class Nothing(BaseModel):
        pass

    paid, when = [], "has(args.amount) && args.amount > 100"
    refund = as_class(paid)
    refund.args_schema = Nothing
    for amount in (50, 500):
        call(refund, amount, when=when)
    assert paid == [50]
