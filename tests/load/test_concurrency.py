"""Many requests at once, over one guard, one event loop and one thread pool."""

import asyncio
import logging
import sys
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from opentelemetry import trace

import hopguard
from hopguard import Constraint, Handoff, HopLimitExceeded, NoRequest, ToolBlocked
from tests.watching import TEXT, relays

REQUESTS = 10_000
WORKERS = 8
TOOLS = ["refund", "email", "export"]


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level(logging.ERROR, "hopguard")


@pytest.fixture
def eager_switching():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(usual)


class Desk:
    """Each user has their own words, their own forbidden tool and their own number of hops."""

    def __init__(self, guard, pool):
        self.guard, self.pool = guard, pool
        self.tools = {name: guard.tool(lambda: None, name=name) for name in TOOLS}
        self.triage, self.billing, self.clerk = map(
            guard.agent, (self.triage, self.billing, self.clerk)
        )
        self.views, self.seen = {}, defaultdict(list)
        self.all_open = asyncio.Event()

    async def triage(self, task, user):
        await asyncio.sleep(0)
        return Handoff("billing", task=f"Bill user {user}.", context={"user": user})

    async def billing(self, task, user):
        self.seen[user].append((task, hopguard.current().context))
        loop = asyncio.get_running_loop()
        jobs = [loop.run_in_executor(self.pool, self.clerk, "File.") for _ in range(1 + user % 2)]
        self.seen[user] += await asyncio.gather(*jobs)
        if user % 10 == 3:
            raise ConnectionError
        if user % 10 == 5:
            asyncio.current_task().cancel()
            await asyncio.sleep(0)
        return Handoff("triage") if user % 10 == 7 else None

    def clerk(self, task):
        blocked = []
        for name, tool in self.tools.items():
            try:
                tool()
            except ToolBlocked as error:
                blocked.append((name, error.constraint_ids))
        return task, blocked

    async def serve(self, user):
        own = Constraint(f"U{user}", forbids=TOOLS[user % 3])
        async with self.guard.request(f"I am user {user}.", constraints=[own]) as view:
            self.views[user] = view
            handoff = await self.triage("", user)
            if len(self.views) == REQUESTS:
                self.all_open.set()
            await self.all_open.wait()
            await self.billing(handoff.task, user)

    async def serve_all(self):
        return await asyncio.gather(*map(self.serve, range(REQUESTS)), return_exceptions=True)


def assert_workers_keep_nothing(pool, agent):
    together = threading.Barrier(WORKERS)

    def job(_):
        together.wait(30)
        assert not trace.get_current_span().get_span_context().is_valid
        with pytest.raises(NoRequest):
            agent("")

    list(pool.map(job, range(WORKERS)))


def test_nothing_crosses_between_ten_thousand_open_requests(telemetry):
    guard = telemetry.guard(max_hops=2, max_total_hops=3)
    with ThreadPoolExecutor(WORKERS) as pool:
        desk = Desk(guard, pool)
        endings = asyncio.run(desk.serve_all())
        assert_workers_keep_nothing(pool, desk.clerk)

    spans = defaultdict(Counter)
    for span in telemetry.spans:
        spans[f"{span.context.trace_id:032x}"][span.name] += 1
    for user, ending in enumerate(endings):
        view, clerks, tool = desk.views[user], 1 + user % 2, TOOLS[user % 3]
        head = (
            f"I am user {user}.\n\nConstraints that bind every agent on this request:\n"
            f"- U{user}: Never call {tool}. (set by orchestrator)\n\n"
        )
        assert desk.seen[user] == [
            (f"{head}Bill user {user}.", {"user": user}),
            *[(f"{head}File.", [(tool, (f"U{user}",))])] * clerks,
        ]
        failure = {3: ConnectionError, 5: asyncio.CancelledError, 7: HopLimitExceeded}
        assert type(ending) is failure.get(user % 10, type(None))
        assert (view.hops, view.path) == (1 + clerks, ("triage", "billing", "clerk"))
        rules = ["tool_blocked"] * clerks + ["hop_limit"] * (user % 10 == 7)
        assert [violation.rule for violation in view.violations] == rules
        names = spans[view.trace_id]
        assert (names["invoke_workflow agents"], names[f"execute_tool {tool}"]) == (1, clerks)
    assert telemetry.unfinished == 0
    counted = sum(point.value for point in telemetry.points("hopguard.handoffs"))
    assert counted == sum(view.hops for view in desk.views.values())


@pytest.mark.usefixtures("eager_switching")
@pytest.mark.parametrize("kind", ["delegation", "transfer", "entry"])
def test_racing_branches_spend_the_total_exactly(telemetry, kind):
    total = 20
    # Counting repeats puts a call, where threads can switch, between checking and spending a hop.
    guard = telemetry.guard(max_hops=total, max_total_hops=total, max_repeats=total)
    boss, worker = relays(guard, ["boss", "worker"])

    def race(granted):
        def spend(_):
            with suppress(HopLimitExceeded):
                worker(then=Handoff("worker") if kind == "transfer" else None)
                granted.append(True)

        list(pool.map(spend, range(2 * total)))

    with ThreadPoolExecutor(WORKERS) as pool:
        for _ in range(100):
            granted = []
            with pytest.raises(HopLimitExceeded), guard.request(TEXT) as request:
                if kind == "delegation":
                    boss(then=lambda: race(granted))  # noqa: B023
                else:
                    race(granted)
            assert request.hops == total
            # The first entry is free, and one that races with a handoff draws on the total too.
            most = total + (kind == "entry")
            assert 0 < len(granted) <= most if kind == "transfer" else len(granted) == most
    assert telemetry.unfinished == 0


@pytest.mark.usefixtures("eager_switching")
def test_racing_branches_within_the_total_are_all_let_through(telemetry):
    guard = telemetry.guard(max_hops=1, max_total_hops=200)
    boss, worker = relays(guard, ["boss", "worker"])
    with ThreadPoolExecutor(WORKERS) as pool, guard.request(TEXT) as request:
        answers = boss(then=lambda: list(pool.map(lambda n: worker(then=n), range(200))))
    assert (answers, request.hops, request.violations) == (list(range(200)), 200, ())


@pytest.mark.usefixtures("eager_switching")
def test_constraints_added_by_racing_branches_are_all_kept(telemetry):
    added = [Constraint(f"C{n}", forbids=f"tool_{n}") for n in range(500)]
    with ThreadPoolExecutor(WORKERS) as pool, telemetry.guard().request(TEXT) as request:
        list(pool.map(request.add_constraint, added))
    assert set(request.constraints) == set(added)
