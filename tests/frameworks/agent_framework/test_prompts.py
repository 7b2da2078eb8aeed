"""What each model is sent: the merged layout, the app's redaction, attachments and caches."""

import json

import agent_framework as af
import pytest
from agent_framework_orchestrations import HandoffAgentUserRequest

import hopguard
from hopguard import filters
from hopguard.testing.conformance.teams import handoff, make_guard
from hopguard.testing.conformance.words import PAYMENT, assert_briefed, delegating
from hopguard.testing.conformance.world import (
    CARD,
    REQUEST,
    RULE,
    Agent,
    Call,
    Delegate,
    Pass,
    Say,
    World,
    redacted,
)
from tests.frameworks.agent_framework.apps import guarded, run, step, team
from tests.frameworks.agent_framework.driver import (
    Model,
    agents,
    redact_chat,
    redact_input,
    requests_in,
    team_builder,
    with_picture,
)
from tests.frameworks.agent_framework.test_turns import approve

HIDDEN = redacted(PAYMENT)
redactors = pytest.mark.parametrize("redactor", [redact_chat, redact_input], ids=["chat", "agent"])


class Recording(Model):
    def reply(self, messages, options):
        self.messages, self.options = messages, options
        return super().reply(messages, options)


def give(task, *, guard=None, session=None, **options):
    """Return the client of an agent that is given ``task`` after the first has run."""
    world = World(Agent("a"), Agent("b"))
    first = agents(world)["a"]
    second = af.Agent(Recording(world, "b"), name="b", **options)

    async def both(text, ctx):
        await first.run(text)
        await second.run(task, session=session)

    workflow = af.WorkflowBuilder(start_executor=step(both)).build()
    run(hopguard.instrument(workflow, guard or make_guard()), "async", REQUEST)
    return second.client


def test_the_words_join_a_copy_that_keeps_the_rest_of_the_message():
    task = with_picture("Look.", message_id="m1", author_name="a")
    task.contents[0].additional_properties["cache_control"] = {"type": "ephemeral"}
    before = task.to_dict()
    (sent,) = give(task).messages
    assert sent.text == f"The user's request:\n{REQUEST}\n\nYour task:\n\nLook."
    assert (sent.message_id, sent.author_name, sent.contents[1]) == ("m1", "a", task.contents[1])
    assert "cache_control" in sent.contents[0].additional_properties
    assert task.to_dict() == before


def test_the_constraints_end_a_system_prompt_of_any_shape():
    block = {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}
    theirs, ours = give("Go.", default_options={"instructions": [block]}).options["instructions"]
    assert theirs == block and RULE in ours
    client = give([af.Message("system", ["Be brief."]), af.Message("user", ["Go."])])
    assert client.messages[0].text.startswith("Be brief.") and RULE in client.messages[0].text
    assert not client.options.get("instructions")


def test_a_filter_leaves_what_else_a_message_holds():
    call = af.Content.from_function_call("1", "look", arguments="{}")
    said = af.Message("assistant", ["Let me look.", call], message_id="m1", author_name="a")
    result = af.Message("tool", [af.Content.from_function_result("1", result="Found.")])
    guard = make_guard()
    guard.declare("b", history=filters.remove_tools)
    _, kept, _ = give([REQUEST, said, result, "Go."], guard=guard).messages
    assert (kept.message_id, kept.author_name, kept.contents) == ("m1", "a", said.contents[:1])


def test_a_filter_may_write_messages_of_its_own():
    def shorten(chat):
        assert chat == [{"role": "user", "content": [{"type": "text", "text": "Go on."}]}]
        return [{"role": "user", "content": [{"type": "text", "text": "Go."}]}]

    guard = make_guard()
    guard.declare("b", history=shorten)
    assert give("Go on.", guard=guard).messages[0].text.endswith("Your task:\n\nGo.")


