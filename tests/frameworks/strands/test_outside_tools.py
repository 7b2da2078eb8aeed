"""Tools that run in an MCP server, or at the model's provider."""

import sys
from pathlib import Path

import pytest
from google.genai import types
from mcp import StdioServerParameters, stdio_client
from strands.models.anthropic import AnthropicModel
from strands.models.gemini import GeminiModel
from strands.models.openai_responses import OpenAIResponsesModel
from strands.tools.mcp import MCPClient

import hopguard
from hopguard.testing.conformance.teams import make_guard
from hopguard.testing.conformance.world import REQUEST, Agent, Call, World
from tests.frameworks.strands.driver import agent_for

CLIENT = {"client_args": {"api_key": "none"}, "model_id": "none"}
SETTINGS = {
    "web_search": lambda: AnthropicModel(
        **CLIENT,
        max_tokens=1,
        anthropic_tools=[{"type": "web_search_20250305", "name": "web_search"}],
    ).get_config(),
    "google_search": lambda: GeminiModel(
        **CLIENT, gemini_tools=[types.Tool(google_search=types.GoogleSearch())]
    ).get_config(),
    "code_interpreter": lambda: OpenAIResponsesModel(
        **CLIENT, params={"tools": [{"type": "code_interpreter"}]}
    ).get_config(),
    "nova_grounding": lambda: {
        "additional_args": {"toolConfig": {"tools": [{"systemTool": {"name": "nova_grounding"}}]}}
    },
}


def test_a_rule_may_name_an_mcp_tool_without_its_prefix(tmp_path):
    script = str(Path(__file__).with_name("mcp_server.py"))
    server = StdioServerParameters(command=sys.executable, args=[script, str(tmp_path)])
    world = World(Agent("clerk", [Call("db_delete_records"), Call("db_read_records")]))
    with MCPClient(lambda: stdio_client(server), prefix="db") as client:
        agent = agent_for(world, "clerk", tools=client.list_tools_sync())
        hopguard.instrument(agent, make_guard())(REQUEST)
    assert [path.name for path in tmp_path.iterdir()] == ["read"]
    assert "did not run" in world.seen[1].said_by("tool")


@pytest.mark.parametrize("name", SETTINGS)
def test_a_rule_on_a_providers_own_tool_is_refused(name):
    """The scripted model is given the settings of the provider's class, which is never called."""

    def serve(guard):
        agent = agent_for(World(Agent("clerk")), "clerk")
        agent.model.update_config(**SETTINGS[name]())
        return str(hopguard.instrument(agent, guard)(REQUEST))

    assert "is done" in serve(make_guard())
    with pytest.raises(hopguard.ConfigurationError, match=name):
        serve(make_guard(constraints=[{"id": "C2", "forbids": name}]))
