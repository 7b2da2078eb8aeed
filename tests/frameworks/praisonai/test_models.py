"""What reaches the model, on each of PraisonAI's ways to one."""

import praisonaiagents
import pytest
from praisonaiagents import MemoryConfig
from praisonaiagents.llm.openai_client import OpenAIClient

import hopguard
from hopguard import RequestAltered
from hopguard.testing.conformance.teams import handoff, make_guard, passes_once, serve
from hopguard.testing.conformance.world import REQUEST, RULE, Call, Pass, Say
from tests.frameworks.praisonai import provider
from tests.frameworks.praisonai.driver import LiteLLMDriver, PraisonAIDriver, driver


@pytest.mark.parametrize("prefix", ["", "openai/"])
def test_the_words_are_restored_on_the_responses_api(prefix, monkeypatch):
    class Responses(PraisonAIDriver):
        def model(self, respond):
            return prefix + provider.model(respond, "gpt-4o")

    # The client keeps that API for OpenAI's own address.
    monkeypatch.setattr(OpenAIClient, "_use_responses_api", lambda *_: True)
    world, before = handoff(Call("delete_records"), forgetful=True), len(provider.server.paths)
    assert serve(Responses(), world, make_guard(), "sync") == "triage is done"
    assert set(provider.server.paths[before:]) == {"/v1/responses"}
    counts = [(s.text.count(REQUEST), s.text.count(RULE)) for s in world.seen_by("billing")]
    assert (counts, world.ran) == ([(1, 1), (1, 1)], [])


def test_no_copy_is_added_to_the_two_that_litellm_is_sent():
    litellm, plain, world = LiteLLMDriver(), *(handoff(Call("read_records")) for _ in range(2))
    litellm.run(litellm.team(plain), REQUEST, "sync")
    serve(litellm, world, make_guard(), "sync")
    assert [s.text.count(REQUEST) for s in world.seen] == [
        s.text.count(REQUEST) for s in plain.seen
    ]
    assert [s.text.count(RULE) for s in world.seen_by("billing")] == [1, 1]


@pytest.mark.parametrize("style", driver.styles)
def test_a_receiver_that_must_have_the_words_is_stopped_without_them(style):
    world = handoff(forgetful=True)
    with pytest.raises(RequestAltered):
        serve(driver, world, make_guard(verbatim="require"), style)
    assert [seen.agent for seen in world.seen] == ["triage"]
    assert serve(driver, handoff(), make_guard(verbatim="require"), style) == "triage is done"


def test_a_judge_of_the_receivers_answer_is_not_taken_for_the_receiver():
    judged, world = [], handoff()
    judge = provider.model(lambda messages: judged.append(str(messages)) or ("PASS", []))

    def guardrail(output):
        question = {"role": "user", "content": "Is this polite?"}
        client = billing._openai_client.sync_client
        client.chat.completions.create(model=judge, messages=[question])
        return True, output

    triage, billing = driver.build(world, guardrails=guardrail)
    hopguard.instrument(triage, make_guard(verbatim="require")).start(REQUEST)
    assert len(judged) == 2 and not any(RULE in text for text in judged)


@pytest.mark.parametrize("using", [driver, LiteLLMDriver()], ids=["openai", "litellm"])
def test_earlier_turns_come_from_a_session_that_another_agent_stored(using, tmp_path):
    def app(world):
        triage = using.team(world)
        memory = MemoryConfig(session_id=tmp_path.name, history=True)
        return praisonaiagents.Agent(
            name="triage",
            instructions="You are triage.",
            model=triage.llm,
            handoffs=triage.handoffs,
            memory=memory,
        )

    first, world, handed = handoff(), handoff(forgetful=True), []
    first.entry.script, world.entry.script = [Say("Shall I?")], [Pass("billing")]
    app(first).start(REQUEST)
    hopguard.instrument(app(world), make_guard(on_handoff=handed.append)).start("Yes.")
    assert [(p.earlier, p.request) for p in handed] == [((REQUEST,), "Yes.")]
    assert REQUEST in world.seen_by("billing")[0].said_by("user")


def test_what_another_agent_left_in_a_history_is_not_the_users_words():
    world, handed = handoff(Say("Hello."), Pass("triage"), passes_to=("triage",)), []
    triage, billing = driver.build(world)
    hopguard.instrument([triage, billing], make_guard(on_handoff=handed.append))
    triage.start(REQUEST)
    assert "Handoff from" in str(billing.chat_history)
    billing.start("And now?")
    assert (handed[-1].request, handed[-1].earlier) == ("And now?", ())


@pytest.mark.newest(reason="On 1.7.12 the receiver's model is called only once, with no guard.")
def test_the_framework_itself_shows_a_shared_receiver_one_users_words_with_anothers():
    world = handoff()
    world.entry.script = passes_once("billing")
    app = driver.team(world)
    for text in ("I am the first user.", "I am the second user."):
        app.clone_for_channel().start(text)
    assert "first user" in world.seen_by("billing")[1].text