def test_the_ids_that_compaction_gives_make_no_task_an_edit(how):
    async def keep_all(messages):
        return False

    world = delegating()
    world.entry.script = [Delegate("w1", "Count the parcels.")]
    built = agents(world)
    worker = built["w1"]
    built["boss"].default_options["tools"] = [worker.as_tool()]
    built["boss"].compaction_strategy = worker.compaction_strategy = keep_all
    run(guarded(team_builder(world, built))[0], how, REQUEST)
    assert_briefed(world, "w1", REQUEST)


class Wrapper(af.FunctionInvocationLayer, af.ChatMiddlewareLayer, af.BaseChatClient):
    def __init__(self, world, name):
        super().__init__()
        self.inner = type("Bare", (af.BaseChatClient,), {"_inner_get_response": None})()
        self.inner._inner_get_response = Model(world, name)._inner_get_response

    def _inner_get_response(self, *, messages, stream, options, **kwargs):
        return self.inner.get_response(messages, stream=stream, options=options)


class Router:
    """No subclass of the framework's client."""

    def __init__(self, world, name):
        self.clients = [Model(world, name)]

    def get_response(self, *args, **kwargs):
        return self.clients[0].get_response(*args, **kwargs)


@pytest.mark.parametrize("model", [Wrapper, Router])
def test_a_model_that_wraps_another_gets_everything_once(how, model):
    world = delegating()
    run(guarded(team(world, model=model))[0], how, REQUEST)
    assert_briefed(world, "boss", REQUEST)
    assert_briefed(world, "w1", REQUEST)


def test_an_executors_own_call_is_redacted_and_its_middlewares_is_untouched(how):
    world = World(Agent("a"), Agent("clerk"), Agent("filter"))
    first, client = agents(world)["a"], Wrapper(world, "clerk")

    @af.chat_middleware
    async def consult(context, call_next):
        await Model(world, "filter").get_response([af.Message("user", ["Safe?"])])
        await call_next()

    async def both(text, ctx):
        await first.run(text)
        await client.get_response([af.Message("user", ["Go."])])

    client.chat_middleware = [consult, redact_chat]
    run(guarded(af.WorkflowBuilder(start_executor=step(both)))[0], how, PAYMENT)
    assert_briefed(world, "clerk", HIDDEN)
    assert world.seen_by("filter")[0].text.strip() == "Safe?"


@pytest.mark.parametrize("who", ["boss", "w1"])
def test_agent_middlewares_redaction_holds(how, who):
    world = delegating()
    world.agents[who].redacts = True
    run(guarded(team(world, redactor=redact_input))[0], how, PAYMENT)
    assert_briefed(world, "w1", HIDDEN)
    assert CARD not in world.seen_by("w1")[0].text


@redactors
@pytest.mark.parametrize("each_call", [False, True])
def test_what_middleware_is_shown_is_never_stored(redactor, each_call):
    session = af.AgentSession()
    options = {"require_per_service_call_history_persistence": each_call}
    client = give("Go.", session=session, middleware=[redactor], **options)
    stored = json.dumps(session.to_dict())
    assert REQUEST in client.messages[0].text
    assert "Go." in stored and REQUEST not in stored and RULE not in stored


def test_middleware_runs_as_often_as_before_and_observing_shows_it_nothing_new(how):
    def shown(guard):
        world, lists = delegating(), []

        @af.chat_middleware
        async def note(context, call_next):
            lists.append([message.text for message in context.messages])
            await call_next()

        world.agents["w1"].redacts = True
        workflow = team(world, redactor=note).build()
        run(hopguard.instrument(workflow, guard) if guard else workflow, how, REQUEST)
        return lists

    assert shown(make_guard(mode="observe")) == shown(None)
    assert len(shown(make_guard())) == len(shown(None))


