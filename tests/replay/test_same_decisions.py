"""A replay of an observed run decides what an enforcing guard decides on the same run."""

import random
from collections import Counter

import pytest

from tests.replay.programs import a_chain, a_policy, run_adapted, run_decorated
from tests.replay.recorder import assert_same_decisions, recording

APPS = 30
RULES = {"hop_limit", "ping_pong", "tool_loop", "budget", "route_refused"}
TOOL_RULES = {"tool_blocked", "tool_not_allowed"}


def goes_another_way(replayed):
    """A replay ends at a blocked delegation, and can't count repeats past a blocked call."""
    blocked = {target for _, outcome, _, target in replayed.decisions if outcome == "blocked"}
    return "ask" in blocked or (blocked and "max_repeats" in replayed.gaps)


@pytest.mark.parametrize("run", [run_decorated, run_adapted])
def test_a_replay_gives_the_live_guards_decisions(run):
    rules, passed = Counter(), 0
    for seed in range(APPS):
        chance = random.Random(seed)
        app = a_chain(chance)
        with recording() as recorder:
            run(recorder.guard(), app)
            for policy in (a_policy(chance) for _ in range(5)):
                guard, live = recorder.enforcing(policy)
                run(guard, app)
                replayed = recorder.replay(policy)
                print(seed, policy, app, sep="\n")
                if goes_another_way(replayed):
                    first = live[0]
                    assert (first.rule, first.outcome) in {one[:2] for one in replayed.decisions}
                else:
                    assert replayed.gaps == set()
                    assert_same_decisions(replayed, live)
                assert replayed.status == any(found.mode == "enforce" for found in live)
                rules.update(one[0] for one in replayed.decisions)
                passed += not live
    assert rules.keys() == RULES | TOOL_RULES
    assert passed > APPS / 2


@pytest.mark.parametrize("run", [run_decorated, run_adapted])
@pytest.mark.parametrize("lacks", ["notes", "agents and tools"])
def test_with_less_in_the_traces_it_never_passes_in_silence_or_raises_a_false_alarm(run, lacks):
    for seed in range(APPS // 2):
        chance = random.Random(seed)
        app = a_chain(chance)
        with recording() as recorder:
            run(recorder.guard(spans="all" if lacks == "notes" else "handoffs"), app)
            if lacks == "notes":
                recorder.drop_notes()
            for policy in (a_policy(chance) for _ in range(4)):
                guard, live = recorder.enforcing(policy)
                run(guard, app)
                replayed = recorder.replay(policy)
                print(seed, policy, app, sep="\n")
                refused = any(found.mode == "enforce" for found in live)
                assert replayed.status == refused or (refused and replayed.gaps)


@pytest.mark.parametrize("run", [run_decorated, run_adapted])
def test_a_draft_stops_none_of_the_work_that_it_was_drafted_from(run):
    for seed in range(APPS // 3):
        chance = random.Random(seed)
        apps = [a_chain(chance) for _ in range(3)]
        with recording() as recorder:
            for app in apps:
                run(recorder.guard(), app)
            draft = recorder.draft()
            assert "from 3 healthy requests" in draft
            for app in apps:
                guard, live = recorder.enforcing()
                run(guard, app)
                assert live == [], draft
            assert recorder.replay(draft, "--strict").status == 0
