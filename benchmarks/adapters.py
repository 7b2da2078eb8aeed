"""The CPU time of a framework's app with and without the guard. Run it with `nox -s adapters`."""

import contextlib
import gc
import io
import logging
import sys
import time
from importlib import import_module

from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from benchmarks.timing import compare, recording_provider
from hopguard import Budget
from hopguard.testing.conformance.teams import handoff, make_guard
from hopguard.testing.conformance.world import REQUEST, Agent, Call, Say, World

TURNS = 200
CHUNKS = 2000
RECOMMENDED = {
    "max_repeats": 2,
    "max_tool_repeats": 4,
    "budget": Budget(tool_calls=50, model_calls=40, seconds=120),
    "corrections": 2,
    "fallback_message": "I couldn't finish this. Please call us.",
}


def seconds_of(work):
    """Without the collector, whose pauses would land on whichever side happens to be running."""
    gc.disable()
    start = time.process_time()
    answer = work()
    took = time.process_time() - start
    gc.enable()
    assert "is done" in answer, answer
    return took


class Bench:
    """Each method returns a timer. With no guard, the adapter's patches are off."""

    def __init__(self, driver):
        self.driver = driver
        self.style = driver.styles[0]

    def patch(self, on):
        (self.driver.adapter.install if on else self.driver.adapter.uninstall)()

    def build(self, guard, world=None, **options):
        app = self.driver.team(world or handoff(Call("read_records")), **options)
        return self.driver.instrument(app, guard) if guard else app

    def warm_up(self, guard):
        """The first run after the patches change is slower, and a real app changes them once."""
        self.driver.run(self.build(guard), REQUEST, self.style)

    def run(self, guard, patched=False):
        def timer():
            self.patch(guard or patched)
            self.warm_up(guard)
            app = self.build(guard)
            return seconds_of(lambda: self.driver.run(app, REQUEST, self.style))

        return timer

    def build_and_run(self, guard):
        def timer():
            self.patch(guard)
            self.warm_up(guard)
            return seconds_of(lambda: self.driver.run(self.build(guard), REQUEST, self.style))

        return timer

    def long_chat(self, guard):
        self.patch(guard)
        world = World(Agent("triage"), budget=10 * TURNS)
        app = self.build(guard, world, stored=True)

        def turn():
            return self.driver.run(app, f"{len(world.seen)}. {REQUEST}", self.style, "chat")

        def timer():
            self.patch(guard)
            return seconds_of(turn)

        while len(world.seen) < TURNS - 10:
            turn()
        return timer

    def stream(self, guard):
        style = self.driver.streams[-1]

        def read(app, world):
            self.driver.run(app, REQUEST, style)
            assert len(world.shown) >= CHUNKS
            return "".join(world.shown)

        def timer():
            self.patch(guard)
            world = World(Agent("triage", [Say("It is done.\n" * CHUNKS)]))
            app = self.build(guard, world)
            return seconds_of(lambda: read(app, world))

        return timer


def main(name):
    logging.disable()
    trace.set_tracer_provider(recording_provider())
    metrics.set_meter_provider(MeterProvider([InMemoryMetricReader()]))
    bench = Bench(import_module(f"tests.frameworks.{name}.driver").driver)
    guard = make_guard(**RECOMMENDED)
    with contextlib.redirect_stdout(io.StringIO()):
        results = [
            compare(bench.run(guard), bench.run(None)),
            compare(bench.build_and_run(guard), bench.build_and_run(None)),
            compare(bench.long_chat(guard), bench.long_chat(None), rounds=21),
            compare(bench.stream(guard), bench.stream(None), rounds=21),
            compare(bench.run(None, patched=True), bench.run(None)),
        ]
    cells = (f"{ratio:.2f} ({plain * 1000:.0f} ms)" for _, plain, ratio in results)
    print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main(sys.argv[1])
