"""No cache serves what was made from another request's words, and healthy ones still hit."""

import pytest
from langchain_core.caches import InMemoryCache as ModelCache
from langgraph.cache.memory import InMemoryCache
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import CachePolicy, Command, interrupt

import hopguard
from hopguard.testing.conformance.teams import make_guard
from hopguard.testing.conformance.world import CARD, Agent, Say, World
from tests.frameworks.langgraph.driver import Model, Redact, ask, build_agent, driver
from tests.frameworks.langgraph.graphs import both, builder_of, saying, speaker

ANN, BOB = "I am Ann. Can I get a refund?", "I am Bob. Can I get a refund?"
SHARED = CachePolicy(key_func=lambda *_: "one key")
GUARD = make_guard()


def echoing():
    return World(Agent("a"), Agent("faq", lambda seen: Say(seen.said_by("user"))))


def with_node(world, work, style, checkpointer=None):
    builder = builder_of({"a": speaker(world, "a")}).add_node("faq", work, cache_policy=SHARED)
    return builder.add_edge("a", "faq").compile(checkpointer, cache=InMemoryCache())


def with_task(world, work, style, nested=False):
    first, inner = task(name="a")(speaker(world, "a")), task(name="faq", cache_policy=SHARED)(work)
    outer = task(name="outer", cache_policy=SHARED)(lambda state: inner(state).result())

    def flow(state):
        first(state).result()
        return (outer if nested else inner)(state).result()

    @task(name="faq", cache_policy=SHARED)
    async def awork(state):
        return work(state)

    async def aflow(state):
        await first(state)
        return await awork(state)

    return entrypoint(cache=InMemoryCache())(flow if style == "sync" else aflow)


def explaining(world, **options):
    model = Model(world=world, agent="faq", **options)
    return lambda _: {"messages": [model.invoke("Explain refunds.")]}


def answer(graph, text, style="sync"):
    return driver.once(graph, ask(text), style)["messages"][-1].text


each_kind = pytest.mark.parametrize("build", [with_node, with_task])


@both
@each_kind
def test_a_result_made_from_the_words_is_served_only_for_them(build, style):
    world, guard = echoing(), make_guard()
    graph = hopguard.instrument(build(world, explaining(world), style), guard)
    answers = [answer(graph, text, style) for text in (ANN, BOB, ANN)]
    assert (["Ann" in text for text in answers], len(world.seen_by("faq"))) == (
        [True, False, True],
        2,
    )
    with guard.request(ANN, constraints=[{"id": "R1", "description": "No jokes."}]):
        assert "No jokes." in answer(graph, ANN, style)


@both
@each_kind
def test_work_that_got_nothing_is_shared(build, style):
    ran = []
    graph = build(echoing(), lambda _: ran.append(1) or {"messages": ["Done."]}, style)
    for text in (ANN, BOB):
        driver.once(hopguard.instrument(graph, GUARD), ask(text), style)
    assert ran == [1]


@pytest.mark.parametrize("options", [{"verbatim": "withhold"}, {"mode": "observe"}])
def test_an_agent_that_got_no_words_is_shared(options):
    world = echoing()
    graph = hopguard.instrument(with_node(world, explaining(world), "sync"), make_guard(**options))
    assert answer(graph, ANN) == answer(graph, BOB)
    assert len(world.seen_by("faq")) == 1


def test_a_task_made_from_a_private_hit_is_private():
    world = echoing()
    graph = hopguard.instrument(with_task(world, explaining(world), "sync", nested=True), GUARD)
    assert ["Ann" in answer(graph, text) for text in (ANN, BOB, ANN)] == [True, False, True]


def test_a_node_that_read_the_words_before_a_pause_is_private():
    world = echoing()
    steps = {"say": explaining(world), "wait": lambda _: interrupt("?") and {}}
    inner = builder_of(steps, ("say", "wait")).compile()
    graph = hopguard.instrument(with_node(world, inner, "sync", InMemorySaver()), make_guard())
    for text in (ANN, BOB):
        for given in (ask(text), Command(resume=True)):
            # In a sync run, LangGraph 1.2.0 would cache the interrupt itself.
            state = driver.once(graph, given, "async", {"configurable": {"thread_id": text}})
    assert "Ann" not in str(state)


def test_a_hit_never_skips_the_apps_redactor():
    world = saying(a=[], faq=[])
    first = build_agent(world, "a", middleware=[Redact()])
    builder = StateGraph(MessagesState).add_node("a", first, cache_policy=SHARED)
    builder.add_node("faq", explaining(world)).add_edge(START, "a").add_edge("a", "faq")
    graph = hopguard.instrument(builder.compile(cache=InMemoryCache()), make_guard())
    for _ in range(2):
        answer(graph, f"Refund my order to card {CARD}.")
    assert CARD not in str(world.seen)


def test_a_models_own_cache_is_keyed_by_what_it_reads():
    class Cached(Model):
        def _get_llm_string(self, **_):
            return "scripted"

    world = echoing()
    model = Cached(world=world, agent="faq", cache=ModelCache())
    nodes = {"a": speaker(world, "a"), "faq": lambda _: {"messages": [model.invoke("Explain.")]}}
    graph = hopguard.instrument(builder_of(nodes, ("a", "faq")).compile(), make_guard())
    assert ["Ann" in answer(graph, text) for text in (ANN, BOB, ANN)] == [True, False, True]
    assert len(world.seen_by("faq")) == 2
