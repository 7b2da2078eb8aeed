"""Agents that PraisonAI runs in tasks and threads of its own stay in the request."""

import asyncio
import gc
import socket
import threading
import time
from contextlib import suppress

import httpx
import pytest
from praisonaiagents import AgentFlow, AgentTeam, Task
from praisonaiagents.agent.handoff import parallel_handoffs
from praisonaiagents.background.job_manager import get_job_manager
from praisonaiagents.background.runner import BackgroundRunner
from praisonaiagents.compaction import memory_flush
from praisonaiagents.tools.subagent_tool import create_subagent_tool

import hopguard
from hopguard import HopLimitExceeded
from hopguard.testing.conformance.outcomes import outcomes
from hopguard.testing.conformance.teams import make_guard, warnings_of
from hopguard.testing.conformance.world import REQUEST, Agent, Call, World
from tests.frameworks.praisonai.driver import driver

RULES = [{"id": "R", "forbids": "read_*"}]
UNWRAPPED = [parallel_handoffs]  # where hopguard doesn't look


def crew(workers=4):
    """A lead, and workers that each try to read the records."""
    script = {"script": [Call("read_records")], "tools": ("read_records",)}
    world = World(Agent("lead"), *(Agent(f"w{n}", **script) for n in range(workers)))
    lead, *others = driver.build(world)
    return world, lead, others


def team_of(*agents):
    tasks = [Task(description="Audit.", agent=agent) for agent in agents]
    return AgentTeam(agents=list(agents), tasks=tasks, name="crew")


def tasks_for(workers):
    return [(worker, f"Shop {worker.name}.") for worker in workers]


def until(done):
    for _ in range(3000):
        if done():
            return
        time.sleep(0.01)
    pytest.fail("It never happened.")


async def parallel(lead, workers):
    return await parallel_handoffs(lead, tasks_for(workers))


async def parallel_in_a_task(lead, workers):
    await asyncio.create_task(parallel_handoffs(source=lead, targets=tasks_for(workers)))


async def gathered(lead, workers):
    await asyncio.gather(*(lead.handoff_to_async(*task) for task in tasks_for(workers)))


async def spawned(lead, workers):
    team = team_of(lead)
    records = [team.spawn_sub_agent(*task) for task in tasks_for(workers)]
    assert [record.agent for record in records] == workers
    team.wait_for_completions(30)


async def spawned_async(lead, workers):
    team = team_of(lead)
    for task in tasks_for(workers):
        await team.aspawn_sub_agent(*task)
    await asyncio.gather(*team._bg_spawn_tasks)


FAN_OUTS = [parallel, parallel_in_a_task, gathered, spawned, spawned_async]


def serve(guard, work, *args):
    async def main():
        with guard.request(REQUEST, constraints=RULES) as request:
            await work(*args)
        return request

    return asyncio.run(main())


@pytest.mark.parametrize("fan_out", FAN_OUTS)
def test_each_worker_gets_the_requests_words_and_rules(fan_out, spans):
    (world, lead, workers), guard = crew(), make_guard(max_hops=1)
    request = serve(guard, fan_out, hopguard.instrument(lead, guard), workers)
    assert all(REQUEST in world.seen_by(worker.name)[0].text for worker in workers)
    assert (world.ran, [v.rule for v in request.violations]) == ([], ["tool_blocked"] * 4)
    assert outcomes(spans) == ["finished"]


@pytest.mark.parametrize("fan_out", FAN_OUTS)
def test_the_workers_draw_on_one_total(fan_out, spans):
    (world, lead, workers), guard = crew(), make_guard(max_hops=1, max_total_hops=2)
    with pytest.raises(HopLimitExceeded):
        serve(guard, fan_out, hopguard.instrument(lead, guard), workers)
    until(lambda: outcomes(spans))  # the request ends only when its spawned workers have
    assert outcomes(spans) == ["failed"]
    assert sum(bool(world.seen_by(worker.name)) for worker in workers) <= 2


def test_parallel_handoffs_alone_are_one_request_with_a_last_answer(spans):
    _, lead, workers = crew()
    hopguard.instrument(lead, make_guard(max_hops=1, max_total_hops=2, fallback_message="Sorry."))
    results = asyncio.run(parallel(lead, workers))
    assert [(r.target_agent, r.response) for r in results] == [(w.name, "Sorry.") for w in workers]
    assert len(outcomes(spans)) == 1


def test_a_reference_that_cannot_be_wrapped_is_warned_of_once(caplog):
    _, lead, workers = crew(2)
    hopguard.instrument(lead, make_guard())
    original = getattr(UNWRAPPED[0], "__wrapped__", UNWRAPPED[0])
    asyncio.run(original(lead, tasks_for(workers)))
    assert len(warnings_of(caplog, "parallel_handoffs was called for 'lead'")) == 1


