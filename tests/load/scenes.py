"""A run of each kind of decision, over tasks and a pool, to compare between surroundings."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import hopguard
from hopguard import Constraint, Guard, Handoff, Violation
from tests.watching import RULES, TEXT, relays

EXPECTED = {
    "pool": "a > b",
    "run_in_executor": "a > b",
    "to_thread": "a > b",
    "task": "a > b",
    "wait_for": "a > b > c",
    "gather": "a > b, a > c",
    "restored": TEXT,
    "forbidden in a pool": "tool_blocked",
    "forbidden by the request": "tool_blocked",
    "ping-pong": "hop_limit",
    "fan-out": "hop_limit",
    "unknown receiver": "unknown_receiver",
    "bare thread": "no_request",
    "pool, afterwards": "no_request",
}


def outcome(work):
    try:
        return work()
    except Violation as error:
        return error.rule


def where():
    return " > ".join(hopguard.current().path)


def in_a_thread(work):
    results = []
    thread = threading.Thread(target=lambda: results.append(outcome(work)))
    thread.start()
    thread.join()
    return results[0]


def decide(**options):
    guard = Guard(max_hops=3, max_total_hops=5, constraints=RULES, **options)
    a, b, c = relays(guard, "abc")
    delete, refund = (guard.tool(lambda: "ran", name=n) for n in ("delete_records", "refund"))
    repeat = guard.agent(lambda task: task, name="repeat")

    async def locate():
        await asyncio.sleep(0)
        return where()

    async_b, async_c = (guard.agent(locate, name=name) for name in "bc")

    async def run_in_executor():
        return await asyncio.get_running_loop().run_in_executor(pool, b, "", where)

    async def to_thread():
        return await asyncio.to_thread(b, "", where)

    async def task():
        return await asyncio.create_task(async_b())

    async def wait_for():
        await asyncio.wait_for(async_b(), 30)
        return await asyncio.wait_for(async_c(), 30)

    async def gather():
        return ", ".join(await asyncio.gather(async_b(), async_c()))

    def after_a(scene):
        with guard.request(TEXT, constraints=[Constraint("R", forbids="refund")]):
            a()
            return scene()

    scenes = {
        scene.__name__: lambda scene=scene: asyncio.run(scene())
        for scene in (run_in_executor, to_thread, task, wait_for, gather)
    } | {
        "pool": lambda: pool.submit(b, then=where).result(),
        "restored": lambda: pool.submit(repeat, "Do it.").result().split("\n")[0],
        "forbidden in a pool": lambda: pool.submit(delete).result(),
        "forbidden by the request": refund,
        "ping-pong": lambda: [agent() for agent in (b, a, b, a)],
        "fan-out": lambda: list(pool.map(b, "123456")),
        "unknown receiver": lambda: b(then=Handoff("nobody")),
        "bare thread": lambda: in_a_thread(c),
    }
    with ThreadPoolExecutor(1) as pool:
        decided = {name: outcome(lambda s=scene: after_a(s)) for name, scene in scenes.items()}
        return decided | {"pool, afterwards": outcome(pool.submit(a).result)}
