"""What the ASGI, httpx and Celery adapters share."""

from __future__ import annotations

from typing import Any

from hopguard._api.guard import Guard
from hopguard._remote.sealing import sealer_of
from hopguard._runtime.config import GuardConfig
from hopguard.core.errors import ConfigurationError, Violation


def claim(obj: Any, guard: Guard) -> GuardConfig:
    """Note that ``obj`` carries this guard's envelopes. A message has room for one."""
    sealer_of(guard._config)
    if "_hopguard" in getattr(obj, "__dict__", ()):
        raise ConfigurationError(
            f"This {type(obj).__name__} is already instrumented, for guard "
            f"{obj._hopguard.name!r}. Call hopguard.instrument on it once."
        )
    obj._hopguard = guard
    return guard._config


def extend(obj: Any, mixin: type) -> None:
    """Put ``mixin`` ahead of one object's class, since Python looks for __call__ only there."""
    kind = type(obj)
    looks = {"__module__": kind.__module__, "__doc__": kind.__doc__}
    obj.__class__ = type(kind.__name__, (mixin, kind), looks)


def violation_in(error: BaseException | None) -> Violation | None:
    """Find the violation that an error is, wraps, or holds as a group of errors."""
    left, seen = [error], set()
    while left:
        if (error := left.pop()) is None or id(error) in seen:
            continue
        if isinstance(error, Violation):
            return error
        seen.add(id(error))
        grouped = getattr(error, "exceptions", None)
        left += [error.__cause__, *(grouped if isinstance(grouped, tuple) else ())]
    return None
