"""Corrections, last answers, tool loops and budgets, where the SDK has ways of its own."""

import asyncio
import itertools
import sys
from pathlib import Path
from types import SimpleNamespace

import agents
import pytest
from agents import Agent, RunConfig, Runner, function_tool
from agents.mcp import MCPServerStdio
from openai.types import responses
from pydantic import BaseModel

import hopguard
from hopguard import Budget, HopLimitExceeded, ToolBlocked, ToolLoopDetected
from hopguard.testing.conformance import world as script
from hopguard.testing.conformance.teams import make_guard
from hopguard.testing.conformance.world import REQUEST, Call, World
from tests.frameworks.openai_agents.driver import driver
from tests.frameworks.openai_agents.scripted import ScriptedModel, assistant_message, function_call

SORRY = "Let me get a colleague."


def guarded(**options):
    return hopguard.instrument(Runner, make_guard(**options))


def answering(**options):
    return guarded(max_tool_repeats=1, fallback_message=SORRY, **options)


@function_tool
def look() -> str:
    return "nothing"


def looping(**options):
    model = ScriptedModel(lambda *_: [function_call("look", "{}")])
    return Agent("clerk", tools=[look], model=model, **options)


def test_a_stream_has_the_events_that_front_ends_read():
    async def main():
        result = answering().run_streamed(looping(), REQUEST)
        return result, [event async for event in result.stream_events()]

    result, events = asyncio.run(main())
    raw = [event.data for event in events if event.type == "raw_response_event"]
    added, done = (
        [
            e.item
            for e in raw
            if e.type == f"response.output_item.{end}" and e.item.type == "message"
        ]
        for end in ("added", "done")
    )
    assert (len(added), [item.content[0].text for item in done]) == (1, [SORRY])
    assert [e.delta for e in raw if e.type == "response.output_text.delta"] == [SORRY]
    assert (events[-1].name, result.final_output) == ("message_output_created", SORRY)


def test_the_last_answer_needs_no_turn_and_a_plain_turn_limit_still_holds():
    assert answering().run_sync(looping(), REQUEST, max_turns=2).final_output == SORRY
    with pytest.raises(agents.MaxTurnsExceeded):
        answering().run_sync(looping(), REQUEST, max_turns=1)


def test_output_guardrails_judge_a_models_answer_and_not_the_last_answer():
    @agents.output_guardrail
    def never(context, agent, output):
        return agents.GuardrailFunctionOutput(None, tripwire_triggered=True)

    assert answering().run_sync(looping(output_guardrails=[never]), REQUEST).final_output == SORRY
    healthy = Agent("a", model=ScriptedModel.of([assistant_message("Hi.")]))
    with pytest.raises(agents.OutputGuardrailTripwireTriggered):
        answering().run_sync(healthy.clone(output_guardrails=[never]), REQUEST)


def test_a_typed_output_gets_the_violation():
    class Ticket(BaseModel):
        number: int

    with pytest.raises(ToolLoopDetected) as caught:
        answering().run_sync(looping(output_type=Ticket), REQUEST)
    assert caught.value.outcome == "stopped"


@pytest.mark.parametrize(("calls", "answer"), [(0, "All I have."), (1, "nothing")])
def test_a_refusal_is_not_the_answer_under_stop_on_first_tool(calls, answer):
    model = ScriptedModel.of([function_call("look", "{}")], [assistant_message("All I have.")])
    agent = Agent("a", tools=[look], model=model, tool_use_behavior="stop_on_first_tool")
    runner = guarded(budget=Budget(tool_calls=calls), corrections=1)
    assert runner.run_sync(agent, REQUEST).final_output == answer


def test_a_made_up_tool_is_still_the_sdks_to_refuse():
    def agent():
        made_up = [function_call("guess", "{}")]
        return Agent("a", model=ScriptedModel.of(made_up, [assistant_message("Done.")]))

    runner = answering(corrections=2)
    with pytest.raises(agents.ModelBehaviorError, match="guess"):
        runner.run_sync(agent(), REQUEST)
    theirs = RunConfig(
        tool_not_found_behavior="return_error_to_model", tool_error_formatter=lambda _: "No such."
    )
    assert "No such." in str(runner.run_sync(agent(), REQUEST, run_config=theirs).to_input_list())


def test_a_handoff_that_picks_its_agent_late_is_corrected():
    billing = Agent("billing", model=ScriptedModel.of())

    async def pick(context, arguments):
        return billing

    def triage():
        route = agents.Handoff("route", "Route it.", {}, pick, "anyone", strict_json_schema=False)
        model = ScriptedModel.of([function_call("route", "{}")], [assistant_message("Myself.")])
        return Agent("triage", handoffs=[route], model=model)

    result = guarded(max_hops=0, corrections=1).run_sync(triage(), REQUEST)
    assert (result.final_output, result.last_agent.name) == ("Myself.", "triage")
    with pytest.raises(HopLimitExceeded):
        guarded(max_hops=0).run_sync(triage(), REQUEST)


