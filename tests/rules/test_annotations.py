"""A condition sees what the tool will get, however the parameter is annotated."""

from collections.abc import Iterable
from contextlib import nullcontext

import pytest
from pydantic import BaseModel
from typing_extensions import TypedDict

from hopguard import Constraint, Guard, ToolBlocked
from tests.watching import TEXT


class Options(TypedDict):
    table: str


class Query(BaseModel):
    table: str


class Connection:
    pass


@pytest.mark.parametrize("blocked", [True, False])
@pytest.mark.parametrize(
    ("annotation", "when", "forbidden", "healthy"),
    [
        (Options, "has(args.x.force)", {"table": "t", "force": True}, {"table": "t"}),
        (Query, "has(args.x.force)", {"table": "t", "force": True}, {"table": "t"}),
        (bool | Connection, "args.x == true", "true", False),
        (Iterable[int], "1 in args.x", ["1"], [2]),
    ],
)
def test_validation_hides_nothing_from_a_condition(annotation, when, forbidden, healthy, blocked):
    guard = Guard(max_hops=0, constraints=[Constraint("C1", forbids="tool", when=when)])

    @guard.tool
    def tool(x: annotation):
        return "ran"

    with guard.request(TEXT), pytest.raises(ToolBlocked) if blocked else nullcontext():
        assert tool(forbidden if blocked else healthy) == "ran"
