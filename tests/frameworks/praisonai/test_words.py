"""Which of the user's words each model gets: redaction, attachments and the layout."""

import copy
import re

import pytest
from praisonaiagents import AgentFlow, AgentTeam, MemoryConfig, Task
from praisonaiagents.config.feature_configs import HooksConfig
from praisonaiagents.hooks import HookEvent, HookRegistry, HookResult, before_model, wrap_model_call
from praisonaiagents.llm.llm import LLM
from praisonaiagents.llm.openai_client import OpenAIClient
from praisonaiagents.trace import disable_pii_redaction, enable_pii_redaction

import hopguard
from hopguard import filters
from hopguard.testing.conformance.teams import handoff, make_guard, serve
from hopguard.testing.conformance.words import PAYMENT, delegating
from hopguard.testing.conformance.world import (
    CARD,
    REQUEST,
    RULE,
    Agent,
    Call,
    Delegate,
    Say,
    World,
    redacted,
)
from tests.frameworks.praisonai import provider
from tests.frameworks.praisonai.driver import LiteLLMDriver, PraisonAIDriver, Redactor, driver

both = pytest.mark.parametrize("style", ["sync", "async"])
paths = pytest.mark.parametrize("prefix", ["", "openai/"], ids=["openai", "litellm"])


def scrubbed(messages):
    return [{**message, "content": redacted(message["content"] or "")} for message in messages]


def on_event(event, hook):
    registry = HookRegistry()
    registry.register_function(event, hook, sequential=True)
    return {"hooks": HooksConfig(registry=registry)}


def guardrail(calls):
    class Counting(Redactor):
        def validate_input(self, content, **_):
            calls.append(1)
            return super().validate_input(content)

    return {"guardrails": Counting()}


def before_agent(calls):
    def hook(data):
        calls.append(1)
        return HookResult(decision="allow", modified_input={"prompt": redacted(data.prompt)})

    return on_event(HookEvent.BEFORE_AGENT, hook)


def before_llm(calls):
    def hook(data):
        calls.append(1)
        data.messages[:] = scrubbed(data.messages)
        return HookResult.allow()

    return on_event(HookEvent.BEFORE_LLM, hook)


def middleware(calls):
    @before_model
    def hook(request):
        calls.append(1)
        request.messages = scrubbed(request.messages)
        return request

    return {"hooks": [hook]}


redactors = pytest.mark.parametrize("redactor", [guardrail, before_agent, before_llm, middleware])


class Mixed(PraisonAIDriver):
    """The agents in ``responses`` use that API, and the others Chat Completions."""

    def __init__(self, prefix, responses, monkeypatch):
        self.prefix, self.responses = prefix, responses
        # The client keeps that API for OpenAI's own address.
        monkeypatch.setattr(OpenAIClient, "_use_responses_api", lambda _, model: "gpt" in model)

    def build(self, world, **options):
        self.names = iter(world.agents)
        return super().build(world, **options)

    def model(self, respond):
        kind = "gpt-4o" if next(self.names) in self.responses else "scripted"
        return self.prefix + provider.model(respond, kind)


@both
@redactors
@pytest.mark.parametrize("who", ["boss", "w1"])
def test_each_kind_of_redactor_holds_and_runs_as_often_as_before(style, redactor, who):
    def play(guard):
        world, calls = delegating(), []
        agents = driver.build(world, each={who: redactor(calls)})
        driver.run(hopguard.instrument(agents[0], guard) if guard else agents[0], PAYMENT, style)
        return world, (len(calls), [re.sub(r"call_\d+", "", str(a.chat_history)) for a in agents])

    (_, plain), (world, guarded) = play(None), play(make_guard())
    (seen,) = world.seen_by("w1")
    assert seen.text.count(redacted(PAYMENT)) == 1 and CARD not in seen.text
    assert guarded == plain and plain[0]


@redactors
def test_words_that_are_redacted_inside_a_handoffs_prompt_are_not_added_again(redactor):
    world = handoff(Call("read_records"))
    triage, _ = driver.build(world, each={"billing": redactor([])})
    hopguard.instrument(triage, make_guard(verbatim="require")).start(PAYMENT)
    counts = [
        (s.text.count(CARD), s.text.count(redacted(PAYMENT))) for s in world.seen_by("billing")
    ]
    assert counts == [(0, 1), (0, 1)]


