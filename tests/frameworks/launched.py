"""Checks a framework under `hopguard run`. Run as a program, this is the uninstrumented app."""

import json
import sys
from importlib import import_module

from tests.launching import NO_AGENT, POLICY, PYTHON, launch, policy_in


def check_under_the_launcher(name, first_import, folder):
    """``first_import`` is how an app usually starts to use the framework."""
    import_module(f"tests.frameworks.{name}.driver")  # the app inherits its switches for uploads
    app = [PYTHON, "-m", __name__, name, first_import]
    policy = policy_in(folder, "max_total_hops = 3" + POLICY)
    done = launch("--policy", policy, "--record", folder / "traces.jsonl", *app)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout.splitlines()[-1])
    assert results
    for result in results.values():
        assert result == {"ran": ["read_records"], "answered": True, "loop": "hop_limit"}
    assert NO_AGENT not in done.stderr
    recorded = (folder / "traces.jsonl").read_text("utf-8")
    assert "billing" in recorded
    assert import_module("hopguard.testing.conformance.world").REQUEST[:20] not in recorded


def main(name, first_import):
    import_module(first_import)  # before any of hopguard, so that the launcher must notice it
    from hopguard import Violation
    from hopguard.testing.conformance.teams import bouncing, handoff, varied
    from hopguard.testing.conformance.world import REQUEST, Call

    driver, results = import_module(f"tests.frameworks.{name}.driver").driver, {}
    for style in driver.styles:
        world = handoff(Call("delete_records"), Call("read_records"))
        answer = driver.run(driver.team(world), REQUEST, style)
        results[style] = {"ran": world.ran_names, "answered": "is done" in answer}
        try:
            driver.run(driver.team(bouncing(driver, varied())), REQUEST, style)
        except Violation as violation:
            results[style]["loop"] = violation.rule
    print("\n" + json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
