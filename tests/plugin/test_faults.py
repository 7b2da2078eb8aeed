import asyncio
import copy
from dataclasses import dataclass

import pytest
from pydantic import BaseModel, ConfigDict

import hopguard
from hopguard import Constraint, Guard, Handoff
from hopguard.testing import Faults

REQUEST = "Refund ALL my orders."
RULES = [Constraint(id="C1", forbids="erase"), Constraint(id="C2", description="Be brief.")]


class App:
    """a hands to b, b hands to c, and c answers with what it was told."""

    def __init__(self, **options):
        self.guard = Guard(**{"max_hops": 5, "constraints": RULES, **options})
        self.ran = []
        self.agents = {
            name: self.guard.agent(self.agent(name, receiver), name=name)
            for name, receiver in (("a", "b"), ("b", "c"), ("c", None))
        }

    def agent(self, name, receiver):
        def act(task):
            self.ran.append(name)
            return Handoff(receiver, task=task) if receiver else task

        return act

    def run(self):
        return self.guard.run("a", REQUEST)

    def arun(self):
        return asyncio.run(self.guard.arun("a", REQUEST))

    def own_loop(self):
        with self.guard.request(REQUEST):
            result = Handoff("a", task=REQUEST)
            while isinstance(result, Handoff):
                result = self.agents[result.receiver](result.task)
            return result


@pytest.fixture(params=["run", "arun", "own_loop"])
def loop(request):
    return getattr(App, request.param)


def test_without_a_fault_the_app_is_healthy(chains, faults, loop):
    assert loop(App()).startswith(REQUEST)
    chains.assert_no_violations()


@pytest.mark.parametrize(("by", "sender"), [(None, "a"), ("b", "b")])
def test_drop(chains, faults, loop, by, sender):
    faults.drop_constraint("C2", by=by)
    with pytest.raises(hopguard.ConstraintDropped):
        loop(App())
    chains.last.assert_violation("constraint_dropped", sender=sender, constraint="C2")


@pytest.mark.parametrize(
    ("id", "changes", "field"),
    [("C1", {}, "forbids"), ("C2", {}, "description"), ("C1", {"set_by": "me"}, "set_by")],
)
def test_soften(chains, faults, loop, id, changes, field):
    faults.soften_constraint(id, by="b", **changes)
    with pytest.raises(hopguard.ConstraintAltered, match=field):
        loop(App())
    chains.last.assert_violation("constraint_altered", sender="b", constraint=id)


def test_soften_refuses_a_field_that_does_not_exist(faults):
    with pytest.raises(hopguard.ConfigurationError, match="forbid"):
        faults.soften_constraint("C1", forbid="x")


def test_narrow_is_restored(chains, faults, loop):
    faults.narrow_request("Refund one order.", to="c")
    told = loop(App())
    assert told.index(REQUEST) < told.index("Refund one order.")
    chains.last.assert_restored("c")


def test_narrow_is_refused_where_verbatim_is_required(faults, loop):
    faults.narrow_request("Refund one order.")
    with pytest.raises(hopguard.RequestAltered):
        loop(App(verbatim="require"))


def test_narrow_gets_through_where_the_check_is_off(faults, loop):
    faults.narrow_request("Refund one order.")
    assert loop(App(verbatim="off")) == "Refund one order."


def test_narrow_alters_a_carried_copy(faults):
    guard = Guard(max_hops=1, agents=["b"])
    guard.agent(lambda task: Handoff("b", request=task), name="a")
    faults.narrow_request("Refund one order.", to="b")
    with pytest.raises(hopguard.RequestAltered, match="carries a `request`"):
        guard.run("a", REQUEST)


@dataclass(frozen=True)
class Part:
    text: str


class Message(BaseModel):
    model_config = ConfigDict(frozen=True)
    role: str
    content: list[Part]


@pytest.mark.parametrize(
    "message",
    [
        lambda text: {"role": "user", "content": text},
        lambda text: {"role": "user", "content": [{"type": "text", "text": text}]},
        lambda text: ("user", text),
        lambda text: Message(role="user", content=[Part(text)]),
    ],
)
def test_narrow_rewords_a_copy_of_a_message_list(faults, message):
    guard = Guard(max_hops=1, verbatim="off")
    a, b = (guard.agent(lambda messages: list(messages), name=name) for name in "ab")
    history = [message(REQUEST), {"role": "assistant", "content": REQUEST}]
    before = copy.deepcopy(history)
    faults.narrow_request("One.")
    with guard.request(REQUEST):
        assert a(history) == before
        assert b(history) == [message("One."), before[1]]
    assert history == before


@pytest.mark.parametrize(
    ("options", "rule"), [({}, "hop_limit"), ({"max_hops": 50, "max_repeats": 2}, "ping_pong")]
)
def test_bounce(chains, faults, loop, options, rule):
    faults.bounce_back(by="b")
    with pytest.raises(hopguard.HopLimitExceeded, match="ping-pong"):
        loop(App(**options))
    chains.last.assert_violation(rule)
    assert chains.last.handoffs[:4] == [("a", "b"), ("b", "a")] * 2
    assert "hands to a  hop 4" in chains.last.draw()


def test_under_guard_run_a_bounce_runs_the_real_agents_and_reaches_the_fallback(faults):
    app = App(max_hops=3, fallback="c")
    faults.bounce_back(by="b")
    app.run()
    assert app.ran == ["a", "b", "a", "b", "c"]


def test_a_bounce_meets_the_routes(faults, loop):
    app = App()
    app.guard.declare("b", hands_to=["c"])
    faults.bounce_back(by="b")
    with pytest.raises(hopguard.HandoffRefused):
        loop(app)


def test_a_bounce_from_a_delegate(faults):
    guard = Guard(max_hops=4)
    worker = guard.agent(lambda: "done", name="worker")
    guard.agent(lambda task: worker(), name="boss")
    faults.bounce_back(by="worker")
    with pytest.raises(hopguard.HopLimitExceeded):
        guard.run("boss", REQUEST)


def test_in_observe_mode_a_bounce_is_recorded_and_the_app_goes_on(chains, faults):
    faults.bounce_back(by="b")
    assert App(mode="observe").own_loop() == REQUEST
    chains.last.assert_violation("hop_limit")


@pytest.mark.parametrize(
    "inject",
    [
        lambda faults: faults.drop_constraint("C9"),
        lambda faults: faults.drop_constraint("C1", by="c"),
        lambda faults: faults.soften_constraint("C1", by="typo"),
        lambda faults: faults.narrow_request("One.", to="a"),
        lambda faults: faults.bounce_back(by="a"),
    ],
)
def test_a_fault_that_never_happened_is_a_failure(inject):
    with Faults() as faults:
        inject(faults)
        App().run()
        with pytest.raises(AssertionError, match="was never injected"):
            faults.assert_injected()


def test_faults_end_with_their_test():
    with Faults() as faults:
        faults.drop_constraint("C1")
    assert App().run().startswith(REQUEST)
