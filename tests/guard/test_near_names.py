"""A rule whose name is slightly off does nothing, and the guard says so."""

import pytest

from hopguard import Guard
from hopguard.adapters import Run
from tests.watching import TEXT


def serve(guard, *agents, tool="look"):
    run = Run(guard, TEXT)
    run.call(lambda: [run.start_agent(name).call_tool(tool, {}).end() for name in agents])


@pytest.mark.parametrize(
    ("declared", "real"),
    [
        ("Refunds & Compensation", "Refunds and Compensation"),
        ("billing", "Billing Agent"),
        ("biling", "billing"),
        ("search_*", "Search_Web"),
        ("faq-bot", "FAQ bot"),
    ],
)
def test_an_agents_near_miss_is_named_once(declared, real, caplog):
    guard = Guard(max_hops=3)
    guard.declare(declared, tools=["look"])
    serve(guard, real, real)
    assert caplog.text.count(f"set for {declared!r}, and none for {real!r}") == 1
    assert [finding.subject for finding in guard.check(tools=["look"])] == [declared]


@pytest.mark.parametrize(
    "agents", [["worker2"], ["triage"], ["worker1", "workers1"]], ids=["number", "far", "both"]
)
def test_other_agents_are_no_slip(agents, caplog):
    guard = Guard(max_hops=3)
    guard.declare("worker1", tools=["look"])
    serve(guard, *agents)
    assert not caplog.records and not guard.check(tools=["look"])


@pytest.mark.parametrize("decorated", [False, True])
@pytest.mark.parametrize(
    ("forbids", "tool", "warns"),
    [
        ("delete_record", "delete_records", True),
        ("deleteRecords", "delete_records", True),
        ("delete_*", "Delete-Records", True),
        ("lock_account", "unlock_account", False),
        ("delete_*", "read_records", False),
    ],
)
def test_a_tools_near_miss_is_named(forbids, tool, warns, decorated, caplog):
    guard = Guard(max_hops=3, constraints=[{"id": "C1", "forbids": forbids}])
    guard.tool(lambda: None, name=tool) if decorated else serve(guard, "a", "b", tool=tool)
    assert caplog.text.count("Is that a slip?") == warns
