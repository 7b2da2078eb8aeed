"""The framework's own OpenAI client, whose provider keeps the history, on a scripted transport."""

import json
import uuid

import httpx2
from agent_framework.openai import OpenAIChatClient
from agent_framework_orchestrations import HandoffAgentUserRequest
from openai import AsyncOpenAI

from hopguard.testing.conformance.teams import handoff
from hopguard.testing.conformance.words import assert_briefed
from hopguard.testing.conformance.world import REQUEST, RULE, Call, Pass, Say
from tests.frameworks.agent_framework.apps import guarded, run, team
from tests.frameworks.agent_framework.driver import contents, requests_in


def read(item):
    if item["type"] == "function_call_output":
        return "tool", str(item["output"])
    return item["role"], "".join(part["text"] for part in item["content"])


def write(content):
    ids = {"id": uuid.uuid4().hex, "status": "completed"}
    if content.type == "text":
        text = {"type": "output_text", "text": content.text, "annotations": []}
        return {"type": "message", "role": "assistant", "content": [text], **ids}
    call = {"call_id": content.call_id, "name": content.name, "arguments": content.arguments}
    return {"type": "function_call", **call, **ids}


def client(world, name):
    stored = {None: []}

    def respond(request):
        body, new_id = json.loads(request.content), f"resp_{uuid.uuid4().hex}"
        seen = stored[new_id] = [
            *stored[body.get("previous_response_id")],
            *map(read, body["input"]),
        ]
        told = [("system", body.get("instructions", "")), *seen]
        output = [write(c) for action in world.respond(name, told) for c in contents(action)]
        answer = {"id": new_id, "object": "response", "created_at": 0, "status": "completed"}
        return httpx2.Response(200, json={**answer, "model": "scripted", "output": output})

    http = httpx2.AsyncClient(transport=httpx2.MockTransport(respond))
    api = AsyncOpenAI(api_key="none", base_url="http://127.0.0.1/v1", http_client=http)
    return OpenAIChatClient(model="scripted", async_client=api)


def test_the_provider_is_sent_the_words_and_the_constraints_once():
    script = Call("delete_records"), Call("read_records"), Pass("triage"), Call("read_records")
    world = handoff(*script, passes_to=("triage",), forgetful=True)
    world.entry.script = [Pass("billing"), Say("Anything else?"), Pass("billing")]
    workflow, _ = guarded(team(world, model=client))
    (asked,) = requests_in(run(workflow, "async", REQUEST))
    reply = HandoffAgentUserRequest.create_response("The others too.")
    run(workflow, "async", responses={asked.request_id: reply})
    assert world.ran_names == ["read_records"] * 2
    assert_briefed(world, "billing", REQUEST)
    assert all(s.said_by("system").count(RULE) == s.text.count(RULE) == 1 for s in world.seen)
    assert world.seen_by("billing")[-1].text.count("The others too.") == 1
    assert "did not run" in world.seen_by("billing")[-1].text
