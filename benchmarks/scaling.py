"""CPU time at N and at 10 N, where one request holds thousands of something.

Linear work gives a ratio near 10, and quadratic work one near 100. Arguments pick cases by name.
"""

import contextvars
import gc
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

from hopguard import Guard, Handoff

N = 1000
ROUNDS = 5
TEXT = "Refund all of my failed orders."
WORDS = f"{TEXT} Please tell me what went wrong with the last one and why it is late".split()


def in_own_branch(call):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(contextvars.copy_context().run, call).result()


@contextmanager
def handoffs(count, task, told, send=lambda call: call()):
    """All are returned before the first receiver starts."""
    guard = Guard(max_hops=3 * count)
    a = guard.agent(lambda n: Handoff("b", task=task.format(n), context={"n": n}), name="a")
    b = guard.agent(lambda task: None, name="b")

    def work():
        for n in range(count):
            send(partial(a, n))
        for n in reversed(range(count)):
            b(told.format(n))

    with guard.request(TEXT):
        yield work


@contextmanager
def constraints(count, forbids, calls):
    guard = Guard(max_hops=1)
    tool = guard.tool(lambda: None, name="read_records")
    run = time.monotonic_ns()  # so that no round finds its globs already compiled

    def work():
        for n in range(count):
            request.add_constraint({"id": f"C{n}", "forbids": forbids.format(f"{run}_{n}")})
            if calls:
                tool()

    with guard.request(TEXT) as request:
        yield work


@contextmanager
def turns(count, shape, layout="separate", end=""):
    """The prompt has every second turn, and other text in place of the rest."""
    rng = random.Random(0)
    earlier, other = ([" ".join(rng.choices(WORDS, k=12)) for _ in range(count)] for _ in "ab")
    prompt = shape([(earlier, other)[n % 2][n] for n in range(count)])
    guard = Guard(max_hops=1, layout=layout)
    a, b = (guard.agent(lambda task: None, name=name) for name in "ab")
    with guard.request(TEXT, earlier=[turn + end for turn in earlier]):
        a(TEXT)
        yield partial(b, prompt)


def one_message(texts):
    return [{"role": "user", "content": " ".join(texts)}]


def chat(texts):
    answer = {"role": "assistant", "content": "Done."}
    return [message for text in texts for message in ({"role": "user", "content": text}, answer)]


CASES = {
    "handoffs, one task": partial(handoffs, task="Refund it.", told="Refund it."),
    "handoffs, reworded tasks": partial(handoffs, task="Refund order {}.", told="Pay back {}."),
    "handoffs, quoted tasks": partial(
        handoffs, task="Refund order {}.", told="Refund order {}. Go"
    ),
    "handoffs, a branch each": partial(handoffs, task="Refund it.", told="Go.", send=in_own_branch),
    "constraints": partial(constraints, forbids="drop_{}", calls=False),
    "constraints, tool calls": partial(constraints, forbids="drop_{}", calls=True),
    "constraints, globs, tool calls": partial(constraints, forbids="drop_{}_*", calls=True),
    "turns, string": partial(turns, shape=" ".join),
    "turns, string, trimmed": partial(turns, shape=" ".join, end="\n"),
    "turns, one message, separate": partial(turns, shape=one_message),
    "turns, one message, merged": partial(turns, shape=one_message, layout="merged"),
    "turns, chat, separate": partial(turns, shape=chat),
    "turns, chat, merged": partial(turns, shape=chat, layout="merged"),
}


def seconds(case, count):
    with case(count) as work:
        gc.collect()
        start = time.process_time()
        work()
        return time.process_time() - start


def main(names):
    print(f"{'':<34}{N:>12,}{10 * N:>12,}{'ratio':>8}")
    for name, case in CASES.items():
        if not names or any(part in name for part in names):
            rounds = [(seconds(case, N), seconds(case, 10 * N)) for _ in range(ROUNDS)]
            small, large = map(min, zip(*rounds, strict=True))
            times = f"{small * 1e3:>9.1f} ms{large * 1e3:>9.1f} ms"
            print(f"{name:<34}{times}{large / small:>8.1f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
