"""A constraint's ``when``: a CEL expression over a tool call."""

from __future__ import annotations

import re
from functools import cache, lru_cache
from typing import Any

from hopguard.core.errors import ConfigurationError

_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|\.\s*\w+|\w+""")


class Undecidable(Exception):
    """A call can't be judged, so it is blocked.

    The message names no value. ``detail`` may, so it stays out of telemetry.
    """

    def __init__(self, message: str, detail: str = "") -> None:
        super().__init__(message)
        self.detail = detail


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
def compile_condition(source: str) -> Any:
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
    return program


def reads_tool_log(source: str) -> bool:
    """Whether it names ``ran`` or ``started`` itself, and not in a string or as a field."""
    return any(token in ("ran", "started") for token in _TOKEN.findall(source))


def holds(program: Any, variables: dict[str, Any]) -> bool:
    try:
        result = program.eval(data=variables).value()
    except Exception as error:
        raise Undecidable("its condition can't be evaluated", str(error)) from None
    if not isinstance(result, bool):
        # CEL returns an error as a value.
        raise Undecidable("its condition gave neither true nor false", str(result))
    return result
