"""No cache serves one request what was made from another's words, and each still hits."""

import pytest
from praisonaiagents import AgentFlow, Task, parallel
from praisonaiagents.llm.panel import PanelLLM

import hopguard
from hopguard.testing.conformance.teams import make_guard
from hopguard.testing.conformance.words import PAYMENT, delegating
from hopguard.testing.conformance.world import CARD, RULE, Agent, Say, World, redacted
from tests.frameworks.praisonai import provider
from tests.frameworks.praisonai.driver import LiteLLMDriver, driver

ANN, BOB = "I am Ann. Where is my parcel?", "I am Bob. Where is my parcel?"


def cached_flow(guard, *, nested=False, style="sync"):
    world = World(Agent("a", lambda seen: Say("Looked.")), Agent("b", lambda seen: Say(seen.text)))
    a, b = driver.build(world)
    flow = AgentFlow(steps=[a, parallel([b]) if nested else b], cache=True)
    hopguard.instrument(flow, guard)

    def ask(words, **options):
        a.chat_history, b.chat_history, before = [], [], len(world.seen)
        with guard.request(words, **options):
            answer = driver.run(flow, "Track the parcel.", style)
        return answer, [seen.agent for seen in world.seen[before:]]

    return ask


@pytest.mark.parametrize("style", ["sync", "async"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_step_made_from_restored_words_is_served_only_for_those_words(nested, style):
    ask = cached_flow(make_guard(), nested=nested, style=style)
    first, ran = ask(ANN)
    assert ANN in first and ran == ["a", "b"]
    answer, ran = ask(BOB)
    assert BOB in answer and ANN not in answer and ran == ["b"]
    assert ask(ANN) == (first, [])


def test_a_step_is_not_served_under_other_constraints():
    ask = cached_flow(make_guard())
    ask(ANN, constraints=[{"id": "R", "description": "No jokes."}])
    answer, ran = ask(ANN)
    assert "No jokes." not in answer and ran == ["a", "b"]


@pytest.mark.parametrize("options", [{"mode": "observe"}, {"verbatim": "withhold"}])
def test_a_step_that_got_no_words_is_everyones(options):
    ask = cached_flow(make_guard(**options))
    first, _ = ask(ANN)
    assert ask(BOB) == (first, [])


def test_a_cached_steps_redaction_holds_for_a_step_that_is_run_again():
    class Store(dict):
        set = dict.__setitem__

    world, store = World(Agent("a", redacts=True), Agent("b")), Store()
    a, b = driver.build(world)
    flow = AgentFlow(steps=[a, Task(name="b", action="Sum up.", agent=b)], cache=store)
    hopguard.instrument(flow, make_guard()).run(PAYMENT)
    store.popitem()
    flow.run(PAYMENT)
    assert [seen.agent for seen in world.seen] == ["a", "b", "b"]
    assert CARD not in world.seen[-1].text and redacted(PAYMENT) in world.seen[-1].text
    assert CARD not in str(store)


@pytest.mark.parametrize("style", ["sync", "async"])
def test_a_panels_cached_advice_is_made_from_nobodys_words(style):
    advised, using = [], LiteLLMDriver()
    adviser = provider.model(lambda messages: advised.append(messages) or (str(messages), []))
    panel = None
    for words in (ANN, BOB):
        world = delegating()
        boss, worker = using.build(world)
        panel = panel or PanelLLM(worker.llm, [f"openai/{adviser}"])
        panel.model, worker.llm_instance = worker.llm, panel
        using.run(hopguard.instrument(boss, make_guard()), words, style)
    (seen,) = world.seen_by("w1")
    assert (seen.text.count(ANN), seen.text.count(BOB), seen.text.count(RULE)) == (0, 1, 1)
    assert len(advised) == 1 and RULE not in str(advised)
