"""What counts as a tool that ran, although CrewAI gives errors and results alike as text."""

import socket
import subprocess
import sys
from pathlib import Path

import crewai
import pytest
from crewai.mcp import MCPServerStdio
from crewai.tools import BaseTool, tool
from crewai.tools.mcp_tool_wrapper import MCPToolWrapper

import hopguard
from hopguard.testing.conformance.loops import REFUND, RIGHT, VERIFY_FIRST, WRONG
from hopguard.testing.conformance.teams import make_guard
from hopguard.testing.conformance.world import Agent, Call, Say, World
from tests.frameworks.crewai.driver import App, driver, task

SERVER = str(Path(__file__).with_name("identity_server.py"))


def refunds(verify, script, style="sync", kickoffs=1, **options):
    """Return how many refunds ran, where each needs ``verify`` to have succeeded."""
    world = World(Agent("clerk", script))
    app = App(world)
    agent = app.agent("clerk", tools=[verify, tool(world.tools["refund"])])
    crew = crewai.Crew(agents=[agent], tasks=[task("Help.", agent)], **options)
    hopguard.instrument(crew, make_guard(constraints=[VERIFY_FIRST]))
    for _ in range(kickoffs):
        driver.kick_off(app, crew, {}, style)
    return world.ran_names.count("refund")


def returning(result):
    class Verify(BaseTool):
        name: str = "verify_identity"
        description: str = "Check the user's code."

        def _run(self, code: str):
            return result

        def format_output_for_agent(self, outcome):
            return f"It said {outcome}."

    return Verify()


@pytest.mark.parametrize("style", ["sync", "text"])
@pytest.mark.parametrize("result", [None, "", {"ok": True}, "Error executing tool: just a quote"])
def test_whatever_a_tool_returns_is_a_success(style, result):
    assert refunds(returning(result), [RIGHT, REFUND], style) == 1


@pytest.mark.parametrize("style", ["sync", "text"])
def test_a_tool_that_is_used_up_or_given_wrong_arguments_has_not_run(style):
    once = tool(max_usage_count=1)(World(Agent("clerk")).tools["verify_identity"])
    assert refunds(once, [WRONG, RIGHT, REFUND], style) == 0
    assert refunds(returning("ok"), [Call("verify_identity", {"pin": 1}), REFUND], style) == 0


@pytest.mark.newest
@pytest.mark.parametrize("style", ["sync", "text"])
def test_a_failure_that_a_tool_returns_is_no_success(style):
    from crewai.tools.tool_failure import ToolFailure

    assert refunds(returning(ToolFailure(message="No.")), [WRONG, WRONG, REFUND], style) == 0


@pytest.mark.parametrize("style", ["sync", "text"])
def test_a_cached_result_is_a_success(style):
    first = World(Agent("clerk"))
    verify = tool(first.tools["verify_identity"])
    script = [RIGHT, REFUND, Say("Done."), RIGHT, Call("refund", {"amount": 6})]
    assert refunds(verify, script, style, kickoffs=2, cache=True) == 2
    assert first.ran_names == ["verify_identity"]


def attempts(verify):
    """Two wrong codes and then the right one, each followed by a refund of its own."""
    codes = ("wrong", "wrong", "right")
    pairs = [
        (Call(verify.name, {"code": code}), Call("refund", {"amount": n}))
        for n, code in enumerate(codes)
    ]
    return [call for pair in pairs for call in pair]


def test_an_mcp_servers_error_is_no_success_and_is_not_cached_as_one():
    server = MCPServerStdio(command=sys.executable, args=[SERVER])
    (verify,) = App(World(Agent("clerk"))).agent("clerk").get_mcp_tools([server])
    assert refunds(verify, attempts(verify), cache=True) == 1


@pytest.fixture
def url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, SERVER, str(listener.fileno())]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as server:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            server.kill()


def test_the_same_for_a_server_given_by_its_url_and_for_one_that_is_not_there(url, monkeypatch):
    monkeypatch.setattr("crewai.tools.mcp_tool_wrapper.MCP_MAX_RETRIES", 1)
    schema = {"args_schema": returning("ok").args_schema}
    for path, expected in (("/mcp", 1), ("/gone", 0)):
        verify = MCPToolWrapper({"url": url + path}, "verify_identity", schema, "identity")
        assert refunds(verify, attempts(verify)) == expected
