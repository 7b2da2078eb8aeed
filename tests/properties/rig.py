"""A real app under a real guard, which takes one step at a time when it is told to.

Each loop, task, pool submission, agent and tool is a `Station` that waits for orders. Every order
gets exactly one answer, so a run is the same each time although it has real threads and tasks.
"""

import asyncio
import queue
from concurrent.futures import ThreadPoolExecutor

import hopguard
from tests.watching import TEXT


class Failure(Exception):
    """An agent's own error."""


class Station:
    def __init__(self, threaded):
        self.threaded = threaded
        self.orders = queue.SimpleQueue() if threaded else asyncio.Queue()
        self.task = self.work = None

    async def next_order(self):
        if self.threaded:
            return self.orders.get()
        self.task = asyncio.current_task()
        return await self.orders.get()


def complete(coroutine):
    """Run a coroutine that never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("it suspended")


class Rig:
    def __init__(self, guard, agents, tools):
        self._guard = guard
        self._guarded = {name: self._both_kinds(guard.agent, name) for name in agents}
        self._guarded |= {name: self._both_kinds(guard.tool, name) for name in tools}
        self._loop = asyncio.new_event_loop()
        self._pool = ThreadPoolExecutor(64)
        self._answers = asyncio.Queue()
        self._stations, self._work = [], []
        self.root = self.station(threaded=False)
        self._main = self._loop.create_task(self._serve_request())
        self.view = self._await_answer()

    def station(self, threaded):
        self._stations.append(Station(threaded))
        return self._stations[-1]

    def order(self, station, *order):
        station.orders.put_nowait(order)
        return self._await_answer()

    def cancel(self, station):
        station.task.cancel()
        return self._await_answer()

    def end_branch(self, station):
        station.orders.put_nowait(("return", None))
        self._loop.run_until_complete(station.work)

    def close(self):
        """Let everything return, and give what leaving the request raised."""
        for station in self._stations:
            station.orders.put_nowait(("return", None))
        try:
            return self._loop.run_until_complete(self._main)
        finally:
            self._pool.shutdown()
            self._loop.close()

    def _both_kinds(self, decorator, name):
        def plain(task):
            return complete(self._body(task))

        async def coroutine(task):
            return await self._body(task)

        return [decorator(fn, name=name) for fn in (coroutine, plain)]

    async def _body(self, task):
        station = self._starting
        self._answer((hopguard.current(), task))
        return await self._serve(station)

    async def _serve_request(self):
        try:
            async with self._guard.request(TEXT) as view:
                self._answer(view)
                await self._serve(self.root)
                await asyncio.gather(*self._work)
        except hopguard.Violation as error:
            return error

    async def _serve(self, station):
        while True:
            match await station.next_order():
                case "return", value:
                    return value
                case ("raise",):
                    raise Failure
                case "call", name, task, body:
                    self._starting = body
                    await self._report(self._call(name, task, station.threaded))
                case "overlap", name, task, body:
                    self._starting = body
                    called_here = self._guarded[name][False](task)
                    self._work.append(asyncio.create_task(self._report(called_here)))
                case ("model",):
                    await self._report(self._count_model_call())
                case "branch", other:
                    other.work = self._start_branch(other)
                    self._work.append(other.work)
                    self._answer(None)

    async def _call(self, name, task, threaded):
        result = self._guarded[name][threaded](task)
        return result if threaded else await result

    async def _count_model_call(self):
        self._guard.count_model_call()

    def _start_branch(self, station):
        if not station.threaded:
            return asyncio.create_task(self._serve(station))
        submitted = self._pool.submit(complete, self._serve(station))
        return asyncio.wrap_future(submitted, loop=self._loop)

    async def _report(self, work):
        try:
            self._answer(await work)
        except (Exception, asyncio.CancelledError) as error:
            self._answer(error)

    def _answer(self, answer):
        self._loop.call_soon_threadsafe(self._answers.put_nowait, answer)

    def _await_answer(self):
        return self._loop.run_until_complete(asyncio.wait_for(self._answers.get(), 20))
