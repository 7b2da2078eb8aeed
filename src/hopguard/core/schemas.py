"""A framework tool's raw arguments, checked against the types in its JSON Schema.

Frameworks coerce after their hooks have run: a model's ``"true"`` reaches the tool as ``True``.
Only types and defaults are read here, since only they change what a condition sees.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from hopguard.core.arguments import to_json
from hopguard.core.conditions import Undecidable
from hopguard.core.errors import quote

_TYPES: dict[type, tuple[str, ...]] = {
    type(None): ("null",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    str: ("string",),
    list: ("array",),
    dict: ("object",),
}


class _Mismatch(Exception):
    argument: str | None = None


def from_schema(arguments: Any, schema: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return ``arguments`` (a mapping or its JSON) as JSON values, with defaults applied."""
    try:
        if isinstance(arguments, str):
            arguments = json.loads(arguments or "{}")
        if not isinstance(arguments, Mapping):
            raise _Mismatch
        fitted: dict[str, Any] = _fit(to_json(arguments), schema, schema or {})
    except (ValueError, RecursionError):
        raise Undecidable("its arguments are not JSON") from None
    except _Mismatch as error:
        if error.argument is None:
            raise Undecidable("its arguments are not a JSON object") from None
        raise Undecidable(f"argument {quote(error.argument)} has the wrong type") from None
    return fitted


def _fit(value: Any, schema: Any, root: Mapping[str, Any]) -> Any:
    if not isinstance(schema, Mapping):
        return value
    if isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, Mapping) else None
        value = _fit(value, target, root)
    for part in schema.get("allOf") or ():
        value = _fit(value, part, root)
    if options := schema.get("anyOf") or schema.get("oneOf"):
        value = _fit_any(value, options, root)
    if not _has_type(value, schema):
        raise _Mismatch
    if isinstance(value, list):
        leading = schema.get("prefixItems") or ()
        return [
            _fit(item, leading[index] if index < len(leading) else schema.get("items"), root)
            for index, item in enumerate(value)
        ]
    return _fit_object(value, schema, root) if isinstance(value, dict) else value


def _has_type(value: Any, schema: Mapping[str, Any]) -> bool:
    wanted = schema.get("type")
    if not wanted or (value is None and schema.get("nullable")):
        return True
    kind = int if isinstance(value, float) and value.is_integer() else type(value)
    names = [wanted] if isinstance(wanted, str) else wanted
    return any(name.lower() in _TYPES[kind] for name in names)


def _fit_any(value: Any, options: list[Any], root: Mapping[str, Any]) -> Any:
    for option in options:
        try:
            return _fit(value, option, root)
        except _Mismatch:
            continue
    raise _Mismatch


def _fit_object(
    value: dict[str, Any], schema: Mapping[str, Any], root: Mapping[str, Any]
) -> dict[str, Any]:
    properties = schema.get("properties") or {}
    fitted = {
        name: part["default"]
        for name, part in properties.items()
        if isinstance(part, Mapping) and "default" in part
    }
    for name, item in value.items():
        if name in fitted and item is None and fitted[name] is None:
            continue
        try:
            fitted[name] = _fit(
                item, properties.get(name, schema.get("additionalProperties")), root
            )
        except _Mismatch as error:
            error.argument = name
            raise
    return fitted
