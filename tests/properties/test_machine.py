"""Random runs of a real app, in which each of the guard's decisions must be the model's."""

import asyncio
import sys
from dataclasses import dataclass
from itertools import pairwise

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from hopguard import Budget, Constraint, Handoff, Violation
from tests.properties.model import Call, Model, Place, Refusal
from tests.properties.rig import Failure, Rig, Station
from tests.watching import RULES, TEXT, Telemetry

AGENTS = ["a", "b", "c"]
TOOLS = ["search", "refund", "delete_records", "drop_table", "poll"]
TASKS = ["", "first job", "second job"]
COPIES = {
    None: {},
    "faithful": {"request": TEXT},
    "request_altered": {"request": TEXT.lower()},
    "constraint_dropped": {"constraints": RULES[1:]},
}
picks = st.integers(0, 7)
teams = st.lists(picks, min_size=1, max_size=3)
endings = st.sampled_from(["return", "raise", "cancel"])


@dataclass(eq=False)
class Spot:
    """One place that can make a call, in the app and in the model."""

    station: Station
    place: Place
    call: Call | None = None  # The agent whose body it is.
    caller: "Spot | None" = None  # Who waits for this agent or tool.
    # The guard first sees a task at its first call, so it can't place branches started before then.
    seen: bool = True


def expect(decide, *args, **kwargs):
    try:
        return decide(*args, **kwargs)
    except Refusal as refusal:
        return refusal


def assert_refused(got, refusal):
    assert isinstance(got, Violation), f"expected {refusal}"
    assert got.rule == refusal.rule
    if refusal.path:
        assert (got.path, got.hop) == (refusal.path, len(refusal.path) - 1)
        assert (got.sender, got.receiver) == (None, *refusal.path)[-2:]


