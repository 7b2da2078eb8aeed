import pytest

APP = """
from contextlib import suppress
from hopguard import Constraint, Guard, Handoff, ToolBlocked

def build():
    rules = [
        Constraint(id="no-erase", forbids="erase"),
        Constraint(id="ask-first", forbids="mail", unless_approved=True),
        Constraint(id="prose", description="Be kind."),
    ]
    guard = Guard(name="desk", max_hops=2, constraints=rules, approver=lambda call: True)
    erase, mail = (guard.tool(lambda: None, name=name) for name in ("erase", "mail"))
    guard.agent(lambda task: Handoff(task), name="a", hands_to=["b", "c"])
    guard.agent(lambda task: mail(), name="b")

    @guard.agent
    def c(task):
        with suppress(ToolBlocked):
            erase()

    return guard
"""
TESTS = """
from app import build

def test_one():
    build().run("a", "b")

def test_two():
    build().run("a", "c")
"""


def test_nothing_is_said_unless_asked(run_pytest):
    result = run_pytest(app=APP, test_it=TESTS)
    assert result.returncode == 0
    assert "hopguard" not in result.stdout


@pytest.mark.parametrize(
    ("option", "status"), [("--hopguard-coverage", 0), ("--hopguard-require-coverage", 1)]
)
def test_gaps_are_listed(run_pytest, option, status):
    result = run_pytest(option, "-k", "one", app=APP, test_it=TESTS)
    assert result.returncode == status
    assert (
        "desk: 1 of 2 routes taken, 1 of 2 constraints fired\n"
        "  never taken: a -> c\n"
        "  never fired: no-erase\n"
    ) in result.stdout


@pytest.mark.parametrize("workers", ["0", "2"])
def test_full_coverage_passes(run_pytest, workers):
    result = run_pytest("--hopguard-require-coverage", "-n", workers, app=APP, test_it=TESTS)
    assert result.returncode == 0
    assert "desk: 2 of 2 routes taken, 2 of 2 constraints fired" in result.stdout


def test_a_guard_that_no_test_uses(run_pytest):
    test = "from app import build\nguard = build()\ndef test(): pass"
    result = run_pytest("--hopguard-require-coverage", app=APP, test_it=test)
    assert result.returncode == 1
    assert "desk: 0 of 2 routes taken" in result.stdout


def test_no_guard_at_all(run_pytest):
    result = run_pytest("--hopguard-require-coverage", test_it="def test(): pass")
    assert result.returncode == 1
    assert "The tests loaded no guard." in result.stdout
