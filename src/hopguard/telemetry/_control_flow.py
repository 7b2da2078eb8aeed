"""The exceptions that a framework uses to steer a run, such as a pause for a person."""

from __future__ import annotations

from hopguard.core.errors import ConfigurationError

_declared: set[type[BaseException]] = set()


def declare_control_flow(*exceptions: type[BaseException]) -> None:
    """Name the exceptions that a framework uses to pause or jump, and that aren't failures.

    A tool, agent or workflow span isn't marked as an error when one of these exceptions, or a
    subclass, passes through it.

    Raises:
        ConfigurationError: An argument isn't an exception class.
    """
    for kind in exceptions:
        if not (isinstance(kind, type) and issubclass(kind, BaseException)):
            raise ConfigurationError(f"declare_control_flow takes exception classes, not {kind!r}.")
    _declared.update(exceptions)


def is_control_flow(error: BaseException) -> bool:
    """Whether it is a declared exception, or a group of nothing else."""
    if isinstance(error, tuple(_declared)):
        return True
    # By name, since before Python 3.11 a task group raises a backport's class.
    is_group = any(kind.__name__ == "BaseExceptionGroup" for kind in type(error).__mro__)
    return is_group and all(map(is_control_flow, getattr(error, "exceptions", ())))


def is_failure(error: BaseException | None) -> bool:
    """Whether an error is a failure. Control flow isn't, nor is cancellation (as in OTel)."""
    return isinstance(error, Exception) and not is_control_flow(error)
