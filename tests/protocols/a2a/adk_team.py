"""ADK agents with a scripted model, for the tests and for the services."""

import json

from google.adk.agents import Agent
from google.adk.agents.remote_a2a_agent import RemoteA2aAgent
from google.adk.models import BaseLlm, LlmResponse
from google.genai import types

import hopguard


class Does(BaseLlm):
    """Makes one call, and then says what it has read. With no ``tool``, it says so at once."""

    model: str = "scripted"
    tool: str = ""
    arguments: dict = {}  # noqa: RUF012 - pydantic copies it
    calls: list = []  # noqa: RUF012

    async def generate_content_async(self, llm_request, stream=False):
        parts = [part for content in llm_request.contents for part in content.parts]
        self.calls.append(None)
        assert len(self.calls) < 40, "Nothing has stopped this loop."
        result = parts[-1].function_response
        if self.tool and not result:
            part = types.Part.from_function_call(name=self.tool, args=self.arguments)
        else:
            read = {
                "texts": [part.text for part in parts if part.text],
                "result": result and result.response,
                "path": (package := hopguard.current()) and package.path,
            }
            part = types.Part(text=json.dumps(read))
        yield LlmResponse(content=types.ModelContent([part]))


def remote(name, url, guard=None, **options):
    agent = RemoteA2aAgent(name=name, agent_card=f"{url}/.well-known/agent-card.json", **options)
    return hopguard.instrument(agent, guard) if guard else agent


def passing(name, receiver):
    model = Does(tool="transfer_to_agent", arguments={"agent_name": receiver.name})
    return Agent(name=name, model=model, sub_agents=[receiver])
