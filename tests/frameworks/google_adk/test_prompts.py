"""What a model is sent, beside ADK's instructions, callbacks, sessions and caches."""

import time
from types import SimpleNamespace
from typing import Any

import pytest
from google.adk.agents import SequentialAgent
from google.adk.agents.context_cache_config import ContextCacheConfig
from google.adk.models import FallbackModel, Gemini, LlmResponse, interactions_utils
from google.adk.models.gemini_context_cache_manager import GeminiContextCacheManager
from google.adk.plugins import BasePlugin
from google.adk.tools import AgentTool
from google.adk.workflow import START, Workflow
from google.genai import types

from hopguard import filters
from hopguard.testing.conformance.teams import handoff, make_guard
from hopguard.testing.conformance.words import NEXT, PAYMENT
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
from tests.frameworks.google_adk.apps import briefed, guarded, serve
from tests.frameworks.google_adk.driver import (
    PICTURE,
    Scripted,
    agent_of,
    driver,
    flatten,
    parts,
    redact,
)

OWN_RULE = [{"id": "R1", "description": "No jokes."}]


def office(*script):
    worker = Agent("w1", script, tools=("read_records",))
    return World(Agent("boss", [Delegate("w1")], delegates_to=("w1",)), worker)


def boss_of(world, **worker):
    return agent_of(world, "boss", tools=[AgentTool(agent_of(world, "w1", **worker))])


def stored(app):
    return app.runner.session_service.sessions["shop"]["user"]["c1"]


@pytest.mark.parametrize(
    "system",
    [
        types.Content(parts=[types.Part(text="Be brief.")]),
        {"parts": [{"text": "Be brief."}]},
        types.Part(text="Be brief."),
        ["Be ", "brief."],
    ],
)
def test_a_system_instruction_need_not_be_a_string(system):
    def configure(callback_context, llm_request):
        llm_request.config = config

    world, config = office(Call("read_records")), types.GenerateContentConfig()
    config.system_instruction = system
    before = repr(config.system_instruction)
    serve(world, boss_of(world, before_model_callback=configure))
    assert briefed(world, "w1") and repr(config.system_instruction) == before
    sent = world.seen_by("w1")[-1].said_by("system")
    assert sent.startswith("Be brief.\n\n") and RULE in sent


@pytest.mark.parametrize("history", [None, filters.keep_last(0)])
@pytest.mark.parametrize("static", [["Be brief."], ["Be brief.", PICTURE]])
def test_a_static_instruction_and_the_other_one_stay_whole(static, history):
    plain, world, guard = office(Call("read_records")), office(Call("read_records")), make_guard()
    guard.declare("w1", history=history)
    options = {"static_instruction": types.UserContent(static)}
    serve(plain, boss_of(plain, **options), make_guard(mode="observe"))
    serve(world, boss_of(world, **options), guard)
    assert briefed(world, "w1")
    for before, after in zip(plain.seen_by("w1"), world.seen_by("w1"), strict=True):
        assert after.said_by("system").startswith(before.said_by("system"))
        task = ("user", "Refund the last order.")
        theirs = [m for m in before.messages[1:] if m != task]
        assert [m for m in after.messages[1:] if m != task and REQUEST not in m[1]] == theirs


def test_beside_the_apps_cached_content_the_constraints_are_in_a_user_message():
    def use_cache(callback_context, llm_request):
        llm_request.config.cached_content = "cachedContents/manual"
        llm_request.config.system_instruction = None

    world = office()
    serve(world, boss_of(world, before_model_callback=use_cache))
    assert briefed(world, "w1") and not world.seen_by("w1")[0].said_by("system")


def test_a_model_that_wraps_another_gets_them_once():
    world = office(Call("read_records"))
    inner = Scripted(model="w1", respond=world.respond)
    serve(world, boss_of(world, model=FallbackModel(models=[inner])))
    assert briefed(world, "w1")


def test_a_filter_may_return_content_lists():
    def in_blocks(messages):
        return [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages]

    world, guard = handoff(), make_guard()
    guard.declare("billing", history=in_blocks)
    driver.run(driver.instrument(driver.team(world), guard), REQUEST, "async")
    (seen,) = world.seen_by("billing")
    assert briefed(world, "billing") and "Refund the last order." in seen.said_by("user")


def test_a_plugins_redaction_holds_and_it_runs_once_a_call():
    class Redact(BasePlugin):
        async def before_model_callback(self, **given):
            world.hooked.append("model")
            redact(**given)

    world = office(Call("read_records"))
    driver.run(guarded(world, boss_of(world), plugins=[Redact("redact")]), PAYMENT, "async")
    assert all(seen.text.count(redacted(PAYMENT)) == 1 for seen in world.seen)
    assert all(CARD not in seen.text for seen in world.seen)
    assert len(world.hooked) == len(world.seen) == 4


@pytest.mark.parametrize("style", driver.styles)
def test_a_redaction_holds_when_the_next_turn_starts_at_another_agent(style):
    billing = Agent("billing", [Say("Shall I?"), Delegate("w1")], delegates_to=("w1",))
    triage = Agent("triage", [Pass("billing")], passes_to=("billing",), redacts=True)
    world = World(triage, billing, Agent("w1"))
    app = driver.instrument(driver.team(world), make_guard())
    driver.run(app, PAYMENT, style, "c1")
    driver.run(driver.instrument(driver.rebuild(app), make_guard()), "Yes, do it.", style, "c1")
    (seen,) = world.seen_by("w1")
    assert redacted(PAYMENT) in seen.text and CARD not in seen.text


