"""From Python 3.14 an annotation may name what is defined later, or only for a type checker."""

import inspect
import sys
from typing import TYPE_CHECKING

import pytest

from hopguard import Guard, Handoff, HandoffPackage, ToolBlocked
from tests.watching import TEXT

if TYPE_CHECKING:
    from sqlite3 import Cursor

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are read at once")


def test_every_decorator_takes_them_and_a_package_is_still_filled_in():
    guard = Guard(max_hops=1)

    @guard.tool
    def count(rows: Cursor | None = None) -> Cursor:
        return 3

    class Desk:
        @guard.agent
        def triage(self, task: str) -> Desk | Handoff:  # noqa: F821
            return Handoff("billing")

    @guard.agent
    def billing(task: str, package: HandoffPackage | None, rows: Cursor | None = None):
        return package.sender, count()

    @guard.workflow
    def serve(prompt: str, rows: Cursor | None = None):
        Desk().triage(prompt)
        return billing(prompt)

    assert serve(TEXT) == ("triage", 3)
    assert list(inspect.signature(billing).parameters) == ["task", "rows"]


def test_a_condition_checks_a_type_that_is_defined_after_the_tool():
    pytest.importorskip("cel_expr_python")
    guard = Guard(max_hops=1, constraints=[{"id": "C1", "forbids": "pay", "when": "args.n == 5"}])

    @guard.tool
    def pay(n: Amount, rows: Cursor | None = None):  # noqa: F821
        return n

    Amount = int  # noqa: F841
    with guard.request(TEXT):
        assert pay(4) == 4
        with pytest.raises(ToolBlocked, match="doesn't fit its annotation"):
            pay("5")