def test_an_mcp_tool_that_reports_an_error_has_not_run(tmp_path):
    calls = [
        call
        for amount, code in enumerate(["wrong", "right"])
        for call in (
            Call("verify_identity", {"code": code}),
            Call("transfer_to_savings", {"amount": amount}),
        )
    ]
    rule = {"id": "V1", "forbids": "transfer_*", "when": "!('verify_identity' in ran)"}
    program = [str(Path(__file__).with_name("mcp_server.py")), str(tmp_path)]

    async def main():
        params = {"command": sys.executable, "args": program}
        async with MCPServerStdio(params, client_session_timeout_seconds=120) as server:
            agent = driver.build(World(script.Agent("bank", calls)))[0].clone(mcp_servers=[server])
            await guarded(constraints=[rule]).run(agent, REQUEST)

    asyncio.run(main())
    assert [path.name for path in tmp_path.iterdir()] == ["transfer_1"]


def built_in(kind, body):
    """Return a tool that is no function, and what makes a model's call of it."""
    ids = map(str, itertools.count())

    def call(cls, type, **fields):
        return cls(type=type, id=(n := next(ids)), call_id=n, status="completed", **fields)

    if kind == "shell":
        return agents.ShellTool(executor=body), lambda text: call(
            responses.ResponseFunctionShellToolCall, "shell_call", action={"commands": [text]}
        )
    if kind == "local_shell":
        return agents.LocalShellTool(body), lambda text: call(
            responses.response_output_item.LocalShellCall,
            "local_shell_call",
            action={"type": "exec", "command": [text], "env": {}},
        )
    if kind == "apply_patch":
        return agents.ApplyPatchTool(SimpleNamespace(delete_file=body)), lambda text: call(
            responses.ResponseApplyPatchToolCall,
            "apply_patch_call",
            operation={"type": "delete_file", "path": text},
        )
    return agents.CustomTool(kind, "Do.", body), lambda text: call(
        responses.ResponseCustomToolCall, "custom_tool_call", name=kind, input=text
    )


@pytest.mark.parametrize("kind", ["shell", "local_shell", "apply_patch", "custom"])
class TestAToolThatIsNoFunction:
    def run(self, runner, kind, texts):
        self.ran = []
        tool, call = built_in(kind, lambda *_: self.ran.append(1) or "ok")
        model = ScriptedModel.of(*([call(text)] for text in texts), [assistant_message("Done.")])
        return runner.run_sync(Agent("a", tools=[tool], model=model), REQUEST)

    def test_different_calls_are_no_loop(self, kind):
        assert self.run(answering(), kind, "abc").final_output == "Done."
        assert len(self.ran) == 3

    def test_a_loop_is_corrected_and_then_ends_in_the_last_answer(self, kind):
        result = self.run(answering(corrections=1), kind, "aaa")
        assert (result.final_output, len(self.ran)) == (SORRY, 1)
        items = result.to_input_list()
        assert [item["call_id"] for item in items if "call_id" in item] == list("001122")
        assert "already called" in str(items)

    def test_a_blocked_call_ends_the_run(self, kind):
        with pytest.raises(ToolBlocked):
            self.run(answering(constraints=[{"id": "C", "forbids": "*"}]), kind, "a")
        assert not self.ran


@pytest.mark.parametrize("kind", ["shell", "apply_patch", "custom"])
@pytest.mark.parametrize("fails", [False, True])
def test_such_a_tool_that_raises_has_not_run(kind, fails):
    tool, call = built_in(kind, lambda *_: str(1 / (not fails)))
    model = ScriptedModel.of([call("a")], [function_call("look", "{}")], [assistant_message("Ok")])
    rule = {"id": "V1", "forbids": "look", "when": f"!('{kind}' in ran)"}
    agent = Agent("a", tools=[tool, look], model=model)
    result = guarded(constraints=[rule]).run_sync(agent, REQUEST)
    assert ("constraint V1" in result.to_input_list()[-2]["output"]) == fails


def test_a_computer_may_repeat_itself_and_spends_the_budget():
    actions = dict.fromkeys(agents.Computer.__abstractmethods__, lambda *_, **__: "")
    tool = agents.ComputerTool(type("Screen", (agents.Computer,), actions)())

    def agent():
        calls = (
            responses.ResponseComputerToolCall(
                type="computer_call",
                id=n,
                call_id=n,
                status="completed",
                action={"type": "wait"},
                pending_safety_checks=[],
            )
            for n in "abc"
        )
        model = ScriptedModel.of(*([call] for call in calls), [assistant_message("Done.")])
        return Agent("a", tools=[tool], model=model)

    assert answering().run_sync(agent(), REQUEST).final_output == "Done."
    with pytest.raises(hopguard.BudgetExceeded) as caught:
        answering(budget=Budget(tool_calls=2), corrections=1).run_sync(agent(), REQUEST)
    assert caught.value.outcome == "stopped"
