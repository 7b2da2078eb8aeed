"""One pytest suite for every adapter. Subclass `Conformance`, and give it your `Driver`."""

import pytest

_CASES = (
    *("endings", "hops", "lifecycle", "loops", "outcomes", "patches", "pauses"),
    *("processes", "slips", "tools", "words"),
)
pytest.register_assert_rewrite(*(f"{__name__}.{module}" for module in _CASES))

from hopguard.testing.conformance.driver import Driver  # noqa: E402
from hopguard.testing.conformance.endings import EndingCases  # noqa: E402
from hopguard.testing.conformance.hops import HopCases  # noqa: E402
from hopguard.testing.conformance.lifecycle import LifecycleCases  # noqa: E402
from hopguard.testing.conformance.loops import LoopCases  # noqa: E402
from hopguard.testing.conformance.outcomes import OutcomeCases  # noqa: E402
from hopguard.testing.conformance.patches import PatchCases  # noqa: E402
from hopguard.testing.conformance.pauses import PauseCases  # noqa: E402
from hopguard.testing.conformance.processes import ProcessCases  # noqa: E402
from hopguard.testing.conformance.slips import SlipCases  # noqa: E402
from hopguard.testing.conformance.tools import ToolCases  # noqa: E402
from hopguard.testing.conformance.words import WordCases  # noqa: E402

__all__ = ["Conformance", "Driver"]


class Conformance(
    HopCases,
    ToolCases,
    EndingCases,
    LoopCases,
    WordCases,
    LifecycleCases,
    PauseCases,
    ProcessCases,
    OutcomeCases,
    SlipCases,
    PatchCases,
):
    """Every case, in each of the driver's styles."""