def test_a_redaction_holds_after_a_pause_that_another_guard_resumes():
    payer = Agent("pay", [Call("refund", {"amount": 5}), Delegate("w1")], ("refund",), (), ("w1",))
    triage = Agent("triage", [Pass("pay")], passes_to=("pay",), redacts=True)
    world = World(triage, payer, Agent("w1"))
    app = driver.instrument(driver.team(world, confirm=["refund"]), make_guard())
    paused = driver.start(app, PAYMENT, "async", "c1")
    driver.resume(driver.instrument(driver.rebuild(app), make_guard()), paused, "async")
    (seen,) = world.seen_by("w1")
    assert redacted(PAYMENT) in seen.text and CARD not in seen.text


@pytest.mark.parametrize(
    ("mode", "redacts", "notes"),
    [("enforce", True, 1), ("enforce", False, 0), ("observe", True, 0)],
)
def test_the_session_gains_only_the_edited_text(mode, redacts, notes):
    world = handoff(Call("read_records"), forgetful=True)
    world.entry.redacts = redacts
    app = driver.instrument(driver.team(world), make_guard(mode=mode))
    driver.run(app, PAYMENT, "stream", "c1")
    first, *rest = stored(app).events
    assert first.content.parts == [types.Part(text=PAYMENT)]
    noted = [event.custom_metadata for event in rest if event.custom_metadata]
    assert noted == [{"hopguard_edits": {first.id: redacted(PAYMENT)}}] * notes
    assert not any(text in repr(rest) for text in (CARD, RULE, "The user's request"))


def test_a_restored_picture_is_not_the_sessions_own_part():
    class Rewrites(Scripted):
        def generate_content_async(self, llm_request, stream=False):
            for part in llm_request.contents[0].parts:
                found.append(bool(part.inline_data))
                part.inline_data = None
            return super().generate_content_async(llm_request, stream)

    world, found = office(), []
    boss = boss_of(world, model=Rewrites(model="w1", respond=world.respond))
    app = guarded(world, boss, make_guard(attachments=True))
    driver.run(app, [REQUEST, PICTURE.model_copy()], "async", "c1")
    assert any(found) and stored(app).events[0].content.parts[1] == PICTURE


class Chained(Gemini):
    """Keeps the history, as the Interactions API does, and is sent what ADK would send it."""

    world: Any
    held: dict = {}  # noqa: RUF012

    async def generate_content_async(self, llm_request, stream=False):
        new, previous = llm_request.contents, llm_request.previous_interaction_id
        if previous:
            new = interactions_utils._get_latest_user_contents(new)
        whole = llm_request.model_copy(update={"contents": [*self.held.get(previous, ()), *new]})
        actions = self.world.respond(self.model, flatten(whole))
        said = types.ModelContent([part for action in actions for part in parts(action)])
        key = str(len(self.held))
        self.held[key] = [*whole.contents, said]
        yield LlmResponse(content=said, interaction_id=key)


def chained(world, name):
    return Chained(model=name, world=world, use_interactions_api=True)


def test_the_provider_holds_one_copy_of_all_that_is_added():
    world, guard = office(Call("read_records"), Call("read_records")), make_guard()
    with guard.request(REQUEST, constraints=OWN_RULE):
        serve(world, boss_of(world, model=chained(world, "w1")), guard)
    assert briefed(world, "w1")
    assert [seen.text.count("No jokes.") for seen in world.seen_by("w1")] == [1, 1, 1]


def test_a_later_turn_of_a_chain_gets_its_own_request():
    world = World(Agent("a"), Agent("b", [Call("read_records"), Say("ok")] * 2, ("read_records",)))
    steps = [agent_of(world, "a"), agent_of(world, "b", model=chained(world, "b"))]
    app = guarded(world, SequentialAgent(name="steps", sub_agents=steps))
    for text in (REQUEST, NEXT):
        driver.run(app, text, "async", "c1")
    assert briefed(world, "b")
    assert [seen.text.count(NEXT) for seen in world.seen_by("b")] == [0, 0, 1, 1]


def test_the_context_cache_hits_and_holds_what_was_added():
    async def create(model, config):
        made.append(config)
        return SimpleNamespace(name=f"cachedContents/{time.time_ns()}", expire_time=None)

    class Caching(Scripted):
        async def generate_content_async(self, llm_request, stream=False):
            sent = llm_request.model_copy(update={"config": llm_request.config.model_copy()})
            metadata = await GeminiContextCacheManager(client).handle_context_caching(sent)
            used.append(metadata.cache_name)
            async for response in super().generate_content_async(llm_request):
                response.cache_metadata = metadata
                response.usage_metadata = types.GenerateContentResponseUsageMetadata(
                    prompt_token_count=100_000
                )
                yield response

    async def delete(name):
        pass

    made, used, world, guard = [], [], World(Agent("a")), make_guard()
    caches = SimpleNamespace(create=create, delete=delete)
    client = SimpleNamespace(vertexai=False, aio=SimpleNamespace(caches=caches))
    agent = agent_of(world, "a", model=Caching(model="a", respond=world.respond))
    app = guarded(world, agent, guard, context_cache_config=ContextCacheConfig())
    for text in (REQUEST, NEXT, NEXT):
        driver.run(app, text, "async", "c1")
    assert used[1] and used[1] == used[2] and RULE in str(made[0].system_instruction)
    with guard.request(NEXT, constraints=OWN_RULE):
        driver.run(app, NEXT, "async", "c1")
    driver.run(app, NEXT, "async", "c2")
    assert used[3:] == [None, None]


def test_a_workflow_replays_no_answer_to_another_request():
    world = World(Agent("a"), Agent("b"))
    edges = [(START, agent_of(world, "a"), agent_of(world, "b"))]
    app = guarded(world, Workflow(name="flow", edges=edges))
    for text in (REQUEST, NEXT):
        driver.run(app, text, "async", "c1")
    assert [NEXT in seen.text for seen in world.seen_by("b")] == [False, True]
