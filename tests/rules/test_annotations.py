"""A condition sees what the tool will get, however the parameter is annotated."""

from collections.abc import Iterable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, validate_call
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


class Transfer(BaseModel):
    amount: int
    rush: bool = True


def runs(when, tool, *args, **kwargs):
    guard = Guard(max_hops=0, constraints=[Constraint("C1", forbids="tool", when=when)])
    with guard.request(TEXT), suppress(ToolBlocked):
        guard.tool(tool, name="tool")(*args, **kwargs)
        return True
    return False


def taking(annotation):
    def tool(x: annotation):
        pass

    return tool


@pytest.mark.parametrize(
    ("annotation", "value", "seen"),
    [
        (bytes, b"/etc", "args.x == '/etc'"),
        (bytes, b"/etc\xff", "args.x.startsWith('/etc')"),
        (list[Transfer], [{"amount": 1}], "args.x[0].rush"),
        (dict[str, Transfer], {"a": {"amount": 1}}, "args.x.a.rush"),
        (set[int], [1, 1, 2], "args.x == [1, 1, 2]"),
        (Annotated[str, AfterValidator(str.lower)], "ROOT", "args.x == 'ROOT'"),
    ],
)
def test_a_condition_sees_the_value_as_given_and_a_models_defaults(annotation, value, seen):
    assert not runs(seen, taking(annotation), value)
    assert runs(f"!({seen})", taking(annotation), value)


def test_an_annotation_in_quotes_is_looked_up_in_the_tools_module():
    assert runs("false", taking("Transfer"), {"amount": 1})
    assert not runs("false", taking("Transfer"), {"amount": "1"})


def test_a_stand_in_may_replace_an_object_but_not_a_number():
    assert runs("false", taking(Connection), object())
    assert not runs("false", taking(int), object())


def test_a_field_that_a_dataclass_has_yet_to_set_is_null():
    @dataclass
    class Draft:
        sent: str = field(init=False)

    assert runs("args.x.sent != null", lambda x: None, Draft())


@pytest.mark.parametrize("method", [lambda self, amount: None, lambda cls, amount: None])
def test_a_methods_owner_is_left_out_and_the_rest_is_seen(method):
    assert runs("args != {'amount': 1}", method, {"state": 1}, 1)
    assert not runs("args != {'amount': 1}", method, {"state": 1}, 2)


@pytest.mark.parametrize("wrap", [lambda fn: fn, validate_call], ids=["plain", "validate_call"])
@pytest.mark.parametrize(
    ("annotation", "given", "cause"),
    [
        (int, "fifty", "(x: Input should be a valid integer"),
        (Query, {"name": "fifty"}, "(x.table: Field required)"),
        (list[int], [1, "fifty"], "(x.1: Input should be a valid integer"),
    ],
)
def test_a_wrong_type_is_explained_on_one_line(annotation, given, cause, wrap):
    guard = Guard(max_hops=0, constraints=[Constraint("C1", forbids="tool", when="args.x == 1")])

    @guard.tool
    @wrap
    def tool(x: annotation): ...

    with guard.request(TEXT), pytest.raises(ToolBlocked) as caught:
        tool(x=given)
    message = str(caught.value)
    assert cause in message
    assert "\n" not in message and "fifty" not in message
