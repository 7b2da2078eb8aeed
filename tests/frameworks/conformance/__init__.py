"""One suite for every adapter. A framework's folder subclasses `Conformance` with its `Driver`."""

import pytest

pytest.register_assert_rewrite(
    *(f"{__name__}.{m}" for m in ("hops", "lifecycle", "tools", "words"))
)

from .driver import Driver  # noqa: E402
from .hops import HopCases  # noqa: E402
from .lifecycle import LifecycleCases  # noqa: E402
from .tools import ToolCases  # noqa: E402
from .words import WordCases  # noqa: E402


class Conformance(HopCases, ToolCases, WordCases, LifecycleCases):
    driver: Driver
