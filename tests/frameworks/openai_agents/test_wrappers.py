"""Another library's wrapper on `Runner` still runs, and the guard still holds."""

import functools
import inspect
from contextlib import contextmanager

import pytest
import wrapt
from agents import Runner

from hopguard.adapters.openai_agents import ADAPTER
from hopguard.testing.conformance.teams import make_guard
from hopguard.testing.conformance.world import REQUEST, Agent, Call, Delegate, World
from tests.frameworks.openai_agents.driver import driver

METHODS = {"sync": "run_sync", "async": "run", "stream": "run_streamed"}


def with_wrapt(name, calls):
    def wrapper(original, instance, args, kwargs):
        calls.append(name)
        return original(*args, **kwargs)

    wrapt.wrap_function_wrapper(Runner, name, wrapper)


def by_assignment(name, calls):
    original = getattr(Runner, name)

    @functools.wraps(original)
    def wrapper(*args, **kwargs):
        calls.append(name)
        return original(*args, **kwargs)

    setattr(Runner, name, wrapper)


@contextmanager
def wrapped(wrap, calls):
    before = {name: inspect.getattr_static(Runner, name) for name in METHODS.values()}
    for name in before:
        wrap(name, calls)
    theirs = {name: inspect.getattr_static(Runner, name) for name in before}
    try:
        yield
    finally:
        ADAPTER.uninstall()
        for name in before:
            assert inspect.getattr_static(Runner, name) is theirs[name]
            setattr(Runner, name, before[name])
        ADAPTER.uninstall()


@pytest.mark.parametrize("style", driver.styles)
@pytest.mark.parametrize("first", ["guard", "wrapper"])
@pytest.mark.parametrize("wrap", [with_wrapt, by_assignment])
def test_both_run_in_either_order(wrap, first, style):
    world = World(
        Agent("boss", [Call("delete_records"), Delegate("w1")], ("delete_records",), (), ("w1",)),
        Agent("w1", [Call("delete_records")], ("delete_records",)),
    )
    app, guard, calls = driver.team(world), make_guard(), []
    ADAPTER.uninstall()
    if first == "guard":
        driver.instrument(app, guard)
    with wrapped(wrap, calls):
        assert driver.run(driver.instrument(app, guard), REQUEST, style) == "boss is done"
    assert (world.ran, calls) == ([], [METHODS[style], "run"])
