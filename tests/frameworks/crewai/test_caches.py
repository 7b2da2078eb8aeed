"""CrewAI's tool cache, which also holds coworkers' answers, serves no one another's words."""

import crewai
import pytest
from crewai.agents.cache import CacheHandler

import hopguard
from hopguard.testing.conformance.teams import make_guard
from hopguard.testing.conformance.world import Agent, Call, Delegate, Say, World
from tests.frameworks.crewai.driver import App, driver, task

ANN, BOB = "Refund my order, I am Ann Archer.", "Refund my order, I am Bob Baker."
styles = pytest.mark.parametrize("style", driver.styles)


def cached(action, guard, **options):
    """The boss does ``action`` and answers with the result. The worker repeats what it reads."""

    def boss(seen):
        result = seen.said_by("tool").partition("\n")[0]  # CrewAI may append a reminder
        return Say(result) if result else action

    world = World(
        Agent(
            "boss",
            boss,
            ("read_records", "ask"),
            delegates_to=("w1",),
        ),
        Agent("w1", lambda seen: Say(" ".join(seen.said_by("user").split()))),
    )

    def ask() -> str:
        """Ask an agent."""
        return app.agent("w1").kickoff("Look it up.").raw

    world.tools["ask"] = ask
    app = App(world)
    agents = [app.agent("boss", **options), app.agent("w1")]
    crew = crewai.Crew(agents=agents, tasks=[task(agent=agents[0])], cache=not options)
    app.crew = hopguard.instrument(crew, guard)
    return app


@styles
@pytest.mark.parametrize("action", [Delegate("w1"), Call("ask")], ids=["coworker", "tool"])
def test_an_answer_is_served_again_only_for_the_same_words(style, action):
    app = cached(action, make_guard())
    answers = [driver.run(app, text, style) for text in (ANN, BOB, ANN)]
    assert ["Archer" in answer for answer in answers] == [True, False, True]
    assert "Baker" in answers[1] and len(app.world.seen_by("w1")) == 2


def test_words_that_redact_alike_share_no_answer():
    app = cached(Delegate("w1"), make_guard(redact=lambda text: text.partition(",")[0]))
    for text in (ANN, BOB):
        driver.run(app, text, "sync")
    assert len(app.world.seen_by("w1")) == 2


def test_an_answer_is_served_again_only_under_the_same_constraints():
    app = cached(Delegate("w1"), guard := make_guard())
    for rule in ("No jokes.", "No puns.", "No jokes."):
        with guard.request(ANN, constraints=[{"id": "R1", "description": rule}]):
            assert rule in driver.run(app, "Help.", "sync")
    assert len(app.world.seen_by("w1")) == 2


@styles
def test_a_plain_tools_result_is_everyones(style):
    app = cached(Call("read_records"), make_guard())
    assert all("3 rows" in driver.run(app, text, style) for text in (ANN, BOB))
    assert len(app.world.ran) == 1


@pytest.mark.parametrize("options", [{"verbatim": "withhold"}, {"mode": "observe"}])
def test_an_answer_made_from_no_words_is_everyones(options):
    app = cached(Delegate("w1"), make_guard(**options))
    assert all("Archer" not in driver.run(app, text, "sync") for text in (ANN, BOB))
    assert len(app.world.seen_by("w1")) == 1


@pytest.mark.parametrize("calls_base", [False, True])
def test_the_apps_own_cache_class_is_covered(calls_base):
    store = {}

    class Shared(CacheHandler):
        def add(self, tool, input, output):
            store[tool, input] = output
            super().add(tool=tool, input=input, output=output)

        def read(self, tool, input):
            return super().read(tool=tool, input=input) if calls_base else store.get((tool, input))

    driver.run(cached(Call("read_records"), make_guard()), ANN, "sync")  # wraps the base class
    app = cached(Delegate("w1"), make_guard(), cache=True, cache_handler=Shared())
    answers = [driver.run(app, text, "sync") for text in (ANN, BOB, ANN)]
    assert ["Archer" in answer for answer in answers] == [True, False, True]
    assert len(app.world.seen_by("w1")) == len(store) == 2 and "Archer" not in str(list(store))
