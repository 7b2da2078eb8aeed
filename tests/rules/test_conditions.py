import asyncio
import datetime
import enum
import math
from dataclasses import dataclass
from decimal import Decimal
from pathlib import PurePosixPath
from typing import Annotated

import pytest
from pydantic import BaseModel, Field, RootModel

from hopguard import ConfigurationError, Constraint, Guard, Handoff, ToolBlocked, current
from hopguard.adapters import Run
from tests.guard.receiving import received
from tests.watching import TEXT, relay, relays


class Colour(enum.Enum):
    RED = "red"


class Order(BaseModel):
    total: float
    rush: bool = True


@dataclass
class Address:
    country: str
    link: object = None


class Connection:
    pass


def tool(
    amount: float = 1,
    force: bool = False,
    path: str = "",
    *ids: int,
    order: Order | None = None,
    price: Decimal | None = None,
    colour: Colour | None = None,
    day: datetime.date | None = None,
    db: Connection | None = None,
    later: "NotImported" = None,  # noqa: F821
    count: Annotated[int, Field(gt=0)] = 1,
    **more,
):
    return "ran"


def outcome(when, *args, fn=tool, **kwargs):
    guard = Guard(max_hops=1, constraints=[Constraint("C1", "tool", when=when)])
    with guard.request(TEXT):
        try:
            return guard.tool(fn, name="tool")(*args, **kwargs)
        except ToolBlocked as error:
            return "undecidable" if "can't be cleared" in str(error) else "blocked"


@pytest.mark.parametrize(
    ("when", "fires", "passes"),
    [
        ("args.amount > 100", {"amount": 100.5}, {"amount": 100}),
        ("args.amount == 1", {}, {"amount": 2}),
        ("args.force == true", {"force": True}, {}),
        ("args.path.startsWith('/etc')", {"path": "/etc/x"}, {"path": "/tmp"}),
        ("args.order.total > 5", {"order": Order(total=6)}, {"order": {"total": 5}}),
        (
            "has(args.order.rush) && args.order.rush",
            {"order": {"total": 1}},
            {"order": Order(total=1, rush=False)},
        ),
        ("args.price > 100", {"price": Decimal("100.01")}, {"price": Decimal(100)}),
        ("args.price == 7", {"price": "7"}, {"price": "8"}),
        ("args.colour == 'red'", {"colour": Colour.RED}, {}),
        ("args.colour == 'red'", {"colour": "red"}, {}),
        ("args.day > '2030'", {"day": datetime.date(2031, 1, 1)}, {"day": "2029-01-01"}),
        ("has(args.extra)", {"extra": None}, {"extra": Connection(), "db": Connection()}),
        ("args.to.country == 'XX'", {"to": Address("XX", Connection())}, {"to": Address("DE")}),
        ("'a' in args.tags", {"tags": {"a"}}, {"tags": (Connection(), "b")}),
        ("'a' in args.tags", {"tags": RootModel[list[str]](["a"])}, {"tags": []}),
        ("args.file == '/etc'", {"file": PurePosixPath("/etc")}, {"file": b"/tmp"}),
        ("args.by['1'] == 2", {"by": {1: 2}}, {"by": {1: 3}}),
        ("args.later == 2", {"later": 2}, {"later": 3}),
    ],
)
def test_a_condition_fires_and_lets_the_rest_through(when, fires, passes):
    assert (outcome(when, **fires), outcome(when, **passes)) == ("blocked", "ran")


def test_positional_arguments_are_bound_to_their_names():
    when = "args.amount > 100 || 7 in args.ids"
    assert [outcome(when, 150), outcome(when, 1, False, "", 6, 7)] == ["blocked"] * 2
    assert outcome(when, 1, False, "", 6) == "ran"
    assert outcome(when, 1, False, "", "7") == "undecidable"


@pytest.mark.parametrize(
    ("when", "arguments"),
    [
        ("args.force == true", {"force": "true"}),
        ("args.force == true", {"force": 1}),
        ("args.amount == 150", {"amount": "150"}),
        ("args.amount > 100", {"amount": math.nan}),
        ("args.amount < 0", {"amount": math.inf}),
        ("args.price > 100", {"price": Decimal("NaN")}),
        ("args.path.endsWith('.key')", {"path": "a\0.key"}),
        ("args.path == 'x'", {"path": "\ud800"}),
        ("args.deep[0].x > 1", {"deep": [{"x": math.nan}]}),
        ("args.n > 1", {"n": 2**70}),
        ("args.count > 1", {"count": 0}),
        ("args.missing > 1", {}),
        ("args.amount", {}),
    ],
)
def test_a_call_that_cannot_be_judged_is_blocked(when, arguments):
    assert outcome(when, **arguments) == "undecidable"


def test_a_loop_in_an_argument_and_a_wrong_call_are_blocked():
    loop = []
    loop.append(loop)
    assert outcome("false", loop=loop) == outcome("false", fn=lambda x: x) == "undecidable"


def test_a_stream_is_left_for_the_tool_and_self_is_left_out():
    assert outcome("has(args.rows)", fn=lambda rows: list(rows), rows=iter([1, 2])) == [1, 2]
    assert outcome("has(args.self)", {"nan": math.nan}, fn=lambda self: "ran") == "ran"


