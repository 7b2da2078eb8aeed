"""Another library's wrapper on a method that is patched during a run still runs."""

import pytest
import wrapt
from crewai import Crew
from crewai.agents.cache import CacheHandler
from crewai.tools import BaseTool

from hopguard.adapters.crewai import ADAPTER
from hopguard.testing.conformance.teams import handoff, make_guard
from hopguard.testing.conformance.world import REQUEST, Call
from tests.frameworks.crewai.driver import App, Model, driver, task

METHODS = [
    (Model, "call"),
    (Model.__base__, "_track_token_usage_internal"),
    (BaseTool, "format_output_for_agent"),
    (CacheHandler, "read"),
    (CacheHandler, "add"),
]


class OwnModel(Model):
    pass


class OwnCache(CacheHandler):
    pass


def serve(style):
    """Run a crew whose model, tools and cache all inherit the patched methods."""
    world = handoff(Call("read_records"), Call("delete_records"))
    app = App(world)
    agents = [app.agent(name, cache=True, cache_handler=OwnCache()) for name in world.agents]
    app.crew = Crew(agents=agents, tasks=[task(agent=agents[0])], cache=False)
    for agent in agents:
        agent.llm = OwnModel(model="scripted", respond=agent.llm.respond, native=agent.llm.native)
    driver.run(driver.instrument(app, make_guard()), REQUEST, style)
    assert {type(agent.agent_executor.tools_handler.cache) for agent in agents} == {OwnCache}
    assert world.ran_names == ["read_records"]
    assert world.seen_by("billing")[0].text.count(REQUEST) == 1


@pytest.fixture
def unpatched():
    ADAPTER.uninstall()
    before = [(owner, name, vars(owner)[name]) for owner, name in METHODS]
    yield
    ADAPTER.uninstall()
    for owner, name, method in before:
        # Take the wrapper off, and then the adapter's patches that were under it.
        if isinstance(wrapper := vars(owner)[name], wrapt.FunctionWrapper):
            setattr(owner, name, wrapper.__wrapped__)
        ADAPTER.uninstall()
        assert vars(owner)[name] is method


@pytest.mark.usefixtures("unpatched")
@pytest.mark.parametrize("style", driver.styles)
@pytest.mark.parametrize("first", ["guard", "wrapper"])
def test_a_wrapper_on_a_base_class_runs_in_either_order(first, style):
    called = set()

    def wrapper(original, instance, args, kwargs):
        called.add(original.__name__)
        return original(*args, **kwargs)

    if first == "guard":
        serve(style)
    for owner, name in METHODS:
        wrapt.wrap_function_wrapper(owner, name, wrapper)
    serve(style)
    assert called == {name for _, name in METHODS}
