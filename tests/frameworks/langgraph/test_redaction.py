"""What the app's own middleware hides from a model, the guard never brings back."""

import pytest
from langchain.agents.middleware import PIIMiddleware, before_agent, before_model, wrap_model_call
from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.prebuilt import create_react_agent
from langgraph_swarm import create_swarm

import hopguard
from hopguard.testing.conformance.teams import handoff, make_guard
from hopguard.testing.conformance.world import (
    CARD,
    RULE,
    Agent,
    Call,
    Delegate,
    Say,
    World,
    redacted,
)
from tests.frameworks.langgraph.driver import (
    APPROVE,
    Model,
    Redact,
    as_tool,
    ask,
    build_agent,
    driver,
    scrubbed,
)
from tests.frameworks.langgraph.graphs import THREAD, both, builder_of, saying, speaker

START, TASK = "Refund my order to card", "Refund the last order."
PAYMENT = f"{START} {CARD} today."
TOOLS = ("read_records", "refund")


def by_id(state, runtime=None):
    said = (m for m in state["messages"] if m.type == "human")
    return {"messages": [HumanMessage(redacted(m.text), id=m.id) for m in said]}


def anew(state, runtime=None):
    return {"messages": [RemoveMessage(REMOVE_ALL_MESSAGES), *scrubbed(state["messages"])]}


def in_place(state, runtime=None):
    for message in state["messages"]:
        message.content = redacted(message.content)


REDACTORS = {
    **{way: PIIMiddleware("credit_card", strategy=way) for way in ("redact", "mask", "hash")},
    **{hook.__name__: before_model(hook) for hook in (by_id, anew, in_place)},
    "before_agent": before_agent(by_id),
    "wrap_model_call": Redact(),
}
each_redactor = pytest.mark.parametrize("redactor", REDACTORS.values(), ids=REDACTORS)


def team(boss=(), worker=(), script=None, work=(), confirm=(), **options):
    world = World(Agent("boss", script or [Delegate("w1")]), Agent("w1", list(work), tools=TOOLS))
    w1 = build_agent(world, "w1", middleware=worker, confirm=confirm)
    return world, build_agent(world, "boss", extra=[as_tool(w1)], middleware=boss, **options)


def run(graph, given, style="sync", **options):
    return driver.once(hopguard.instrument(graph, make_guard(**options)), given, style, THREAD)


def assert_hidden(world, name):
    assert world.seen_by(name)
    for seen in world.seen_by(name):
        assert (CARD in seen.text, seen.text.count(START)) == (False, 1), seen


@both
@each_redactor
@pytest.mark.parametrize("who", ["boss", "worker"])
def test_a_delegate_gets_the_redacted_words(redactor, who, style):
    world, graph = team(**{who: [redactor]}, work=[Call("read_records")])
    run(graph, ask(PAYMENT), style)
    assert_hidden(world, "w1")
    assert [seen.text.count(TASK) for seen in world.seen_by("w1")] == [1, 1]


@each_redactor
def test_a_swarms_receiver_reads_only_what_its_middleware_left(redactor):
    world = handoff()
    agents = [build_agent(world, "triage"), build_agent(world, "billing", middleware=[redactor])]
    run(
        create_swarm(agents, default_active_agent="triage").compile(),
        ask(PAYMENT),
        verbatim="require",
    )
    assert_hidden(world, "billing")


def test_a_delegate_that_blocks_cards_is_not_stopped_by_words_that_it_never_had():
    world, graph = team(worker=[PIIMiddleware("credit_card", strategy="block")])
    run(graph, ask(PAYMENT))
    assert_hidden(world, "w1")


def test_middleware_that_checks_only_the_output_edits_nothing():
    world, graph = team(worker=[PIIMiddleware("credit_card", apply_to_input=False)])
    run(graph, ask(PAYMENT))
    assert PAYMENT in world.seen_by("w1")[0].text


@each_redactor
def test_what_a_hook_is_shown_is_never_stored(redactor):
    saver = InMemorySaver()
    run(team(worker=[redactor], checkpointer=saver)[1], ask(PAYMENT))
    inner = [saved for saved in saver.list(None) if saved.config["configurable"]["checkpoint_ns"]]
    assert inner and START not in str(inner)
    assert max(str(saved.checkpoint["channel_values"]).count(TASK) for saved in inner) == 1