class OneBranch(RuleBasedStateMachine):
    rig = None
    repeats = st.sampled_from([1, 2, None])

    @initialize(
        data=st.data(),
        mode=st.sampled_from(["enforce", "observe"]),
        max_hops=st.sampled_from([4, 30, 2, 7, 1, 0]),
        max_total_hops=st.sampled_from([100, 30, 12, 3]),
        corrections=st.sampled_from([0, 2, 9]),
        tool_calls=st.sampled_from([None, 12, 3]),
        model_calls=st.sampled_from([None, 8, 3]),
        team=st.sampled_from([2, 3]),
    )
    def open_request(self, data, team, tool_calls, model_calls, **limits):
        budget = {"tool_calls": tool_calls, "model_calls": model_calls}
        limits |= {"max_tool_repeats": data.draw(self.repeats), "repeatable": ["poll"]}
        limits["max_repeats"] = data.draw(self.repeats)
        self.team = AGENTS[:team]
        self.telemetry = Telemetry()
        self.model = Model(AGENTS, ["delete_records", "drop_table"], budget, **limits)
        guard = self.telemetry.guard(constraints=RULES, budget=Budget(**budget), **limits)
        self.rig = Rig(guard, AGENTS, TOOLS)
        self.ready = [Spot(self.rig.root, self.model.root)]

    def spot(self, pick, fits=lambda spot: True):
        spots = [spot for spot in reversed(self.ready) if fits(spot)]
        return spots[pick % len(spots)] if spots else None

    def name(self, who):
        return self.team[who % len(self.team)]

    def start(self, spot, name, task, how="call"):
        station = self.rig.station(spot.station.threaded)
        got = self.rig.order(spot.station, how, name, task, station)
        call = expect(self.model.call, spot.place, name, task)
        if isinstance(call, Refusal):
            return assert_refused(got, call)
        assert isinstance(got, tuple), f"expected {call.path}"
        spot.seen, (package, prompt) = True, got
        assert (package.path, package.hop) == (call.path, len(call.path) - 1)
        assert (package.sender, package.receiver) == (None, *call.path)[-2:]
        assert (package.request, package.context.get("number")) == (TEXT, call.context)
        if self.model.enforcing and not call.opens:
            assert prompt.startswith(TEXT) and prompt.endswith(task) and "C3" in prompt
        else:
            assert prompt == task
        self.ready.append(Spot(station, call.body, call, spot if how == "call" else None))
        if how == "call":
            self.ready.remove(spot)
        return self.ready[-1]

    def use(self, spot, name, argument=""):
        """Enter a tool. It may call agents, and does so from where its caller stands."""
        body = Spot(self.rig.station(spot.station.threaded), spot.place, None, spot, spot.seen)
        got = self.rig.order(spot.station, "call", name, argument, body.station)
        if refusal := expect(self.model.tool, spot.place, name, argument):
            return assert_refused(got, refusal)
        assert isinstance(got, tuple)
        self.ready[self.ready.index(spot)] = body
        return body

    def leave(self, spot):
        self.ready.remove(spot)
        if spot.caller:
            self.ready.append(spot.caller)

    def end(self, spot, how):
        self.leave(spot)
        if spot.call:
            self.model.finish(spot.call, failed=how != "return")
        if how == "return":
            assert self.rig.order(spot.station, "return", "done") == "done"
        elif how == "raise" or spot.station.threaded:
            assert isinstance(self.rig.order(spot.station, "raise"), Failure)
        else:
            assert isinstance(self.rig.cancel(spot.station), asyncio.CancelledError)

    def hand_off(self, spot, receiver, task, number, copies=None):
        self.leave(spot)
        handoff = Handoff(receiver, task=task, context={"number": number}, **COPIES[copies])
        got = self.rig.order(spot.station, "return", handoff)
        fault = None if copies == "faithful" else copies
        if refusal := expect(self.model.hand_off, spot.call, receiver, task, number, fault):
            assert_refused(got, refusal)
        else:
            assert got is handoff

    @rule(pick=picks, who=picks, task=st.sampled_from(TASKS))
    def call_an_agent(self, pick, who, task):
        self.start(self.spot(pick), self.name(who), task)

    @rule(pick=picks, how=endings)
    def end_an_agent_or_tool(self, pick, how):
        if spot := self.spot(pick, lambda spot: spot.call or spot.caller):
            self.end(spot, how)

    @rule(
        pick=picks,
        steps=st.lists(st.tuples(picks, endings), max_size=4),
    )
    def call_agents_in_turn(self, pick, steps):
        spot = self.spot(pick)
        for who, how in steps:
            if body := self.start(spot, self.name(who), TASKS[1]):
                self.end(body, how)

    @rule(pick=picks, who=st.none() | picks, task=st.sampled_from(TASKS), number=st.integers(1, 2))
    def return_a_handoff(self, pick, who, task, number):
        if spot := self.spot(pick, lambda spot: spot.call):
            self.hand_off(spot, None if who is None else self.name(who), task, number)

    @rule(pick=picks, chain=st.lists(picks, min_size=2, max_size=5), task=st.sampled_from(TASKS))
    def follow_handoffs(self, pick, chain, task):
        spot = self.spot(pick)
        for who, receiver in pairwise(chain):
            if body := self.start(spot, self.name(who), task):
                self.hand_off(body, self.name(receiver), task, TASKS.index(task))

    @rule(
        pick=picks,
        receiver=st.sampled_from(["a", None, "nobody"]),
        copies=st.sampled_from(list(COPIES)),
    )
    def return_a_doubtful_handoff(self, pick, receiver, copies):
        # A trip ends all that is of interest, so it comes late.
        spot = self.spot(pick, lambda spot: spot.call)
        if spot and self.model.total > 5:
            self.hand_off(spot, receiver, "", 1, None if receiver == "nobody" else copies)

    @rule(pick=picks, name=st.sampled_from(TOOLS), stay=st.booleans())
    def call_a_tool(self, pick, name, stay):
        if (body := self.use(self.spot(pick), name)) and not stay:
            self.end(body, "return")

    @rule(
        pick=picks,
        calls=st.lists(st.tuples(st.sampled_from(TOOLS), st.sampled_from(TASKS)), max_size=2),
        rounds=st.integers(1, 3),
        counted=st.booleans(),
    )
    def call_tools_in_rounds(self, pick, calls, rounds, counted):
        spot = self.spot(pick)
        for _ in range(rounds):
            if counted:
                got = self.rig.order(spot.station, "model")
                if refusal := expect(self.model.model_call, spot.place):
                    return assert_refused(got, refusal)
                assert got is None
            for name, argument in calls:
                if body := self.use(spot, name, argument):
                    self.end(body, "return")

    @precondition(lambda self: self.model.total > 2 and "refund" not in self.model.forbidden)
    @rule()
    def add_a_constraint(self):
        self.rig.view.add_constraint(Constraint("C4", forbids="ref*"))
        self.model.forbidden.add("refund")

    @invariant()
    def the_view_agrees(self):
        view, model = self.rig.view, self.model
        assert (view.hops, view.path) == (model.total, model.longest)
        assert [(v.rule, v.outcome) for v in view.violations] == model.violations

    def teardown(self):
        if self.rig is None:
            return
        raised = self.rig.close()
        if sys.exc_info()[0]:
            return  # A step has failed, or the run was cut short in the middle of one.
        if self.model.tripped:
            assert_refused(raised, self.model.tripped)
        else:
            assert raised is None
        assert self.telemetry.unfinished == 0
        keys = [f"hopguard.{key}" for key in ("sender", "receiver", "hop", "ping_pong")]
        spans = [span for span in self.telemetry.spans if span.name.startswith("handoff")]
        recorded = [tuple(span.attributes.get(key, False) for key in keys) for span in spans]
        assert recorded == self.model.handoffs


