"""A hand-written JSON Schema holds a framework's raw arguments to their types."""

import pytest

from hopguard import Constraint, Guard, ToolBlocked
from hopguard.adapters import Run
from tests.watching import TEXT

NUMBER, STRING = {"type": "number"}, {"type": "string"}
AMOUNT = {"$ref": "#/$defs/Amount"}
DEFS = {"Amount": NUMBER, "Price": AMOUNT}


def runs(when, arguments, **properties):
    run = Run(Guard(max_hops=0, constraints=[Constraint("C1", "tool", when=when)]), TEXT)
    schema = {"type": "object", "properties": properties, "$defs": DEFS}
    try:
        run.call(lambda: run.start_agent("a").call_tool("tool", arguments, schema=schema))
    except ToolBlocked:
        return False
    return True


@pytest.mark.parametrize(
    ("schema", "fits", "misfit"),
    [
        ({"allOf": [AMOUNT]}, 1, "1"),
        ({"oneOf": [STRING, AMOUNT]}, 1, True),
        ({"anyOf": [STRING, AMOUNT]}, 1, True),
        ({"$ref": "#/$defs/Price"}, 1, "1"),
        ({"type": "array", "items": AMOUNT}, [1], ["1"]),
        ({"type": ["string", "number"]}, 1, True),
        ({**NUMBER, "nullable": True}, None, "1"),
        ({**NUMBER, "default": None}, None, "1"),
    ],
)
def test_a_value_must_have_a_type_that_its_schema_allows(schema, fits, misfit):
    assert runs("args.x != args.same", {"x": fits, "same": fits}, x=schema)
    assert not runs("false", {"x": misfit}, x=schema)


def test_arguments_after_a_null_are_still_seen():
    assert runs("args.y != 1", {"x": None, "y": 1}, x={"default": None})


def test_a_reference_to_nothing_checks_nothing():
    assert runs("args.x != 1", {"x": 1}, x={"$ref": "#/elsewhere/Amount"})
