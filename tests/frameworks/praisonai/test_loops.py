"""What counts towards a tool loop, a budget and `ran`, on each of PraisonAI's paths."""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from praisonaiagents import MCP, ExecutionConfig
from praisonaiagents import Agent as PraisonAgent
from praisonaiagents.approval import ApprovalDecision
from praisonaiagents.llm.openai_client import OpenAIClient
from praisonaiagents.model_harness import ScriptedModel

import hopguard
from hopguard import Budget, BudgetExceeded, ToolLoopDetected
from hopguard.testing.conformance.loops import READ, REFUND, RIGHT, VERIFY_FIRST, WRONG
from hopguard.testing.conformance.teams import handoff, make_guard, serve
from hopguard.testing.conformance.world import REQUEST, TOKENS, Agent, Call, Say, World
from tests.frameworks.praisonai import provider
from tests.frameworks.praisonai.driver import LiteLLMDriver, PraisonAIDriver, driver

styles = pytest.mark.parametrize("style", driver.styles)
paths = pytest.mark.parametrize("using", [driver, LiteLLMDriver()], ids=["openai", "litellm"])
CUT_OFF = Call("refund", '{"amount": ')


class Responses(PraisonAIDriver):
    def __init__(self, prefix):
        self.prefix = prefix

    def model(self, respond):
        return self.prefix + provider.model(respond, "gpt-4o")


def clerk(script):
    return World(Agent("clerk", script, ("read_records", "refund")))


def tokens_of(spans):
    (whole,) = (s for s in spans.get_finished_spans() if s.name == "invoke_workflow support")
    return whole.attributes["hopguard.tokens"]


@paths
@styles
def test_a_receivers_loop_is_stopped_in_every_style(using, style):
    world = handoff(*[READ] * 5)
    with pytest.raises(ToolLoopDetected):
        serve(using, world, make_guard(max_tool_repeats=2), style)
    assert len(world.ran) == 2


@paths
def test_fifty_orders_with_results_of_their_own_are_untouched(using):
    world, refunded = clerk([[Call("refund", {"amount": n}) for n in range(50)]]), []

    def refund(amount: int) -> str:
        """Refund an amount."""
        refunded.append(amount)
        return f"Refunded {amount}."

    world.tools["refund"] = refund
    (app,) = using.build(world, execution=ExecutionConfig(max_tool_calls_per_turn=60))
    guard = make_guard(max_tool_repeats=1, budget=Budget(tool_calls=50))
    assert hopguard.instrument(app, guard).start(REQUEST) == "clerk is done"
    assert refunded == list(range(50))


@pytest.mark.parametrize(
    "using", [driver, LiteLLMDriver(), Responses("openai/")], ids=["openai", "litellm", "responses"]
)
def test_a_loop_of_calls_that_are_not_json_is_corrected_and_then_stopped(using):
    world = clerk(lambda seen: CUT_OFF)
    with pytest.raises(ToolLoopDetected):
        serve(using, world, make_guard(max_tool_repeats=2, corrections=1), "sync")
    assert ["already called" in seen.text for seen in world.seen] == [False, False, False, True]


def test_a_call_that_the_apps_approver_keeps_refusing_is_a_loop():
    class Refuser:
        def request_approval_sync(self, request):
            return ApprovalDecision(approved=False)

    world = clerk(lambda seen: REFUND)
    (app,) = driver.build(world, approval={"backend": Refuser(), "all_tools": True})
    with pytest.raises(ToolLoopDetected):
        hopguard.instrument(app, make_guard(max_tool_repeats=2)).start(REQUEST)
    assert (len(world.seen), world.ran) == (3, [])


def test_an_exception_that_an_async_run_turns_into_text_is_no_success():
    world = World(Agent("clerk", [WRONG, REFUND, RIGHT, REFUND]))
    app = driver.team(world)
    app.tools = [world.tools["verify_identity"], world.tools["refund"]]
    driver.run(hopguard.instrument(app, make_guard(constraints=[VERIFY_FIRST])), REQUEST, "async")
    assert world.ran_names == ["verify_identity", "verify_identity", "refund"]


@pytest.mark.parametrize("transport", ["stdio", "mcp", "sse"])
def test_an_mcp_servers_error_is_no_success(transport, tmp_path):
    log = tmp_path / "calls"
    arguments = [str(Path(__file__).with_name("records_server.py")), str(log)]
    with ExitStack() as stack:
        if transport == "stdio":
            server = MCP(command=sys.executable, args=arguments)
        else:
            command = [sys.executable, *arguments, transport]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            server = MCP(process.stdout.readline().decode().strip())
        stack.callback(server.shutdown)
        app = driver.team(World(Agent("clerk", [WRONG, REFUND, RIGHT, REFUND])))
        app.tools = [server]
        hopguard.instrument(app, make_guard(constraints=[VERIFY_FIRST])).start(REQUEST)
    assert log.read_text().splitlines() == ["verify", "refund 5.0 False"]


@paths
@pytest.mark.parametrize("budget", [None, Budget(tokens=TOKENS)], ids=["free", "budget"])
def test_a_stream_is_asked_for_its_usage_only_under_a_token_budget(using, budget, spans):
    assert serve(using, clerk([Say("Hello.")]), make_guard(budget=budget), "stream") == "Hello."
    assert ("stream_options" in provider.server.last_body) == bool(budget)
    assert tokens_of(spans) == (TOKENS if budget else 0)


@pytest.mark.parametrize("prefix", ["", "openai/"])
@pytest.mark.parametrize("style", ["sync", "async"])
def test_the_responses_apis_tokens_are_counted(prefix, style, spans, monkeypatch):
    monkeypatch.setattr(OpenAIClient, "_use_responses_api", lambda *_: True)
    world = clerk([READ])
    app = hopguard.instrument(Responses(prefix).team(world), make_guard())
    driver.run(app, REQUEST, style, stream=False)
    assert "input" in provider.server.last_body and world.ran
    assert tokens_of(spans) == TOKENS * len(world.seen)


@pytest.mark.newest(reason="On 1.7.12 PraisonAI drops the usage of this stream.")
@pytest.mark.parametrize("style", ["sync", "async"])
def test_the_tokens_of_a_responses_stream_are_counted(style, spans):
    world = clerk([READ])
    app = hopguard.instrument(Responses("openai/").team(world), make_guard())
    if style == "sync":
        app.chat(REQUEST, stream=True)
    else:
        driver.run(app, REQUEST, style, stream=True)
    assert "input" in provider.server.last_body and world.ran
    assert tokens_of(spans) == TOKENS * len(world.seen)


def test_the_frameworks_own_scripted_model_is_counted_and_read():
    model = ScriptedModel(["One.", "Two."])
    app = PraisonAgent(name="clerk", instructions="Help.", model=model)
    guard = make_guard(budget=Budget(model_calls=1))
    hopguard.instrument(app, guard)
    with pytest.raises(BudgetExceeded) as caught, guard.request(REQUEST):
        for prompt in (REQUEST, "More."):
            list(app.iter_stream(prompt))
    assert (caught.value.partial, model.request_count) == ("One.", 1)
