"""History that OpenAI keeps, through Pydantic AI's real model and OpenAI's real client."""

import json

import httpx2
import pytest
from pydantic_ai import Agent
from pydantic_ai.capabilities import ProcessHistory

from hopguard import instrument
from hopguard.testing.conformance.teams import make_guard
from hopguard.testing.conformance.words import NEXT, PAYMENT
from hopguard.testing.conformance.world import CARD, RULE, redacted
from tests.frameworks.pydantic_ai.driver import redact
from tests.frameworks.pydantic_ai.helpers import agent, scripted

pytest.importorskip("openai")

SETTINGS = [{"openai_previous_response_id": "auto"}, {"openai_conversation_id": "conv_1"}]


class Provider:
    """Calls a tool twice and then answers, over and over."""

    def __init__(self):
        self.bodies, self.read, self.held = [], [], {}

    def __call__(self, request):
        body, n = json.loads(request.content), len(self.bodies)
        conversation = body.get("conversation")
        items = [
            *self.held.get(conversation or body.get("previous_response_id"), ()),
            *body["input"],
        ]
        self.bodies.append(body)
        self.read.append(json.dumps([body.get("instructions"), items]))
        output = {"type": "function_call", "name": "look", "call_id": f"c{n}", "arguments": "{}"}
        if n % 3 == 2:
            text = {"type": "output_text", "text": "Done.", "annotations": []}
            output = {"type": "message", "role": "assistant", "content": [text]}
        self.held[conversation or f"resp_{n}"] = [*items, output]
        response = {
            "id": f"resp_{n}",
            "object": "response",
            "created_at": 1,
            "model": "gpt-4o",
            "status": "completed",
            "output": [{"id": f"item_{n}", "status": "completed", **output}],
            "conversation": conversation and {"id": conversation},
        }
        return httpx2.Response(200, json=response)

    def agent(self, settings, **options):
        from pydantic_ai.models.openai import OpenAIResponsesModel
        from pydantic_ai.providers.openai import OpenAIProvider

        def look() -> str:
            return "Nothing."

        client = httpx2.AsyncClient(transport=httpx2.MockTransport(self))
        provider = OpenAIProvider(api_key="test", http_client=client)
        model = OpenAIResponsesModel("gpt-4o", provider=provider, settings=settings)
        return Agent(model, name="billing", instructions="Be brief.", tools=[look], **options)


def chat(billing, *texts):
    guard, history = make_guard(), None
    triage, _ = instrument([agent(scripted(triage=[]), "triage"), billing], guard)
    for n, text in enumerate(texts):
        with guard.request(text, constraints=[{"id": "R1", "description": f"No joke {n}."}]):
            triage.run_sync(text)
            history = billing.run_sync(f"Task {n}.", message_history=history).all_messages()


@pytest.mark.parametrize("settings", SETTINGS)
def test_each_call_has_the_words_and_the_constraints_once(settings):
    provider = Provider()
    chat(provider.agent(settings), PAYMENT, NEXT)
    assert len(provider.read) == 6
    for call, read in enumerate(provider.read):
        wanted = (RULE, [PAYMENT, NEXT][call // 3], f"No joke {call // 3}.")
        assert [read.count(text) for text in wanted] == [1, 1, 1], read
    # Within a run, only a tool's result is new.
    assert [len(provider.bodies[call]["input"]) for call in (1, 2, 4, 5)] == [1] * 4


@pytest.mark.parametrize("settings", SETTINGS)
def test_the_provider_gets_only_the_redacted_words(settings):
    provider = Provider()
    chat(provider.agent(settings, capabilities=[ProcessHistory(redact)]), PAYMENT)
    assert all(CARD not in read and read.count(redacted(PAYMENT)) == 1 for read in provider.read)
    assert [len(body["input"]) for body in provider.bodies[1:]] == [1, 1]


@pytest.mark.parametrize("settings", SETTINGS)
def test_a_first_agent_sends_only_what_is_new_on_each_turn(settings):
    provider = Provider()
    billing, history = instrument(provider.agent(settings), make_guard()), None
    for text in (PAYMENT, NEXT):
        history = billing.run_sync(text, message_history=history).all_messages()
    assert [read.count(RULE) for read in provider.read] == [1] * 6
    assert [len(body["input"]) for body in provider.bodies[1:]] == [1] * 5
