"""Counts the model calls of two agents that bounce one task. Run it with `nox -s model_calls`."""

import contextlib
import io
import logging
import sys
from importlib import import_module

from hopguard import Guard
from hopguard.testing.conformance.teams import bouncing
from hopguard.testing.conformance.world import REQUEST

GIVE_UP = 600


def count(driver, guard):
    world = bouncing(driver)
    world.budget = GIVE_UP
    app = driver.team(world)
    if guard is not None:
        app = driver.instrument(app, guard)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            driver.run(app, REQUEST, driver.styles[0])
        ending = "no error"
    except Exception as error:
        ending = type(error).__name__
    calls = len(world.seen)
    return f"still going at {GIVE_UP}" if calls > GIVE_UP else f"{calls}, {ending}"


def main(name):
    logging.disable()
    driver = import_module(f"tests.frameworks.{name}.driver").driver
    guards = None, Guard(max_hops=3, max_total_hops=6), Guard(max_hops=20, max_repeats=2)
    print(f"| {name} | {' | '.join(count(driver, guard) for guard in guards)} |")


if __name__ == "__main__":
    main(sys.argv[1])
