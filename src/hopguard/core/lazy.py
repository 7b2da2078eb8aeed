"""An attribute that is computed on first use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class lazy(Generic[T]):
    """``cached_property`` without its lock, which before Python 3.12 all instances share.

    A child forked while another thread holds that lock would hang.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type) -> T:
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value
