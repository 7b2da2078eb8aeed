"""With a default guard and nothing instrumented, as under `hopguard run`."""

import asyncio
import sys

import pytest
from crewai import Crew
from crewai.lite_agent import LiteAgent
from pydantic import BaseModel

import hopguard
from hopguard import ConfigurationError, HopLimitExceeded, PingPongDetected, ToolLoopDetected
from hopguard.adapters.crewai import ADAPTER
from hopguard.testing.conformance.outcomes import outcomes
from hopguard.testing.conformance.teams import bouncing, make_guard
from hopguard.testing.conformance.world import REQUEST, RULE, Agent, Call, Say, World
from tests.frameworks.crewai.driver import App, driver, task
from tests.frameworks.crewai.flows import STYLES, crew_loop, flow_of, kick_off, newsroom, run_flow
from tests.pages import ROOT, run


@pytest.fixture
def install():
    yield lambda **options: ADAPTER.install(make_guard(**options))
    ADAPTER.install(None)


def names(spans, prefix):
    found = sorted(spans.get_finished_spans(), key=lambda span: span.start_time)
    return [span.name.removeprefix(prefix) for span in found if span.name.startswith(prefix)]


async def in_a_loop(agent, *args, **kwargs):
    return await agent.kickoff(*args, **kwargs)


KICKOFFS = {
    "kickoff": lambda agent, *args, **kwargs: agent.kickoff(*args, **kwargs),
    "kickoff_async": lambda agent, *a, **k: asyncio.run(agent.kickoff_async(*a, **k)),
    "akickoff": lambda agent, *a, **k: asyncio.run(agent.akickoff(*a, **k)),
    "in_a_loop": lambda agent, *a, **k: asyncio.run(in_a_loop(agent, *a, **k)),
}
each_kickoff = pytest.mark.parametrize("kickoff", KICKOFFS.values(), ids=KICKOFFS)


def clerk(script):
    world = World(Agent("clerk", script, tools=("read_records", "delete_records")))
    return world, App(world).agent("clerk")


@pytest.mark.parametrize("style", driver.styles)
def test_a_crew_is_guarded(style, install, spans):
    install(max_repeats=2)
    with pytest.raises(PingPongDetected):
        driver.run(driver.team(bouncing(driver)), REQUEST, style)
    assert outcomes(spans) == ["failed"]


@pytest.mark.parametrize("style", STYLES)
def test_a_flow_is_one_request(style, install, spans):
    install()
    assert run_flow(crew_loop(newsroom(approves_at=2))(), style) == "Published."
    with pytest.raises(HopLimitExceeded):
        run_flow(crew_loop(newsroom())(), style)
    assert outcomes(spans) == ["finished", "failed"]


@each_kickoff
def test_a_lone_agent_is_gated(kickoff, install, spans):
    install()
    world, agent = clerk([Call("delete_records"), Call("read_records")])
    assert kickoff(agent, REQUEST).raw == "clerk is done"
    assert world.ran_names == ["read_records"] and RULE in world.seen[0].said_by("system")
    assert world.seen[0].text.count(REQUEST) == 1
    assert (outcomes(spans), names(spans, "invoke_agent ")) == (["finished"], ["clerk"])


def test_a_lone_agent_with_no_tools_is_seen(install, spans):
    install()
    App(newsroom()).agent("critic").kickoff(REQUEST)
    assert names(spans, "invoke_agent ") == ["critic"]


@each_kickoff
def test_a_lone_agents_tool_loop_is_stopped(kickoff, install):
    class Rows(BaseModel):
        count: int

    _, agent = clerk(lambda seen: Call("read_records"))
    install(max_tool_repeats=2)
    with pytest.raises(ToolLoopDetected):
        kickoff(agent, REQUEST)
    install(max_tool_repeats=2, fallback_message="Please call us.")
    assert kickoff(agent, REQUEST).raw == "Please call us."
    with pytest.raises(ToolLoopDetected):
        kickoff(agent, REQUEST, response_format=Rows)


def test_a_lone_agents_delegate_gets_the_last_user_message(install, spans):
    world = newsroom(script=[Call("consult")], tools=("consult",))

    def consult() -> str:
        """Ask the critic."""
        return App(world).agent("critic").kickoff("Have a look.").raw

    world.tools["consult"] = consult
    install()
    chat = [("user", "My address is private."), ("assistant", "Noted."), ("user", REQUEST)]
    App(world).agent("writer").kickoff([{"role": r, "content": text} for r, text in chat])
    read = world.seen_by("critic")[0].text
    assert REQUEST in read and "private" not in read
    assert names(spans, "handoff ") == ["writer -> critic"]


def test_a_task_that_is_run_with_no_crew_is_gated(install):
    install()
    world, agent = clerk([Call("delete_records")])
    assert task("Tidy up.", agent).execute_sync().raw == "clerk is done"
    assert world.ran == []


def test_with_no_default_a_lone_agent_is_left_alone(install, spans):
    ADAPTER.install(None)
    world, agent = clerk([Call("delete_records")])
    agent.kickoff(REQUEST)
    assert world.ran_names == ["delete_records"] and outcomes(spans) == []