@pytest.mark.parametrize("hook", [before_agent, before_model])
def test_a_guardrail_runs_once_and_finds_the_task_at_either_end(hook):
    read = []

    def guardrail(state, runtime):
        read.append((state["messages"][0].text, state["messages"][-1].text))

    run(team(worker=[hook(guardrail)])[1], ask(PAYMENT))
    assert read == [(TASK, TASK)]


@pytest.mark.filterwarnings("ignore:create_react_agent")
@pytest.mark.parametrize(
    "hook", [anew, lambda state: {"llm_input_messages": scrubbed(state["messages"])}]
)
def test_a_pre_model_hook_holds_on_a_delegate(hook):
    world = World(Agent("boss", [Delegate("w1")]), Agent("w1"))
    w1 = create_react_agent(Model(world=world, agent="w1"), [], pre_model_hook=hook, name="w1")
    run(build_agent(world, "boss", extra=[as_tool(w1)]), ask(PAYMENT))
    assert_hidden(world, "w1")


def test_a_node_that_redacts_the_state_holds():
    world = saying(a=[], b=[])
    nodes = {"clean": by_id, "a": speaker(world, "a")}
    nodes["b"] = lambda _: speaker(world, "b")({"messages": TASK})
    run(builder_of(nodes, ("clean", "a"), ("a", "b")).compile(), ask(PAYMENT))
    assert_hidden(world, "b")


@both
def test_a_model_that_middleware_calls_is_left_alone(style):
    helper = saying(judge=[])
    judge = Model(world=helper, agent="judge")

    def consult(request, handler):
        judge.invoke("Is it safe?")
        return handler(request)

    async def aconsult(request, handler):
        await judge.ainvoke("Is it safe?")
        return await handler(request)

    world, graph = team(worker=[wrap_model_call(consult if style == "sync" else aconsult)])
    run(graph, ask(PAYMENT), style)
    assert [seen.text for seen in helper.seen] == ["Is it safe?"]
    assert world.seen_by("w1")[0].text.count(RULE) == 1


@both
@pytest.mark.parametrize("name", ["redact", "by_id", "wrap_model_call"])
def test_an_edit_outlasts_a_pause_that_another_process_resumes(name, style):
    saver, work = InMemorySaver(), [Call("refund", {"amount": 5})]
    world, graph = team([REDACTORS[name]], work=work, confirm=["refund"], checkpointer=saver)
    for given in (ask(PAYMENT), APPROVE):
        driver.once(
            hopguard.instrument(graph.builder.compile(saver, name="boss"), make_guard()),
            given,
            style,
            THREAD,
        )
    assert world.ran_names == ["refund"]
    assert_hidden(world, "w1")


@pytest.mark.parametrize("durability", ["async", "exit"])
@pytest.mark.parametrize("same_process", [True, False])
def test_an_earlier_turn_stays_edited_where_no_redactor_reads_it(
    same_process, durability, tmp_path
):
    handed = []
    guard = make_guard(on_handoff=handed.append, earlier_turns=3)
    with SqliteSaver.from_conn_string(str(tmp_path / "db")) as saver:
        turns = [(PAYMENT, [Redact()]), ("Wait.", []), ("Well.", []), ("Yes, do it.", [])]
        for text, middleware in turns:
            script = [Delegate("w1") if text.startswith("Yes") else Say("Shall I?")]
            world, graph = team(middleware, script=script, checkpointer=saver)
            guard = guard if same_process else make_guard(on_handoff=handed.append, earlier_turns=3)
            hopguard.instrument(graph, guard).invoke(ask(text), THREAD, durability=durability)
        assert "hopguard" not in str(list(graph.get_state_history(THREAD)))
    assert_hidden(world, "w1")
    assert handed[-1].earlier == (redacted(PAYMENT), "Wait.", "Well.")


def test_observing_shows_hooks_nothing_more_and_notes_nothing():
    saver, sizes = InMemorySaver(), []
    count = before_model(lambda state, runtime: sizes.append(len(state["messages"])))
    run(team([Redact()], [count], checkpointer=saver)[1], ask(PAYMENT), mode="observe")
    assert sizes == [1] and "hopguard" not in str(list(saver.list(None)))
