"""ADK's ``RemoteA2aAgent`` and ``to_a2a``."""

import json
from importlib import metadata

import httpx
import pytest
from a2a.client import ClientConfig, create_client
from a2a.types import TaskState
from google.adk.a2a.utils.agent_to_a2a import to_a2a
from google.adk.agents import Agent
from google.adk.runners import InMemoryRunner
from google.adk.tools import AgentTool
from google.genai import types
from starlette.applications import Starlette

import hopguard
from hopguard import Budget, BudgetExceeded, ConfigurationError, HandoffRefused, HopLimitExceeded
from tests.protocols.a2a.adk_team import Does, passing, remote
from tests.protocols.a2a.calling import WORDS, ask
from tests.protocols.a2a.serving import NO_PROXY, log, pair_of
from tests.remote.team import NO_ERASING, make_guard

pytestmark = pytest.mark.anyio
each_executor = pytest.mark.parametrize("legacy", [True, False], ids=["legacy", "new"])


@pytest.fixture(scope="module")
def adk_pair():
    with pair_of("adk_service") as urls:
        yield urls


@pytest.fixture
def far(adk_pair, monkeypatch):
    monkeypatch.setenv("no_proxy", NO_PROXY["no_proxy"])
    for url in adk_pair:
        log(url, "erased"), log(url, "calls")
    return adk_pair[0]


def runner_of(agent, guard):
    runner = InMemoryRunner(agent)
    runner.auto_create_session = True
    return hopguard.instrument(runner, guard) if guard else runner


async def run(runner, message=WORDS):
    content = types.UserContent(message)
    return [e async for e in runner.run_async(user_id="u", session_id="s", new_message=content)]


def said(events):
    return [part.text for e in events if e.content for part in e.content.parts if part.text][-1]


def calling(agent):
    model = Does(tool=agent.name, arguments={"request": "a refund"})
    return Agent(name="triage", model=model, tools=[AgentTool(agent)])


@each_executor
@pytest.mark.parametrize("name", ["billing", "remote_billing"])
async def test_a_call_costs_one_hop(far, name, legacy):
    guard = make_guard(max_hops=1)
    triage = passing("triage", remote(name, f"{far}/erase", guard, use_legacy=legacy))
    runner = runner_of(triage, guard)
    with guard.request(WORDS) as request:
        read = json.loads(said(await run(runner)))
    assert (request.hops, read["path"]) == (1, ["triage", "billing"])
    assert read["result"] == {"result": "erased"}
    stored = str(log(far, "sessions")) + repr(runner.session_service.sessions)
    assert "ALL my orders" in stored
    assert "hg1." not in stored


@each_executor
async def test_the_far_agent_gets_the_words_and_the_constraints(far, legacy):
    guard = make_guard(max_hops=1, constraints=[NO_ERASING])
    triage = calling(remote("billing", f"{far}/erase", guard, use_legacy=legacy))
    result = json.loads(said(await run(runner_of(triage, guard))))["result"]
    read = json.loads(result["result"])
    assert WORDS in "".join(read["texts"])
    assert "C1" in read["result"]["error"]
    assert log(far, "erased") == 0


async def test_rules_on_the_remote_agents_name_bind_the_far_agent(far):
    guard = make_guard()
    guard.declare("outside", verbatim="withhold", tools=["look"])
    triage = calling(remote("outside", f"{far}/erase", guard))
    result = json.loads(said(await run(runner_of(triage, guard))))["result"]
    assert json.loads(result["result"])["texts"] == ["a refund"]
    assert log(far, "erased") == 0


@each_executor
async def test_a_loop_stops_at_max_hops(adk_pair, far, legacy):
    guard = make_guard(max_hops=3)
    triage = passing("triage", remote("billing", f"{far}/loop", guard, use_legacy=legacy))
    with pytest.raises(HopLimitExceeded) as caught:
        await run(runner_of(triage, guard))
    assert caught.value.path == ("triage", "billing", "shipping", "billing", "shipping")
    assert [log(url, "calls") for url in adk_pair] == [2, 1]


async def test_services_that_only_pass_a_call_on_stop_too(far):
    guard = make_guard(max_hops=3)
    with pytest.raises(HopLimitExceeded, match="max_hops=3"):
        await run(runner_of(remote("billing", f"{far}/relay", guard), guard))


@pytest.mark.parametrize("sender", [lambda agent: passing("triage", agent), calling])
async def test_a_far_stop_ends_in_the_callers_fallback_message(far, sender):
    guard = make_guard(max_hops=2, fallback_message="Please call us.")
    runner = runner_of(sender(remote("billing", f"{far}/loop", guard)), guard)
    assert said(await run(runner)) == "Please call us."
    assert "A2A request failed" not in repr(runner.session_service.sessions)


async def test_the_far_model_calls_come_out_of_the_budget(far):
    guard = make_guard(budget=Budget(model_calls=3))
    triage = calling(remote("billing", f"{far}/erase", guard))
    with pytest.raises(BudgetExceeded):
        await run(runner_of(triage, guard))
    assert (len(triage.model.calls), log(far, "erased")) == (1, 1)


@each_executor
@pytest.mark.parametrize("constraints", [[], [NO_ERASING]], ids=["free", "constrained"])
async def test_a_confirmation_pauses_the_far_task_and_costs_no_hop(far, legacy, constraints):
    """With or without a guard, ADK doesn't resume a remote agent that was transferred to."""
    guard = make_guard(max_hops=0)
    runner = runner_of(remote("billing", f"{far}/confirm", guard, use_legacy=legacy), guard)
    with guard.request(WORDS, constraints=constraints):
        asked = [call for event in await run(runner) for call in event.get_function_calls()][-1]
    assert log(far, "erased") == 0
    yes = types.FunctionResponse(id=asked.id, name=asked.name, response={"confirmed": True})
    read = json.loads(said(await run(runner, [types.Part(function_response=yes)])))
    assert (read["path"], log(far, "erased")) == (["billing"], 0 if constraints else 1)


