"""The gate judges what really runs, whatever PraisonAI does to a call on its way there."""

import asyncio
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import get_type_hints

import pytest
from opentelemetry.trace import StatusCode
from praisonaiagents import MCP, BaseTool, ExecutionConfig, tool
from praisonaiagents import handoff as transfer
from praisonaiagents.approval import ApprovalDecision

import hopguard
from hopguard import ConfigurationError, Constraint
from hopguard.testing.conformance.teams import handoff, make_guard, serve
from hopguard.testing.conformance.world import REQUEST, Agent, Call, Delegate, World
from tests.frameworks.praisonai.driver import LiteLLMDriver, connect, driver

both = pytest.mark.parametrize("style", ["sync", "async"])
FORCED = Constraint("C2", "refund", when="args.force || args.amount > 100")


def alone(*script):
    return World(Agent("triage", list(script), tools=("read_records", "delete_records", "refund")))


def run(app, guard, style="sync"):
    return driver.run(hopguard.instrument(app, guard), REQUEST, style)


@both
def test_a_name_that_the_framework_repairs_is_judged_as_repaired(style):
    world, caught = alone(Call("Delete-Records"), Call("READ records")), []
    serve(driver, world, make_guard(on_violation=caught.append), style)
    assert world.ran_names == ["read_records"]
    assert [violation.tool for violation in caught] == ["delete_records"]


def test_an_argument_that_the_framework_repairs_is_judged_as_repaired():
    world = alone(Call("refund", {"amount": 5, "FORCE=": "yes"}), Call("refund", {"Amount": "5"}))
    refund = world.tools["refund"]
    refund.__annotations__ = get_type_hints(refund)  # PraisonAI casts nothing for a string
    serve(driver, world, make_guard(constraints=[FORCED]), "sync")
    assert world.ran == [("refund", {"amount": 5, "force": False})]


def test_the_async_path_casts_nothing_so_a_truthy_string_is_blocked():
    world = alone(Call("refund", {"amount": 5, "force": "false"}), Call("refund", {"amount": 6}))
    serve(driver, world, make_guard(constraints=[FORCED]), "async")
    assert world.ran == [("refund", {"amount": 6, "force": False})]


@both
@pytest.mark.parametrize(("asked", "given", "runs"), [(5, 500, []), (500, 5, [5])])
def test_arguments_are_judged_after_the_apps_approval_rewrote_them(style, asked, given, runs):
    class Editor:
        def request_approval_sync(self, request):
            return ApprovalDecision(approved=True, modified_args={"amount": given})

        async def request_approval(self, request):
            return self.request_approval_sync(request)

    world = alone(Call("refund", {"amount": asked}))
    (app,) = driver.build(world, approval={"backend": Editor(), "all_tools": True})
    run(app, make_guard(constraints=[FORCED]), style)
    assert [arguments["amount"] for _, arguments in world.ran] == runs


@both
def test_the_apps_guardrail_runs_once_and_its_rewrite_is_judged(style):
    world, checked = alone(Call("refund", {"amount": 5}), Call("refund", {"amount": 50})), []

    def tenfold(arguments):
        checked.append(arguments["amount"])
        return True, {"amount": arguments["amount"] * 10}

    world.tools["refund"] = tool(world.tools["refund"], input_guardrails=[tenfold])
    serve(driver, world, make_guard(constraints=[FORCED]), style)
    assert (checked, world.ran) == ([5, 50], [("refund", {"amount": 50, "force": False})])


@both
def test_a_tool_that_is_an_object_is_gated(style):
    paid = []

    class Refund(BaseTool):
        name = "refund"
        description = "Refund an amount."

        def run(self, amount: float, force: bool = False) -> str:
            paid.append(amount)
            return "refunded"

    world = alone(Call("refund", {"amount": 500}), Call("refund", {"amount": 5}))
    world.tools["refund"] = Refund()
    serve(driver, world, make_guard(constraints=[FORCED]), style)
    assert paid == [5]


