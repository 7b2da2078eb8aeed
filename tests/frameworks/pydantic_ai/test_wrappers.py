"""Another library's wrappers on the run methods still run, and the guard still holds."""

import functools

import pytest
import wrapt
from pydantic_ai import Agent
from pydantic_ai.agent import AbstractAgent

from hopguard.adapters._kit.patching import Replacements
from hopguard.adapters.pydantic_ai import ADAPTER
from hopguard.testing.conformance.teams import handoff, make_guard, serve
from hopguard.testing.conformance.world import REQUEST, Call
from tests.frameworks.pydantic_ai.driver import driver

METHODS = ("run", "run_sync", "run_stream", "run_stream_sync", "run_stream_events", "iter")


def with_wrapt(calls, method):
    def wrapper(original, instance, args, kwargs):
        calls.append(method.__name__)
        return original(*args, **kwargs)

    return wrapt.FunctionWrapper(method, wrapper)


def by_assignment(calls, method):
    @functools.wraps(method)
    def wrapper(*args, **kwargs):
        calls.append(method.__name__)
        return method(*args, **kwargs)

    return wrapper


@pytest.mark.parametrize("style", driver.styles)
@pytest.mark.parametrize("first", ["guard", "wrapper"])
@pytest.mark.parametrize("wrap", [with_wrapt, by_assignment])
@pytest.mark.parametrize("owner", [Agent, AbstractAgent])  # `Agent` inherits all but `iter`
def test_both_run_in_either_order(owner, wrap, first, style):
    theirs, calls = Replacements(), []
    ADAPTER.uninstall()
    try:
        if first == "guard":
            ADAPTER.install()
        for name in METHODS:
            theirs.replace(owner, name, wrap, functools.partial(wrap, calls))
        driver.run(driver.team(handoff()), REQUEST, style)
        unguarded = calls.copy()
        calls.clear()
        world = handoff(Call("read_records"), Call("delete_records"))
        assert "is done" in serve(driver, world, make_guard(), style)
    finally:
        ADAPTER.uninstall()
        theirs.undo()
        ADAPTER.uninstall()
    assert world.ran_names == ["read_records"]
    assert calls == unguarded != []
