"""Arguments that a tool could get in more than one form.

A JSON Schema doesn't always say which member of a union the framework will build, or whether it
will drop a field. Each possible form is a *reading*. A condition is evaluated on every reading, and
must give the same answer for all.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

MOST_READINGS = 256  # the most readings of one call that a condition is evaluated on


@dataclass(frozen=True)
class OneOf:
    """Stands for a value, at any depth of the arguments, that has several readings."""

    options: list[Any]


def one_of(values: Iterable[Any]) -> Any:
    # Drop duplicates by repr, since 1 == True. For JSON values, equal reprs mean equal values.
    options = list({repr(value): value for value in _flat(values)}.values())
    return options[0] if len(options) == 1 else OneOf(options)


class Readings(dict[str, Any]):
    """All readings of a call. As a dict, it holds what was sent and the defaults that are sure.

    That dict is what an approver sees.
    """

    def __init__(self, sent: dict[str, Any], possible: Any) -> None:
        super().__init__(_certain(sent, [possible]))
        self._possible = possible

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # so that the approver's copy is a plain dict

    def each(self, names: Collection[str] | None) -> Iterator[dict[str, Any]]:
        """Yield every reading of the arguments with these names, or of all of them."""
        for whole in _flat([self._possible]):
            yield from _expand({k: v for k, v in whole.items() if names is None or k in names})


def _flat(values: Iterable[Any]) -> list[Any]:
    return [one for v in values for one in (v.options if isinstance(v, OneOf) else [v])]


def _certain(sent: Any, values: Iterable[Any]) -> Any:
    options = _flat(values)
    if isinstance(sent, dict) and all(isinstance(option, dict) for option in options):
        defaults = {
            key: value
            for key, value in options[0].items()
            if key not in sent and all(key in other and other[key] == value for other in options)
        }
        return defaults | {
            key: _certain(item, found)
            for key, item in sent.items()
            if (found := [option[key] for option in options if key in option])
        }
    if isinstance(sent, list) and all(isinstance(o, list) and len(o) == len(sent) for o in options):
        return [_certain(item, found) for item, *found in zip(sent, *options, strict=True)]
    return options[0] if len(options) == 1 and not isinstance(sent, (dict, list)) else sent


def _expand(value: Any) -> Iterator[Any]:
    if isinstance(value, OneOf):
        for option in value.options:
            yield from _expand(option)
    elif isinstance(value, dict):
        for items in _combine(value.values()):
            yield dict(zip(value, items, strict=True))
    elif isinstance(value, list):
        yield from map(list, _combine(value))
    else:
        yield value


def _combine(values: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
    # `product` reads its inputs to the end, so each is cut just past what will be asked for.
    return itertools.product(*(itertools.islice(_expand(v), MOST_READINGS + 1) for v in values))