def test_a_tool_that_the_default_policy_only_hides_is_gated():
    def app(world):
        triage, billing = driver.build(world)
        triage.tools = []
        connect(triage, transfer(billing))
        return triage

    plain, world = handoff(Call("delete_records")), handoff(Call("delete_records"))
    driver.run(app(plain), REQUEST, "sync")
    run(app(world), make_guard())
    assert (plain.ran_names, world.ran) == (["delete_records"], [])


@pytest.mark.parametrize(("style", "prefix"), [("sync", ""), ("async", ""), ("sync", "db")])
def test_mcp_tools_are_gated_under_the_name_that_the_model_is_given(style, prefix, tmp_path):
    log, lead = tmp_path / "calls", f"{prefix}_" if prefix else ""
    script = Path(__file__).with_name("records_server.py")
    server = MCP(command=sys.executable, args=[str(script), str(log)])
    rules = [
        Constraint("C1", f"{lead}delete_records"),
        FORCED.model_copy(update={"forbids": f"{lead}refund"}),
    ]
    calls = [
        Call("delete_records"),
        Call(f"{lead}delete_records", {"table": "users"}),
        Call("refund", {"amount": 5, "force": "y"}),
        Call(f"{lead}refund", {"amount": 5}),
    ]
    try:
        app = driver.team(World(Agent("triage", [calls])))
        app.tools = [server.with_tool_prefix(prefix) if prefix else server]
        run(app, make_guard(constraints=rules), style)
    finally:
        server.shutdown()
    assert log.read_text().splitlines() == ["refund 5.0 False"]


@pytest.mark.parametrize("transport", ["stdio", "mcp", "sse"])
def test_a_condition_sees_an_mcp_servers_default(transport, tmp_path):
    log = tmp_path / "calls"
    arguments = [str(Path(__file__).with_name("records_server.py")), str(log)]
    rule = Constraint("C1", "delete_records", when='args.table == "orders"')
    calls = [Call("delete_records"), Call("delete_records", {"table": "drafts"})]
    with ExitStack() as stack:
        if transport == "stdio":
            server = MCP(command=sys.executable, args=arguments)
        else:
            command = [sys.executable, *arguments, transport]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            server = MCP(process.stdout.readline().decode().strip())
        stack.callback(server.shutdown)
        app = driver.team(World(Agent("triage", calls)))
        app.tools = [server]
        run(app, make_guard(constraints=[rule]))
    assert log.read_text().splitlines() == ["delete"]


@pytest.mark.parametrize("mode", ["unsafe", "isolated"])
def test_tools_called_from_the_models_code_are_gated(mode, monkeypatch):
    monkeypatch.setenv("PRAISONAI_AUTO_APPROVE", "true")  # or running code asks at the console
    names = ["read_records", "delete_records"]
    code = "read_records()\ndelete_records()"
    world, caught = handoff(Call("execute_code", {"code": code})), []
    execution = ExecutionConfig(
        code_execution=True, code_mode=mode, code_tools=True, code_tools_allow=names
    )
    app = driver.build(world, execution=execution, approval=True)[0]
    run(app, make_guard(on_violation=caught.append))
    # PraisonAI may run the code again after a refusal.
    assert set(world.ran_names) == {"read_records"}
    assert {(v.sender, v.tool) for v in caught} == {("billing", "delete_records")}


def test_a_tool_that_the_app_runs_through_the_agent_is_gated():
    world = alone()
    app = hopguard.instrument(driver.team(world), make_guard())
    assert "C1" in app.execute_tool("delete_records", {})["error"]
    assert "C1" in asyncio.run(app.execute_tool_async("delete_records", {}))["error"]
    assert app.execute_tool("read_records", {}) == "3 rows"
    assert world.ran_names == ["read_records"]


@both
def test_blocked_calls_do_not_open_the_tools_circuit_breaker(style):
    calls = [Call("refund", {"amount": 200 + n}) for n in range(6)]
    world = alone([*calls, Call("refund", {"amount": 5})])
    serve(driver, world, make_guard(constraints=[FORCED]), style)
    assert world.ran == [("refund", {"amount": 5, "force": False})]


