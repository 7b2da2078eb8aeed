"""Replaying and drafting under a real framework. Each framework's folder gives it a driver."""

import random
from contextlib import suppress

import pytest

from hopguard import Violation
from hopguard.testing.conformance.teams import bouncing, serve
from hopguard.testing.conformance.world import Agent, Call, Delegate, Pass, Say, World
from tests.replay.programs import a_policy
from tests.replay.recorder import assert_same_decisions, recording

AGENTS, TOOLS = ("triage", "billing", "search"), ("read_records", "fetch_url", "refund")
READ, FETCH, REFUND = Call("read_records"), Call("fetch_url"), Call("refund", {"amount": 5})


def team(triage, billing=(), search=(), **options):
    return World(
        Agent("triage", triage, TOOLS, passes_to=("billing",), delegates_to=("search",)),
        Agent("billing", billing, TOOLS, passes_to=("triage",), forgetful=True, **options),
        Agent("search", search, TOOLS),
    )


def healthy_work():
    return [
        team([Say("Hello.")]),
        team([Pass("billing")], [READ, REFUND]),
        team([Pass("billing")], [[READ, REFUND], FETCH, FETCH, FETCH, FETCH, FETCH, FETCH]),
        team([Delegate("search"), Pass("billing")], [REFUND, Pass("triage")], [READ, READ]),
    ]


def random_work(seed):
    chance = random.Random(seed)

    def script(*others):
        return chance.choices([READ, READ, FETCH, REFUND, *others], k=chance.randint(1, 4))

    triage = script(Pass("billing"), Pass("billing"), Delegate("search"))
    return team(triage, script(Pass("triage"), Pass("triage")), script()[:2])


class ReplayCases:
    driver = None

    @pytest.fixture
    def recorder(self):
        with recording() as recorder:
            yield recorder

    @pytest.mark.parametrize("style", ["sync", "async"])
    def test_a_draft_lets_the_same_work_through_and_stops_other_work(self, recorder, style):
        answers = [serve(self.driver, w, recorder.guard(), style) for w in healthy_work()]
        draft = recorder.draft()
        assert "from 4 healthy requests" in draft
        assert 'repeatable = [\n    "fetch_url",' in draft
        assert "would start to receive the user's own words" in draft.split("[agents.billing]")[1]
        assert recorder.replay(draft, "--strict").status == 0

        guard, found = recorder.enforcing()
        assert [serve(self.driver, w, guard, style) for w in healthy_work()] == answers
        assert found == []

        serve(self.driver, world := team([REFUND]), guard, style)
        assert (world.ran, [one.rule for one in found]) == ([], ["tool_not_allowed"])
        with pytest.raises(Violation, match="ping-pong"):
            serve(self.driver, bouncing(self.driver), guard, style)

    def test_a_draft_lists_a_tool_that_runs_at_the_provider(self, recorder):
        def hosted():
            return team([Pass("billing")], hosted=True)

        answer = serve(self.driver, hosted(), recorder.guard(), "sync")
        recorder.draft()
        assert serve(self.driver, hosted(), recorder.enforcing()[0], "sync") == answer
        replayed = recorder.replay("max_hops = 3\n[agents.billing]\ntools = []")
        assert replayed.decisions == {
            ("hosted_tool", "stopped", "billing", self.driver.hosted_tool)
        }

    def test_a_draft_allows_for_a_pause(self, recorder):
        def run(guard):
            world = team([READ, Pass("billing")], [READ, REFUND, FETCH])
            serve(self.driver, world, guard, "sync", stored=True, confirm=("refund",))

        def serve(driver, world, guard, style, **build):
            app = driver.instrument(driver.team(world, **build), guard)
            driver.run(app, "Refund me.", style, "c1")
            assert world.ran_names[-2:] == ["refund", "fetch_url"]

        run(recorder.guard())
        replayed = recorder.replay(recorder.draft())
        assert (replayed.status, replayed.gaps) == (0, {"max_repeats", "max_tool_repeats"})
        guard, found = recorder.enforcing()
        run(guard)
        assert found == []
        assert recorder.replay("max_hops = 1\n[budget]\ntool_calls = 4").status == 0
        assert recorder.replay("max_hops = 1\n[budget]\ntool_calls = 3").status == 1

    @pytest.mark.parametrize("seed", range(12))
    def test_a_replay_gives_the_live_guards_decisions(self, recorder, seed):
        serve(self.driver, random_work(seed), recorder.guard(), "async")
        chance = random.Random(seed)
        for policy in (a_policy(chance, AGENTS, TOOLS) for _ in range(5)):
            guard, live = recorder.enforcing(policy)
            with suppress(Violation):
                serve(self.driver, random_work(seed), guard, "async")
            print(policy)
            assert_same_decisions(recorder.replay(policy), live)