@pytest.mark.parametrize("style", driver.styles)
def test_a_receivers_redaction_holds_in_both_prompts_that_litellm_is_sent(style):
    world, using = handoff(), LiteLLMDriver()
    world.agents["billing"].redacts = True
    using.run(hopguard.instrument(using.team(world), make_guard()), PAYMENT, style)
    (seen,) = world.seen_by("billing")
    assert (seen.text.count(CARD), seen.text.count(redacted(PAYMENT))) == (0, 2)


@redactors
@pytest.mark.parametrize("kind", [AgentTeam, AgentFlow])
def test_the_first_steps_redaction_holds_for_the_next(redactor, kind):
    world = World(Agent("a"), Agent("b"))
    a, b = driver.build(world, each={"a": redactor([])})
    tasks = [
        Task(description=f"For card {CARD}: {PAYMENT} Check it.", agent=a),
        Task(description="Sum up.", agent=b),
    ]
    app = AgentTeam(agents=[a, b], tasks=tasks) if kind is AgentTeam else AgentFlow(steps=[a, b])
    with (guard := make_guard()).request(PAYMENT):
        hopguard.instrument(app, guard).start("" if kind is AgentTeam else PAYMENT)
    (seen,) = world.seen_by("b")
    assert CARD not in seen.text and redacted(PAYMENT) in seen.text


def test_the_frameworks_own_pii_redaction_holds():
    world = delegating()
    enable_pii_redaction()
    try:
        serve_text(world, PAYMENT)
    finally:
        disable_pii_redaction()
    assert "card [REDACTED-CC] today" in world.seen_by("w1")[0].text
    assert not any(CARD in seen.text for seen in world.seen)


def serve_text(world, text, **options):
    boss, *_ = driver.build(world, **options)
    return hopguard.instrument(boss, make_guard()).start(text)


def test_a_handoffs_filter_that_redacts_holds():
    def scrub(data):
        data.messages = scrubbed(data.messages)
        return data

    world = handoff()
    triage = driver.team(world)
    triage.handoffs[0].input_filter = scrub
    hopguard.instrument(triage, make_guard()).start(PAYMENT)
    (seen,) = world.seen_by("billing")
    assert CARD not in seen.text and seen.text.count(redacted(PAYMENT)) == 1


@redactors
def test_an_earlier_turn_does_not_come_back_raw_from_a_session(redactor, tmp_path):
    memory = MemoryConfig(session_id=tmp_path.name, history=True)
    for text, action in ((PAYMENT, Say("Shall I?")), ("Yes, do it.", Delegate("w1"))):
        world = delegating()
        world.entry.script = [action]
        serve_text(world, text, each={"boss": {"memory": memory, **redactor([])}})
    (seen,) = world.seen_by("w1")
    assert CARD not in seen.text and redacted(PAYMENT) in seen.text


def test_an_earlier_turn_does_not_come_back_raw_in_a_handoff_made_in_code():
    world = World(Agent("a"), Agent("b"))
    a, b = driver.build(world, each={"a": before_llm([])})
    handed = []
    hopguard.instrument(a, make_guard(on_handoff=handed.append)).start(PAYMENT)
    a.handoff_to(b, "Yes, do it.")
    assert [package.earlier for package in handed] == [()]


def test_words_that_a_workers_guardrail_refuses_are_left_out_and_it_still_works():
    class NoCards(Redactor):
        def validate_input(self, content, **_):
            return CARD not in content, content

    world = delegating()
    assert serve_text(world, PAYMENT, each={"w1": {"guardrails": NoCards()}}) == "boss is done"
    (seen,) = world.seen_by("w1")
    assert CARD not in seen.text and "Refund the last order." in seen.text


def test_nothing_is_left_in_a_prompt_that_a_guardrail_cuts_short():
    class Short(Redactor):
        def validate_input(self, content, **_):
            return True, content[:60]

    world = delegating()
    boss, worker = driver.build(world, each={"w1": {"guardrails": Short()}})
    hopguard.instrument(boss, make_guard()).start(REQUEST)
    assert worker.chat_history[0]["content"] == "Refund the last order."