def test_a_flows_own_guard_comes_before_the_default(install):
    install(max_hops=0)
    flow = hopguard.instrument(crew_loop(newsroom(approves_at=2))(), make_guard(name="own"))
    assert flow.kickoff() == "Published."


@pytest.mark.filterwarnings("ignore:LiteAgent is deprecated")
def test_a_lite_agent_is_refused_unless_observing(install, caplog):
    llm = App(newsroom()).model("researcher")
    agent = LiteAgent(role="clerk", goal="Help.", backstory="You help.", llm=llm)
    install()
    with pytest.raises(ConfigurationError, match="LiteAgent"):
        agent.kickoff(REQUEST)
    install(mode="observe")
    assert agent.kickoff(REQUEST).raw == "researcher is done"
    assert "LiteAgent" in caplog.text


def writes_and_judges(seen):
    if "Ensure the following task result" not in seen.text:
        return Say("A draft.")
    return Say('{"valid": true, "feedback": null}')


def judge_agent(world):
    return lambda output: (bool(App(world).agent("critic").kickoff(output.raw)), output.raw)


def judge_crew(world):
    return lambda output: (bool(kick_off(world, "critic", "researcher")), output.raw)


def in_a_crew(world, guardrail):
    writer = App(world).agent("writer")
    return Crew(agents=[writer], tasks=[task("Write.", writer, guardrail=guardrail)]).kickoff().raw


def alone(world, guardrail):
    return App(world).agent("writer", guardrail=guardrail).kickoff("Write.").raw


PLACES = {
    "crew": in_a_crew,
    "agent": alone,
    "task": lambda w, g: task("Write.", App(w).agent("writer"), guardrail=g).execute_sync().raw,
    "async": lambda w, g: KICKOFFS["akickoff"](App(w).agent("writer", guardrail=g), "Write.").raw,
    "flow_crew": lambda *given: flow_of(lambda: in_a_crew(*given)).kickoff(),
    "flow_agent": lambda *given: flow_of(lambda: alone(*given)).kickoff(),
}
JUDGES = {"text": lambda world: "Be brief.", "agent": judge_agent, "crew": judge_crew}


@pytest.mark.parametrize(
    ("place", "judge"),
    # In an event loop, a guardrail function has no way to wait for an agent.
    [(p, j) for p in PLACES for j in JUDGES if p != "async" or j == "text"],
)
def test_a_guardrails_own_model_run_is_no_hop(place, judge, install, spans):
    install(max_hops=0, max_total_hops=0)
    world = newsroom(script=writes_and_judges)
    assert PLACES[place](world, JUDGES[judge](world)) == "A draft."
    assert len(world.seen) > 1 and names(spans, "invoke_agent ") == ["writer"]
    # A task with no crew has ended its request before its guardrail starts a crew.
    assert outcomes(spans) == ["finished"] * (2 if (place, judge) == ("task", "crew") else 1)


def test_a_delegates_guardrail_is_no_hop(install, spans):
    world = newsroom(script=writes_and_judges)
    world.agents["publisher"] = Agent("publisher", [Call("commission")], tools=("commission",))

    def commission() -> str:
        """Ask the writer."""
        return alone(world, "Be brief.")

    world.tools["commission"] = commission
    install(max_hops=1)
    kick_off(world, "publisher")
    assert len(world.seen_by("writer")) == 2
    assert names(spans, "handoff ") == ["publisher -> writer"]


def test_a_lone_agents_retry_is_no_hop(install, spans):
    install(max_hops=0, max_total_hops=0)
    assert alone(newsroom(), lambda output: (output.raw == "Try 2.", output.raw)) == "Try 2."
    assert (outcomes(spans), names(spans, "handoff ")) == (["finished"], [])


@pytest.mark.parametrize("judge", [judge_agent, judge_crew])
@pytest.mark.parametrize("place", ["crew", "agent", "flow_crew"])
def test_a_judge_with_tools_is_gated_and_free_of_max_hops(place, judge, install):
    install(max_hops=0)
    world = newsroom()
    world.agents["critic"] = Agent("critic", [Call("delete_records")], tools=("delete_records",))
    assert PLACES[place](world, judge(world)) == "Try 0."
    assert world.ran == [] and "did not run" in world.seen_by("critic")[-1].text


PROGRAM = """
import crewai
from hopguard import Guard
from hopguard.adapters.crewai import ADAPTER

ADAPTER.install(Guard(max_hops=1, on_violation=lambda violation: print(violation.path)))

from tests.frameworks.crewai.flows import crew_loop, newsroom

try:
    crew_loop(newsroom())().kickoff()
except RuntimeError as error:
    print(type(error).__name__)
"""


def test_it_can_be_installed_straight_after_the_import():
    printed = run([sys.executable, "-c", PROGRAM], ROOT)  # with the driver's variables
    assert "('writer', 'critic', 'writer', 'critic')" in printed and "HopLimitExceeded" in printed