class ManyBranches(OneBranch):
    # The design doesn't say which branch's count a handoff that crosses branches adds to.
    repeats = st.none()

    def branch(self, spot, threaded):
        threaded = threaded or spot.station.threaded
        station = self.rig.station(threaded)
        self.rig.order(spot.station, "branch", station)
        self.ready.append(Spot(station, spot.place.branch(), seen=threaded))
        return self.ready[-1]

    @rule(pick=picks, who=picks, task=st.sampled_from(TASKS))
    def call_without_waiting(self, pick, who, task):
        if spot := self.spot(pick, lambda spot: not spot.station.threaded):
            self.start(spot, self.name(who), task, "overlap")

    @rule(pick=picks, threaded=st.booleans())
    def start_a_task_or_submit_to_the_pool(self, pick, threaded):
        self.branch(self.spot(pick, lambda spot: spot.seen), threaded)

    @rule(pick=picks, threaded=st.booleans(), team=teams, through_tools=st.booleans())
    def call_agents_on_a_new_branch(self, pick, threaded, team, through_tools):
        spot = self.branch(self.spot(pick, lambda spot: spot.seen), threaded)
        for who in team:
            tool = self.use(spot, "search") if through_tools else None
            for body in filter(None, [self.start(tool or spot, self.name(who), ""), tool]):
                self.end(body, "return")

    @rule(pick=picks, last=st.sampled_from(["call", "overlap"]), order=st.permutations(range(3)))
    def overlap_three_calls_and_look_from_each_side(self, pick, last, order):
        spot = self.spot(pick, lambda s: s.seen and not s.station.threaded and not s.place.inside)
        if spot is None:
            return
        bodies = [self.start(spot, self.name(pick + n), "", "overlap") for n in range(2)]
        made_before = self.branch(spot, threaded=False)
        bodies.append(self.start(spot, self.name(pick + 2), "", last))
        for body in filter(None, [bodies[at] for at in order]):
            self.end(body, "return")
        for side in (made_before, self.branch(spot, threaded=False), spot):
            if body := self.start(side, self.name(pick + 1), ""):
                self.end(body, "return")

    @rule(pick=picks)
    def end_a_branch(self, pick):
        if spot := self.spot(pick, lambda spot: spot.station.work):
            self.leave(spot)
            self.rig.end_branch(spot.station)
            spot.place.ended = True


TestOneBranch, TestManyBranches = OneBranch.TestCase, ManyBranches.TestCase
TestOneBranch.settings = TestManyBranches.settings = settings(
    max_examples=120,
    stateful_step_count=30,
    suppress_health_check=list(HealthCheck),
)