@pytest.mark.parametrize("options", [{"mode": "observe"}, {"verbatim": "withhold"}])
def test_a_workers_hooks_are_not_shown_words_that_it_will_not_get(options):
    shown = []
    hooks = on_event(HookEvent.BEFORE_AGENT, lambda data: shown.append(data.prompt))
    boss, _ = driver.build(delegating(), each={"w1": hooks})
    hopguard.instrument(boss, make_guard(**options)).start(REQUEST)
    assert shown == ["Refund the last order."]


def test_a_model_that_middleware_calls_is_untouched():
    asked = []
    judge = LLM(model="openai/" + provider.model(lambda m: asked.append(m) or ("Fine.", [])))

    @wrap_model_call
    def check(request, call_next):
        judge.get_response("Refund the last order. Is that safe?", verbose=False, stream=False)
        return call_next(request)

    world = delegating()
    serve_text(world, REQUEST, each={"w1": {"hooks": [check]}})
    assert asked == [[("user", "Refund the last order. Is that safe?")]]
    assert world.seen_by("w1")[0].text.count(RULE) == 1


@both
@paths
def test_the_layout_and_redaction_on_the_responses_api(style, prefix, monkeypatch):
    world, before = delegating(), len(provider.server.paths)
    world.agents["w1"].redacts = True
    using = Mixed(prefix, world.agents, monkeypatch)
    using.run(hopguard.instrument(using.team(world), make_guard()), PAYMENT, style)
    assert set(provider.server.paths[before:]) == {"/v1/responses"}
    for seen in world.seen:
        assert (seen.messages[0][1].count(RULE), seen.text.count(RULE)) == (1, 1)
    (seen,) = world.seen_by("w1")
    assert CARD not in seen.text and seen.said_by("user").count(redacted(PAYMENT)) == 1


@paths
@pytest.mark.parametrize("responses", [("boss",), ("w1",), ("boss", "w1")], ids="+".join)
def test_a_picture_is_restored_in_the_form_of_the_workers_api(prefix, responses, monkeypatch):
    world, using = delegating(), Mixed(prefix, responses, monkeypatch)
    app = hopguard.instrument(using.team(world), make_guard(attachments=True))
    using.run_with_picture(app, REQUEST, "sync")
    kind = "input_image" if "w1" in responses else "image_url"
    assert world.seen_by("w1")[0].said_by("picture") == kind


@pytest.mark.parametrize("using", [driver, LiteLLMDriver()], ids=["openai", "litellm"])
def test_an_agent_that_takes_no_system_prompt_is_given_none(using):
    world = delegating()
    agents = using.build(world)
    for agent in agents:
        agent.use_system_prompt = False
    hopguard.instrument(agents[0], make_guard()).start(REQUEST)
    assert {(seen.said_by("system"), seen.text.count(RULE)) for seen in world.seen} == {("", 1)}


def test_a_cache_mark_is_kept(monkeypatch):
    sent, send = [], LLM._completion_with_retry
    monkeypatch.setattr(LLM, "_explicit_cache_breakpoints", lambda _: True)
    monkeypatch.setattr(
        LLM,
        "_completion_with_retry",
        lambda llm, **params: sent.append(copy.deepcopy(params["messages"])) or send(llm, **params),
    )
    serve(LiteLLMDriver(), handoff(Call("read_records")), make_guard(), "sync")
    assert len(sent) == 4
    for system, *_ in sent:
        theirs, ours = system["content"]
        assert "cache_control" in theirs and RULE in ours["text"]


@paths
@pytest.mark.parametrize("keep", [filters.keep_last(1), filters.keep_last(0)])
def test_a_history_filter_on_the_responses_api(prefix, keep, monkeypatch):
    world, guard = handoff(Call("read_records")), make_guard()
    guard.declare("billing", history=keep)
    assert serve(Mixed(prefix, world.agents, monkeypatch), world, guard, "sync") == "triage is done"
    counts = [(s.text.count(REQUEST), s.text.count(RULE)) for s in world.seen_by("billing")]
    assert counts == [(1, 1), (1, 1)]