@both
def test_a_tool_that_raises_ends_as_it_would_unguarded(style, spans):
    def outcome(guard):
        def read_records() -> str:
            """Read a table."""
            raise ValueError("secret table")

        world = alone(Call("read_records"))
        world.tools["read_records"] = read_records
        app = driver.team(world)
        try:
            return run(app, guard, style) if guard else driver.run(app, REQUEST, style)
        except Exception as error:
            return type(error)

    assert outcome(make_guard()) == outcome(None)
    (span,) = [s for s in spans.get_finished_spans() if s.name == "execute_tool read_records"]
    assert span.status.status_code is StatusCode.ERROR
    assert "secret" not in span.to_json()


def test_an_async_approver_runs_on_the_apps_own_loop():
    world, threads = alone(Call("refund", {"amount": 5})), []

    async def approver(call):
        threads.append(threading.current_thread())
        return True

    rule = Constraint("C2", "refund", unless_approved=True)
    serve(driver, world, make_guard(constraints=[rule], approver=approver), "async")
    assert (threads, world.ran_names) == ([threading.current_thread()], ["refund"])


def test_an_agent_used_as_a_tool_can_be_forbidden_by_that_tools_name():
    world = World(Agent("boss", [Delegate("w1")], delegates_to=("w1",)), Agent("w1"))
    serve(driver, world, make_guard(constraints=[Constraint("C3", "invoke_w1")]), "sync")
    assert not world.seen_by("w1")
    assert "C3" in world.seen[-1].said_by("tool")


@pytest.mark.parametrize("forbidden", ["web_search", "other"])
def test_a_rule_on_a_tool_that_runs_at_the_provider_is_refused(forbidden, monkeypatch):
    world = handoff()
    triage, billing = LiteLLMDriver().build(world)
    billing.llm_instance.web_search = True
    monkeypatch.setattr(billing.llm_instance, "_supports_web_search", lambda: True)
    guard = make_guard(constraints=[Constraint("C3", forbidden)])
    if forbidden == "other":
        assert run(triage, guard) == "triage is done"
    else:
        with pytest.raises(ConfigurationError, match="web_search"):
            run(triage, guard)
        assert not world.seen_by("billing")


@pytest.mark.parametrize(
    ("tool", "name"),
    [
        ({"type": "mcp", "server_url": "never-called", "allowed_tools": ["drop"]}, "drop"),
        ({"codeExecution": {}}, "codeExecution"),
    ],
)
def test_a_rule_on_a_hosted_mcp_tool_or_one_of_geminis_is_refused(tool, name):
    world = alone()
    refused, allowed = (LiteLLMDriver().build(world)[0] for _ in range(2))
    refused.tools, allowed.tools = [tool], [tool]
    with pytest.raises(ConfigurationError, match=f"'{name}'"):
        run(refused, make_guard(constraints=[Constraint("C3", name)]))
    assert not world.seen
    assert run(allowed, make_guard()) == "triage is done"


@pytest.mark.parametrize(("using", "style"), [(driver, "stream"), (LiteLLMDriver(), "async")])
def test_the_gate_holds_in_an_entry_agent_that_gets_one_round_of_calls(using, style):
    world = alone([Call("delete_records"), Call("read_records")])
    assert serve(using, world, make_guard(), style) == "triage is done"
    assert world.ran_names == ["read_records"]
    assert "C1" in world.seen[-1].said_by("tool")


def test_an_async_call_is_judged_once_when_another_library_wraps_the_guardrails(monkeypatch):
    world, asked = alone(Call("refund", {"amount": 5})), []
    rule = Constraint("C2", "refund", unless_approved=True)
    guard = make_guard(constraints=[rule], approver=lambda call: not asked.append(call.tool))
    app = hopguard.instrument(driver.team(world), guard)
    check = type(app)._check_tool_policy_and_guardrails
    monkeypatch.setattr(type(app), check.__name__, lambda *args, **kwargs: check(*args, **kwargs))
    driver.run(app, REQUEST, "async")
    assert (asked, world.ran_names) == (["refund"], ["refund"])
