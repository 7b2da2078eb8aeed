"""Gives the guard's refusal as the result of a call whose tool doesn't exist."""

from __future__ import annotations

from typing import Any


class UnknownTools:
    """The run's ``tool_error_formatter``, which gives the guard's refusals as results.

    A call that the guard hasn't refused goes to the app's own formatter.
    """

    def __init__(self, theirs: Any) -> None:
        # An agent that is used as a tool inherits its caller's formatter.
        self._theirs: Any = theirs._theirs if isinstance(theirs, UnknownTools) else theirs
        self.refused: dict[str, str] = {}  # the results of this turn's refused calls, by call ID

    def __deepcopy__(self, memo: object) -> UnknownTools:
        return self

    def __call__(self, error: Any) -> Any:
        ours = self.refused.get(error.call_id)
        return self._theirs(error) if ours is None and self._theirs else ours