async def test_a_plain_client_calls_an_adk_service(far):
    guard = make_guard(max_hops=1)
    config = ClientConfig(httpx_client=httpx.AsyncClient(timeout=60))
    async with hopguard.instrument(await create_client(f"{far}/erase", config), guard) as client:

        @guard.agent
        async def triage(task):
            return await ask(client)

        with guard.request(WORDS, constraints=[NO_ERASING]) as request:
            await triage(WORDS)
    assert (request.path, log(far, "erased")) == (("triage", "billing"), 0)


async def test_a_remote_agent_calls_a_plain_executor(far, billing):
    guard = make_guard(max_hops=1)
    runner = runner_of(passing("triage", remote("billing", f"{billing}/agent", guard)), guard)
    facts = json.loads(said(await run(runner)))
    assert (facts["request"], facts["path"]) == (WORDS, ["triage", "billing"])


async def test_a_far_refusal_is_a_correction_for_a_sender_that_waits(far, billing):
    guard = make_guard(corrections=1)
    triage = calling(remote("billing", f"{billing}/picky/kind", guard))
    with guard.request(WORDS) as request:
        events = await run(runner_of(triage, guard))
    assert "You can't hand off to 'billing'" in json.loads(said(events))["result"]["error"]
    assert [error.outcome for error in request.violations] == ["corrected"]


async def test_a_far_refusal_of_a_transfer_stops_the_run(far, billing):
    guard = make_guard(corrections=1)
    for url in (f"{far}/picky", f"{billing}/picky/kind"):
        with pytest.raises(HandoffRefused, match="team:desk"):
            await run(runner_of(passing("triage", remote("billing", url, guard)), guard))
    assert log(far, "erased") == 0


@pytest.mark.parametrize(("name", "erased"), [("billing", 0), ("outside", 1)])
async def test_a_condition_on_a_name_that_the_far_agent_lacks_is_warned_of(
    far, caplog, name, erased
):
    guard = make_guard(constraints=[{**NO_ERASING, "when": f"agent == '{name}'"}])
    await run(runner_of(passing("triage", remote(name, f"{far}/erase", guard)), guard))
    assert log(far, "erased") == caplog.text.count("calls itself 'billing'") == erased


async def test_a_remote_agent_in_task_mode_stops_too(far):
    guard = make_guard(max_hops=3)
    billing = remote("billing", f"{far}/loop", guard, mode="task")
    model = Does(tool="billing", arguments={"request": "a refund"})
    with pytest.raises(HopLimitExceeded):
        await run(runner_of(Agent(name="triage", model=model, sub_agents=[billing]), guard))
    assert len(model.calls) == 1


def test_instrumenting_only_the_app_from_to_a2a_is_warned_of(caplog):
    hopguard.instrument(Starlette(), make_guard())
    assert "to_a2a" not in caplog.text
    hopguard.instrument(to_a2a(Agent(name="billing", model=Does())), make_guard())
    assert "Instrument the executor" in caplog.text


def test_an_old_a2a_sdk_is_refused_before_any_run(monkeypatch):
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda n: "0.3.9" if n == "a2a-sdk" else version(n))
    with pytest.raises(ConfigurationError, match=r"a2a-sdk 0\.3\.9, which is too old"):
        remote("billing", "http://127.0.0.1", make_guard())


async def test_an_outside_caller_sees_the_summary(far):
    config = ClientConfig(streaming=False, httpx_client=httpx.AsyncClient(timeout=60))
    async with await create_client(f"{far}/loop", config) as outsider:
        answer = await ask(outsider, text=WORDS)
    assert answer.state == TaskState.TASK_STATE_FAILED
    assert "max_hops=5" in answer.text


async def test_a_peer_without_hopguard_works_as_before(far, caplog):
    guard = make_guard(max_hops=1)
    await run(runner_of(passing("triage", remote("billing", f"{far}/plain", guard)), guard))
    await run(runner_of(passing("triage", remote("billing", f"{far}/plain")), guard))
    await run(runner_of(passing("triage", remote("billing", f"{far}/erase")), None))
    assert log(far, "erased") == 3
    assert "takes envelopes" not in caplog.text
    assert caplog.text.count("without opening its envelope") == 1


async def test_a_remote_agent_that_is_not_instrumented_sends_nothing_and_says_so(far, caplog):
    guard = make_guard()
    events = await run(runner_of(passing("triage", remote("billing", f"{far}/erase")), guard))
    assert json.loads(said(events))["path"] == ["billing"]
    assert "hopguard.instrument(remote_agent, guard)" in caplog.text


async def test_a_guarded_runner_refuses_an_envelope_that_nothing_opened(far):
    guard = make_guard(constraints=[NO_ERASING])
    events = await run(runner_of(passing("triage", remote("billing", f"{far}/half", guard)), guard))
    assert events[-1].error_code
    assert log(far, "erased") == 0
    await run(runner_of(passing("triage", remote("billing", f"{far}/half")), guard))
    assert log(far, "erased") == 1


@pytest.mark.parametrize(("other", "message"), [(None, "Runner"), (make_guard(), "one guard")])
async def test_the_runner_needs_the_remote_agents_guard(far, other, message):
    with pytest.raises(ConfigurationError, match=message):
        await run(runner_of(remote("billing", f"{far}/erase", make_guard()), other))
    assert log(far, "erased") == 0
