"""The plugin as pytest finds it, through its entry point."""

APP = """
from hopguard import Guard, Handoff

guard = Guard(name="desk", max_hops=1)
guard.agent(lambda task: Handoff("b", task=task), name="a")
guard.agent(lambda task: "done", name="b")
"""


def test_it_imports_little_until_it_is_used(run_pytest):
    test = """
import sys

def test():
    assert "hopguard.testing" in sys.modules
    heavy = {"pydantic", "opentelemetry", "wrapt", "rich", "hopguard.core"}
    assert not heavy & set(sys.modules)
"""
    result = run_pytest("-p", "no:hypothesispytest", test_it=test)
    assert result.returncode == 0, result.stdout


def test_a_failure_shows_its_chain_once_and_none_of_our_code(run_pytest):
    test = """
from app import guard

def test_ours(chains):
    guard.run("a", "hello")
    chains.last.assert_path("a")

def test_plain(chains):
    assert guard.run("a", "hello") == "something else"
"""
    out = run_pytest("-rN", app=APP, test_it=test).stdout
    ours, plain = out.split("_ test_plain _")
    assert ours.count("hands to b  hop 1") == plain.count("hands to b  hop 1") == 1
    assert "_chains.py" not in out


def test_a_fault_that_never_happened_fails_its_test(run_pytest):
    test = """
from app import guard

def test_typo(faults):
    faults.bounce_back(by="bee")
    guard.run("a", "hello")
"""
    out = run_pytest(app=APP, test_it=test).stdout
    assert "bounce_back was never injected: no agent 'bee'" in out
    assert out.splitlines()[-1].startswith("1 failed in")