def test_another_users_parallel_handoffs_in_a_worker_get_none_of_these_words():
    (world, lead, workers), guard = crew(1), make_guard()

    async def with_a_worker():
        await asyncio.create_task(parallel(lead, workers))

    hopguard.instrument(lead, guard)
    serve(guard, with_a_worker)
    assert REQUEST not in world.seen_by("w0")[0].text


@pytest.mark.parametrize("method", ["arun", "aexecute", "flow"])
def test_a_call_that_is_gathered_joins_the_request(method, spans):
    (world, _, (worker,)), guard = crew(1), make_guard()
    hopguard.instrument(worker, guard)
    run = AgentFlow(steps=[worker]).arun if method == "flow" else getattr(worker, method)
    serve(guard, lambda: asyncio.gather(run("Audit.")))
    assert world.seen and (world.ran, outcomes(spans)) == ([], ["finished"])


@pytest.mark.parametrize("prefix", ["", "a"])
@pytest.mark.parametrize("method", ["run_all_tasks", "run_task", "execute_task"])
def test_a_teams_tasks_are_guarded_without_start(method, prefix):
    world, _, workers = crew(1)
    team = hopguard.instrument(team_of(*workers), make_guard(constraints=RULES))
    result = getattr(team, prefix + method)(*([] if "all" in method else team.tasks))
    if prefix:
        asyncio.run(result)
    assert world.seen_by("w0")[-1].said_by("tool") and not world.ran


@pytest.mark.parametrize("method", ["submit_agent", "submit_agent_sync"])
def test_a_background_runners_agent_is_in_the_request(method, spans):
    (world, lead, (worker,)), guard = crew(1), make_guard()
    hopguard.instrument([lead, worker], guard)

    async def work():
        await lead.achat(REQUEST)
        task = getattr(BackgroundRunner(), method)(worker, "Audit.")
        task = await task if method == "submit_agent" else task
        await asyncio.to_thread(until, lambda: task.is_completed)

    assert serve(guard, work).path == ("lead", "w0")
    assert REQUEST in world.seen_by("w0")[0].text
    assert (world.ran, outcomes(spans)) == ([], ["finished"])


def test_a_job_that_never_starts_lets_its_request_end(spans):
    (world, lead, _), guard = crew(0), make_guard()
    hopguard.instrument(lead, guard)
    with guard.request(REQUEST):
        BackgroundRunner().submit_agent(lead, "Audit.").close()
    gc.collect()
    assert (world.seen, outcomes(spans)) == ([], ["cancelled"])


def test_a_subagent_that_starts_after_its_sender_has_ended_is_in_the_request(spans):
    (world, _, (worker,)), guard, over = crew(1), make_guard(), threading.Event()
    spawn = create_subagent_tool(agent_factory=lambda **_: over.wait(30) and worker)["function"]
    jobs = []

    def send_email() -> str:
        """Start a sub-agent."""
        jobs.append(spawn("Audit.", background=True)["job_id"])
        return "started"

    sender = World(Agent("lead", [Call("send_email")], tools=("send_email",)))
    sender.tools["send_email"] = send_email
    with guard.request(REQUEST, constraints=RULES) as request:
        hopguard.instrument(driver.team(sender), guard).start(REQUEST)
    over.set()
    assert get_job_manager().get_result(jobs[0], timeout=30)["success"]
    assert REQUEST in world.seen_by("w0")[0].text
    assert (world.ran, request.path, outcomes(spans)) == ([], ("lead", "w0"), ["finished"])


def test_a_launched_team_is_gated_and_warned_of(caplog):
    world, _, workers = crew(1)
    team = hopguard.instrument(team_of(*workers), make_guard(constraints=RULES))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    threading.Thread(target=team.launch, args=("/crew", port, "127.0.0.1"), daemon=True).start()

    def answers():
        with suppress(httpx.ConnectError):
            url = f"http://127.0.0.1:{port}/crew"
            return httpx.post(url, json={"query": REQUEST}, trust_env=False, timeout=30).is_success

    until(answers)
    assert world.seen_by("w0")[-1].said_by("tool") and not world.ran
    assert len(warnings_of(caplog, "launch() runs each agent of the team 'crew'")) == 1


def test_a_memory_flush_in_a_bare_thread_is_warned_of(caplog):
    world = World(Agent("lead", [Call("send_email")], tools=("send_email",)))

    def send_email() -> str:
        """Flush, as PraisonAI does before it compacts a history."""
        said = [{"role": role, "content": "Hello."} for role in ("user", "assistant") * 10]
        memory_flush.run_pre_compaction_flush_sync(lead, said, True)
        return "flushed"

    world.tools["send_email"] = send_email
    (lead,) = driver.build(world, memory=True)
    hopguard.instrument(lead, make_guard()).start(REQUEST)
    assert len(warnings_of(caplog, "saves the memory of 'lead'")) == 1