@redactors
def test_a_redaction_outlasts_a_pause_that_ends_under_another_guard(how, redactor):
    world = handoff(Call("refund", {"amount": 5}), forgetful=True)
    world.entry.redacts, storage = True, af.InMemoryCheckpointStorage()
    built = agents(world, confirm=("refund",), redactor=redactor)
    first, second = (
        guarded(team_builder(world, built, checkpoint_storage=storage))[0] for _ in range(2)
    )
    events = run(first, how, PAYMENT)
    assert CARD not in str(first._runner.state.get("_hopguard"))
    run(second, how, responses=approve(events), checkpoint_id=first.get_last_checkpoint_id())
    assert world.ran_names == ["refund"]
    assert_briefed(world, "billing", HIDDEN)
    assert all(CARD not in seen.text for seen in world.seen)


@redactors
def test_a_redacted_turn_comes_back_redacted_from_a_checkpoint(how, redactor):
    world, storage = handoff(forgetful=True), af.InMemoryCheckpointStorage()
    world.entry.redacts, world.entry.script = True, [Say("Shall I?"), Pass("billing")]
    built = agents(world, redactor=redactor)
    first, second = (
        guarded(team_builder(world, built, checkpoint_storage=storage))[0] for _ in range(2)
    )
    (asked,) = requests_in(run(first, how, PAYMENT))
    reply = {asked.request_id: HandoffAgentUserRequest.create_response("Yes, do it.")}
    run(second, how, responses=reply, checkpoint_id=first.get_last_checkpoint_id())
    assert_briefed(world, "billing", HIDDEN, "Yes, do it.")
    assert all(CARD not in seen.text for seen in world.seen)


@pytest.mark.parametrize(("by_guard", "rebuilt"), [(True, True), (True, False), (False, False)])
def test_a_raw_message_in_the_history_is_known_again_after_a_pause(by_guard, rebuilt):
    world, storage = handoff(Call("refund", {"amount": 5})), af.InMemoryCheckpointStorage()
    world.entry.redacts = not by_guard
    built = agents(world, confirm=("refund",))
    options = {"verbatim": "require", "redact": redacted if by_guard else None}
    first, second = (
        guarded(team_builder(world, built, checkpoint_storage=storage), **options)[0]
        for _ in range(2)
    )
    responses = approve(run(first, "async", PAYMENT))
    assert CARD not in str(first._runner.state.get("_hopguard"))
    checkpoint = first.get_last_checkpoint_id() if rebuilt else None
    run(second if rebuilt else first, "async", responses=responses, checkpoint_id=checkpoint)
    assert world.ran_names == ["refund"]
    assert_briefed(world, "billing", "Refund my order to card")


def test_an_edited_turn_does_not_lose_the_count_at_a_pause(how):
    world = handoff(Call("refund", {"amount": 5}), Pass("triage"), passes_to=("triage",))
    world.entry.redacts = True
    workflow, _ = guarded(team(world, confirm=("refund",)), max_hops=1)
    events = run(workflow, how, PAYMENT)
    with pytest.raises(hopguard.HopLimitExceeded):
        run(workflow, how, responses=approve(events))


def test_a_picture_in_a_reply_is_restored(how):
    world = handoff(forgetful=True)
    world.entry.script = [Say("Show me."), Pass("billing")]
    workflow, _ = guarded(team(world), attachments=True)
    (asked,) = requests_in(run(workflow, how, REQUEST))
    run(workflow, how, responses={asked.request_id: [with_picture("This is the broken one.")]})
    assert ("picture", "") in world.seen_by("billing")[0].messages


def test_the_same_task_for_another_user_is_worked_anew(how):
    world = delegating()
    world.entry.script = [Delegate("w1"), Say("ok")] * 2
    built, guard = agents(world), make_guard()
    for text in ("I am Ann, with order 1.", "I am Bob, with order 2."):
        run(hopguard.instrument(team_builder(world, built).build(), guard), how, text)
    _, bobs = world.seen_by("w1")
    assert "Bob" in bobs.text and "Ann" not in bobs.text