def test_the_reason_names_the_argument_and_telemetry_does_not_quote_it(telemetry, caplog):
    guard = telemetry.guard(constraints=[Constraint("C1", "tool", when="args.force")])
    with guard.request(TEXT), pytest.raises(ToolBlocked, match="'force' doesn't fit"):
        guard.tool(tool)(force="SECRET")
    assert "SECRET" not in caplog.text + "".join(span.to_json() for span in telemetry.spans)


def test_a_condition_sees_the_agent_path_and_hop():
    when = "agent == 'b' && hop == 1 && path == ['a', 'b']"
    guard = Guard(max_hops=3, constraints=[Constraint("C1", "tool", when=when)])
    (a, b), guarded = relays(guard, "ab"), guard.tool(tool)
    with guard.request(TEXT):
        assert guarded() == a(then=guarded) == "ran"
        with pytest.raises(ToolBlocked):
            b(then=guarded)


@pytest.mark.parametrize(
    ("when", "words"),
    [
        ("args.amount >", "Syntax"),
        ("amount > 1", "sees args"),
        ("hop + 1", "not true or false"),
        ("true\0", "NUL"),
    ],
)
def test_a_bad_condition_is_refused_when_it_is_given(when, words):
    with pytest.raises(ConfigurationError, match="Constraint 'C1': when") as caught:
        Guard(max_hops=1, constraints=[Constraint("C1", "tool", when=when)])
    assert words in str(caught.value)


def test_one_rule_can_be_observed_while_the_others_are_enforced():
    enforced = Constraint("C1", "tool", when="args.force")
    guard = Guard(max_hops=3, constraints=[enforced, Constraint("NEW", "to*", mode="observe")])
    (a, b), guarded = relays(guard, "ab"), guard.tool(tool)
    with guard.request(TEXT) as request:
        assert guarded() == "ran"
        with pytest.raises(ToolBlocked, match="C1"):
            guarded(force=True)
        a(then=Handoff("b", constraints=[enforced]))
        package = b(then=current)
    assert [(v.constraint_ids, v.mode) for v in request.violations] == [
        (("NEW",), "observe"),
        (("NEW",), "observe"),
        (("C1",), "enforce"),
    ]
    assert package.constraints == (enforced,) and "NEW" not in package.brief()
    alone = Guard(max_hops=1, constraints=[enforced])
    with alone.request(TEXT):
        assert relay(alone, "a")(then=current).digest == package.digest


class Arguments(BaseModel):
    amount: int = 1
    force: bool = False
    order: Order | None = None
    pair: tuple[int, str] = (0, "")
    ids: list[int] = []
    by: dict[str, int] = {}


@pytest.mark.parametrize(
    ("when", "raw", "expected"),
    [
        ("args.amount == 1", "", "forbids it"),
        ("args.amount == 1", '{"amount": 2.0, "other": "x"}', None),
        ("args.order.rush", {"order": {"total": 1}}, "forbids it"),
        ("args.order != null", {"order": None, "pair": [1, "a"], "ids": [1], "by": {"a": 1}}, None),
        ("false", {"force": "true"}, "'force' has the wrong type"),
        ("false", {"amount": True}, "'amount' has the wrong type"),
        ("false", {"amount": 1.5}, "'amount' has the wrong type"),
        ("false", {"amount": None}, "'amount' has the wrong type"),
        ("false", {"order": {"total": "1"}}, "'order' has the wrong type"),
        ("false", {"pair": ["1", "a"]}, "'pair' has the wrong type"),
        ("false", {"ids": ["1"]}, "'ids' has the wrong type"),
        ("false", {"by": {"a": "1"}}, "'by' has the wrong type"),
        ("false", '{"amount": NaN}', "NaN"),
        ("false", "{", "not JSON"),
        ("false", "[]", "not a JSON object"),
    ],
)
def test_a_frameworks_raw_arguments_are_held_to_their_schema(when, raw, expected):
    guard = Guard(max_hops=1, constraints=[Constraint("C1", "tool", when=when)])
    run = Run(guard, TEXT)

    async def call():
        try:
            await run.start_agent("a").acall_tool("tool", raw, schema=Arguments.model_json_schema)
        except ToolBlocked as error:
            return str(error)

    refusal = asyncio.run(run.call(call))
    if expected is None:
        assert refusal is None
    else:
        assert expected in refusal and ("can't be cleared" in refusal) == (when == "false")


def test_outside_any_agent_a_condition_sees_none():
    assert outcome("agent == '' && hop == 0 && path == []") == "blocked"
    assert outcome("agent != '' || hop != 0 || path != []") == "ran"


@pytest.mark.parametrize(
    ("when", "arguments", "cause"),
    [
        ("args.x", {"x": "SECRET"}, "neither true nor false"),
        ("args.x == ''", {"x": "SECRET\ud800"}, "can't be evaluated"),
        ("false", {"x": 1, "SECRET": 1}, "don't fit its signature"),
    ],
)
def test_the_summary_gives_the_cause_and_nothing_of_the_arguments(when, arguments, cause):
    guard = Guard(max_hops=1, constraints=[Constraint("C1", "tool", when=when)])
    with guard.request(TEXT), pytest.raises(ToolBlocked) as caught:
        guard.tool(lambda x: None, name="tool")(**arguments)
    assert cause in caught.value.summary and "SECRET" not in caught.value.summary


def test_a_rule_is_told_with_its_condition_and_its_way_out():
    rule = {"id": "C1", "forbids": "pay", "when": "args.n > 9", "unless_approved": True}
    line = "- C1: Never call pay when args.n > 9 without approval. (set by orchestrator)"
    assert line in received("x", rules=[rule]).splitlines()
