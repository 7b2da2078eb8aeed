"""Random tools and calls, with pydantic itself as the judge of what each tool gets."""

import copy
import json
import random
from contextlib import suppress
from typing import Annotated, Literal, Union

import pytest
from pydantic import Field, TypeAdapter, ValidationError, create_model, validate_call
from pydantic_core import to_jsonable_python

from hopguard import Constraint, Guard, ToolBlocked
from hopguard.adapters import Run
from hopguard.core.schemas import validated
from tests.watching import TEXT

# Each type, with values that it takes as they are, and values that pydantic converts.
SCALARS = [
    (int, [0, 50, 150, 50.0, 150.0], ["50", "150", True]),
    (float, [0.5, 50, 150.5], ["150.5", False]),
    (bool, [True, False], ["true", "no", 0, 1]),
    (str, ["", "a", "150", "true"], []),
    (Annotated[int, Field(le=100)], [1, 50.0], ["50"]),
    (int | None, [None, 50, 150.0], ["150"]),
    (int | str, [50, "150", "a"], [True]),
]
ODD = [None, 1.5, 150, "a", "150", True, [], {}]
SEEDS, TOOLS, CALLS = range(3), 25, 6


class Maker:
    """Makes an annotation, and a function that makes values for it."""

    def __init__(self, seed, tidy):
        self.random = random.Random(seed)
        self.tidy = tidy  # unions are tagged, and no value is converted, unknown or wrong
        self.models = 0

    def any(self, depth):
        makers = [self.scalar, self.model, self.union, self.union, self.container]
        return self.random.choice(makers if depth else makers[:1])(depth - 1)

    def slips(self):
        return not self.tidy and self.random.random() < 0.1

    def scalar(self, depth):
        kind, exact, converted = self.random.choice(SCALARS)
        return kind, lambda: self.random.choice(converted + ODD if self.slips() else exact)

    def container(self, depth):
        kind, make = self.any(depth)
        return self.random.choice(
            [
                (list[kind], lambda: [make(), make()]),
                (tuple[kind, kind], lambda: [make(), make()]),
                (dict[str, kind], lambda: {"a": make()}),
            ]
        )

    def model(self, depth, tag=None):
        fields, makers = {}, {}
        for name in self.random.sample("abc", self.random.randint(1, 3)):
            kind, makers[name] = self.any(depth)
            fields[name] = kind, ...
            if self.random.random() < 0.6:
                with suppress(ValidationError):
                    fields[name] = kind, TypeAdapter(kind).validate_python(makers[name]())
        if tag:
            fields["kind"], makers["kind"] = (Literal[tag], ...), lambda: tag
        self.models += 1

        def make():
            sent = (n for n in fields if fields[n][1] is ... or self.random.random() < 0.5)
            value = {name: makers[name]() for name in sent}
            return {self.random.choice("abc"): 1, **value} if self.slips() else value

        return create_model(f"Model{self.models}", **fields), make

    def union(self, depth):
        tagged = self.tidy or self.random.random() < 0.3
        members = [self.model(depth, tag if tagged else None) for tag in "pqr"]
        kind = Union[tuple(kind for kind, _ in members)]  # noqa: UP007
        if tagged and self.random.random() < 0.5:
            kind = Annotated[kind, Field(discriminator="kind")]
        return kind, lambda: self.random.choice(members)[1]()


def facts(value, path="args.x"):
    """Conditions that are true of the value."""
    if isinstance(value, dict):
        for key in "abc":
            yield f"{'' if key in value else '!'}has({path}.{key})"
        for key, item in value.items():
            yield from facts(item, f"{path}.{key}")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from facts(item, f"{path}[{index}]")
    else:
        yield f"{path} == {json.dumps(value)}"


def under_a_decorator(decorate):
    def prepare(kind):
        def tool(x: kind):
            pass

        tool = decorate(tool)

        def call(guard, value):
            with guard.request(TEXT):
                guard.tool(tool)(value)

        return call

    return prepare


def under_an_adapter(mark):
    def prepare(kind):
        schema = mark(create_model("Arguments", x=(kind, ...)).model_json_schema())

        def call(guard, value):
            run, raw = Run(guard, TEXT), json.dumps({"x": value})
            run.call(lambda: run.start_agent("a").call_tool("tool", raw, schema=schema))

        return call

    return prepare


WAYS = {
    "annotations": under_a_decorator(lambda tool: tool),
    "validate_call": under_a_decorator(validate_call),
    "schema": under_an_adapter(dict),
    "validated schema": under_an_adapter(validated),
}


def calls(way, seed, tidy):
    """Yields a call that pydantic accepts, and conditions that are true of what it makes of it."""
    maker = Maker(seed, tidy)
    for _ in range(TOOLS):
        kind, make = maker.any(2)
        call, adapter = WAYS[way](kind), TypeAdapter(kind)
        for _ in range(CALLS):
            value = make()
            try:
                true = list(facts(to_jsonable_python(adapter.validate_python(value))))
            except ValidationError:
                continue

            def runs(when, call=call, value=value):
                guard = Guard(max_hops=0, constraints=[Constraint("C1", "tool", when=when)])
                with suppress(ToolBlocked):
                    call(guard, copy.deepcopy(value))
                    return True
                return False

            yield runs, value, maker.random.sample(true, min(len(true), 6))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("way", WAYS)
def test_no_forbidden_call_runs(way, seed):
    # A plain function gets no conversion, so pydantic can judge it only on tidy calls.
    made = list(calls(way, seed, tidy=way == "annotations"))
    assert len(made) > TOOLS
    assert [(value, when) for runs, value, true in made for when in true if runs(when)] == []


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("way", WAYS)
def test_no_healthy_call_is_blocked(way, seed):
    made = list(calls(way, seed, tidy=way != "validate_call"))
    assert len(made) > TOOLS
    assert [value for runs, value, true in made if not runs(f"!({' && '.join(true)})")] == []
