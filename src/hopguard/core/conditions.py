"""A constraint's ``when``: a CEL expression over a tool call."""

from __future__ import annotations

import re
from functools import cache, lru_cache
from typing import Any, NamedTuple

from hopguard.core.errors import ConfigurationError
from hopguard.core.readings import MOST_READINGS, Readings

_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|\.\s*\w+|\w+""")
# Captures no name where `args` is used as a whole.
_ARGUMENT = re.compile(r"\bargs\b(?:\.(\w+)\b(?!\s*\())?")
_WRONG_TYPES = "No matching overloads"  # how CEL refuses 2 * 1.5
_EXACT = 2**53  # up to here, a float holds every whole number


class Undecidable(Exception):
    """A call can't be judged, so it is blocked.

    The message names no value. ``detail`` may, so it stays out of telemetry.
    """

    def __init__(self, message: str, detail: str = "") -> None:
        super().__init__(message)
        self.detail = detail


class Condition(NamedTuple):
    program: Any
    arguments: frozenset[str] | None  # the ones that it reads, or None if it may read any


@cache
def _cel() -> tuple[Any, Any]:
    try:
        from cel_expr_python import cel
    except ImportError:
        raise ConfigurationError(
            'A constraint with `when` needs CEL: install hopguard with the extra "cel".'
        ) from None
    kind = cel.Type
    variables = {
        "args": kind.Map(kind.STRING, kind.DYN),
        "agent": kind.STRING,
        "path": kind.List(kind.STRING),
        "hop": kind.INT,
        "ran": kind.List(kind.STRING),
        "started": kind.List(kind.STRING),
    }
    return cel.NewEnv(variables=variables), kind


@lru_cache(maxsize=1024)
def compile_condition(source: str) -> Condition:
    env, kind = _cel()
    if "\0" in source:
        raise ValueError("it holds a NUL character")
    try:
        program = env.compile(source)
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"{error}\nA condition sees args, agent, path, hop, ran and started, as in "
            "'args.amount > 100'. It is CEL, so write &&, || and ! for and, or and not."
        ) from None
    if program.return_type() not in (kind.BOOL, kind.DYN):
        raise ValueError(f"it gives {program.return_type()}, not true or false")
    names = frozenset(_ARGUMENT.findall(source))
    return Condition(program, None if "" in names else names)


def reads_tool_log(source: str) -> bool:
    """Whether a condition reads ``ran`` or ``started``. A string or a field doesn't count."""
    return any(token in ("ran", "started") for token in _TOKEN.findall(source))


def holds(condition: Condition, variables: dict[str, Any]) -> bool:
    args = variables["args"]
    if not isinstance(args, Readings):
        return _decide(condition.program, variables)
    answers = set()
    for number, reading in enumerate(args.each(condition.arguments)):
        answers.add(_decide(condition.program, {**variables, "args": reading}))
        if len(answers) > 1 or number == MOST_READINGS:
            raise Undecidable(
                "its schema leaves open what the tool would get. Send each field that the "
                "condition reads, and none that the schema lacks"
            )
    return answers.pop()


def _decide(program: Any, variables: dict[str, Any]) -> bool:
    result = _evaluate(program, variables)
    # JSON has one kind of number and CEL has two, so `args.price * 1.2` fails on a price of 50.
    for kind in (float, int):
        if isinstance(result, str) and _WRONG_TYPES in result:
            result = _evaluate(program, {**variables, "args": whole_as(kind, variables["args"])})
    if not isinstance(result, bool):
        # CEL returns an error as a value.
        raise Undecidable("its condition gave neither true nor false", str(result))
    return result


def _evaluate(program: Any, variables: dict[str, Any]) -> Any:
    try:
        return program.eval(data=variables).value()
    except Exception as error:
        raise Undecidable("its condition can't be evaluated", str(error)) from None


def whole_as(kind: type, value: Any) -> Any:
    """Return a JSON value with each whole number converted to ``kind``, int or float."""
    if isinstance(value, dict):
        return {key: whole_as(kind, item) for key, item in value.items()}
    if isinstance(value, list):
        return [whole_as(kind, item) for item in value]
    whole = type(value) in (int, float) and abs(value) <= _EXACT and value == int(value)
    return kind(value) if whole else value
