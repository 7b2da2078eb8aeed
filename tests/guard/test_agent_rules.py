"""Tools per agent, routes, typed input, the echo, transfer tools, the router and the fallback."""

import asyncio
import re
from contextlib import suppress

import pytest
from pydantic import BaseModel

from hopguard import (
    ConfigurationError,
    ConstraintDropped,
    Guard,
    Handoff,
    HandoffRefused,
    HopLimitExceeded,
    ToolBlocked,
    UnknownReceiver,
    current,
)
from tests.watching import RULES, TEXT, relay, relays


@pytest.fixture
def guard():
    return Guard(max_hops=3, constraints=RULES, agents=["served"])


class Escalation(BaseModel):
    order: int
    reason: str = ""


def test_an_agent_may_call_only_its_tools(guard):
    get, shell = (guard.tool(lambda: "ran", name=name) for name in ("get_order", "shell"))
    billing, free = relay(guard, "billing", tools=["get_*"]), relay(guard, "free")
    served = guard.agent(lambda name, then: then(), name_from="name", tools=[])
    with guard.request(TEXT) as request:
        assert billing(then=get) == billing(then=lambda: free(then=shell)) == shell() == "ran"
        with pytest.raises(ToolBlocked, match=r"'billing' may not call the tool 'shell'.*get_\*"):
            billing(then=shell)
        with pytest.raises(ToolBlocked, match="its tools are none"):
            served("served", get)
    assert [(v.rule, v.tool) for v in request.violations] == [
        ("tool_not_allowed", "shell"),
        ("tool_not_allowed", "get_order"),
    ]


WAYS = {
    "returned": lambda sender, receiver, name: sender(then=Handoff(name)),
    "unnamed": lambda sender, receiver, name: (sender(then=Handoff()), receiver()),
    "implicit": lambda sender, receiver, name: (sender(), receiver()),
    "delegated": lambda sender, receiver, name: sender(then=receiver),
}


def passes(way, sender_options, receiver_options):
    guard = Guard(max_hops=3)
    a, b = relay(guard, "a", **sender_options), relay(guard, "b", **receiver_options)
    try:
        with guard.request(TEXT):
            WAYS[way](a, b, "b")
    except HandoffRefused as error:
        assert (error.rule, error.sender, error.receiver) == ("route_refused", "a", "b")
        return False
    return True


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("sender", "receiver", "expected"),
    [
        ({"hands_to": ["b"]}, {}, True),
        ({"hands_to": ["[bc]"]}, {}, True),
        ({"hands_to": ["c"]}, {}, False),
        ({"hands_to": []}, {}, False),
        ({}, {"accepts": "all"}, True),
        ({}, {"accepts": "other"}, True),
        ({}, {"accepts": "none"}, False),
        ({}, {"accepts": "self"}, False),
        ({"team": "desk"}, {"accepts": "team:desk"}, True),
        ({"team": "desk"}, {"accepts": ["self", "team:desk"]}, True),
        ({"team": "ops"}, {"accepts": "team:desk", "team": "desk"}, False),
        ({}, {"accepts": "team:None"}, False),
    ],
)
def test_routes(way, sender, receiver, expected):
    assert passes(way, sender, receiver) is expected


def test_an_entry_is_no_handoff_and_self_means_itself(guard):
    with guard.request(TEXT):
        relay(guard, "closed", accepts="none")()
        relay(guard, "again", accepts=["self", "other"])(then=Handoff("again"))
    with guard.request(TEXT):
        relay(guard, "own", accepts="self")(then=Handoff("own"))
    with pytest.raises(HandoffRefused), guard.request(TEXT):
        relay(guard, "others", accepts="other")(then=Handoff("others"))


def test_routes_of_a_function_that_serves_many_agents(guard):
    served = guard.agent(lambda name: Handoff("served"), name_from="name", hands_to=[])
    with pytest.raises(HandoffRefused), guard.request(TEXT):
        served("served")
    with pytest.raises(ConfigurationError, match="declare"):
        guard.agent(lambda name: None, name_from="name", accepts="none")


def test_code_cannot_quietly_replace_a_declared_rule(guard):
    guard.declare("a", tools=["get_*"])
    relay(guard, "a", tools=["get_*"], hands_to=[])
    with pytest.raises(ConfigurationError, match="`tools` twice"):
        relay(guard, "a", tools=["*"])
    for bad in (
        {"accepts": "team:"},
        {"accepts": "b"},
        {"input_type": dict},
        {"echo": 1},
        {"team": 1},
    ):
        with pytest.raises(ConfigurationError, match=next(iter(bad))):
            guard.declare("c", **bad)


@pytest.mark.parametrize("receiver", ["manager", None])
def test_typed_input(guard, receiver, caplog):
    a, manager = relay(guard, "a"), relay(guard, "manager", input_type=Escalation)
    with guard.request(TEXT):
        a(then=Handoff(receiver, context={"order": "7"}))
        assert manager(then=current).input == Escalation(order=7)
    with (
        pytest.raises(HandoffRefused, match="no valid Escalation: order") as caught,
        guard.request(TEXT),
    ):
        a(then=Handoff(receiver, context={"order": "SECRET"})), manager()
    assert caught.value.rule == "invalid_input" and "SECRET" not in caplog.text
    with guard.request(TEXT):
        assert a(then=lambda: manager(then=current)).input is None


async def echo_later(package):
    return [rule.id for rule in package.constraints]


@pytest.mark.parametrize(
    "echo", [echo_later, lambda p: "I hold C3, C1 and C2.", lambda p: {"C1", "C2", "C3", "C9"}]
)
def test_a_whole_echo_lets_the_agent_start(guard, echo):
    @guard.agent(echo=echo)
    async def later(task):
        return "ran"

    with guard.request(TEXT):
        assert relay(guard, "a", echo=echo)(then="ran") == asyncio.run(later("")) == "ran"


@pytest.mark.parametrize(
    ("answer", "lost"), [(["C1", "C2"], "C3"), ("C10, C2, C3", "C1"), (None, "C1, C2, C3")]
)
def test_an_echo_that_lacks_an_id_stops_the_agent(telemetry, answer, lost):
    guard = telemetry.guard(constraints=RULES)
    with pytest.raises(ConstraintDropped, match=f"constraint {lost}, so"), guard.request(TEXT):
        relay(guard, "a", echo=lambda package: answer)(then=pytest.fail)
    assert telemetry.unfinished == 0


def test_an_echo_that_fails_stops_the_agent_unless_observed(guard):
    with guard.request(TEXT), pytest.raises(ZeroDivisionError):
        relay(guard, "a", echo=lambda package: 1 / 0)(then=pytest.fail)
    watcher = Guard(max_hops=1, constraints=RULES, mode="observe")
    with watcher.request(TEXT):
        assert relay(watcher, "a", echo=lambda package: 1 / 0)(then="ran") == "ran"


def test_transfer_tools_follow_the_routes_and_return_handoffs(guard):
    @guard.agent(input_type=Escalation)
    def manager(task):
        """Decides on exceptions."""
        return current()

    triage = relay(guard, "triage", hands_to=["m*", "closed", "triage"])
    relay(guard, "closed", accepts="none"), relay(guard, "other")
    (tool,) = guard.transfer_tools("triage")
    assert (tool.name, tool.description) == (
        "transfer_to_manager",
        "Hand the request to manager. Decides on exceptions.",
    )
    assert tool.parameters["required"] == ["reason", "order"]
    assert list(tool.parameters["properties"]) == ["reason", "task", "order"]
    with guard.request(TEXT):
        triage(then=tool(reason="angry", task="decide", order=7))
        package = manager("")
    assert (package.reason, package.task, package.input) == (
        "angry",
        "decide",
        Escalation(order=7, reason="angry"),
    )
    named = guard.transfer_tool("other", name="escalate", description="Do.")
    assert (named.name, named.description, named()) == ("escalate", "Do.", Handoff("other"))
    for misuse in (
        lambda: guard.transfer_tools("ghost"),
        lambda: guard.transfer_tool("other", name="a b"),
    ):
        with pytest.raises(ConfigurationError):
            misuse()


def test_transfer_tool_names_are_valid_and_unique(guard):
    names = ["a b", "a_b", "a.b", "客服", "销售", "x" * 70, "x" * 71]
    relays(guard, names)
    tools = guard.transfer_tools("served")
    assert [tool().receiver for tool in tools] == names
    assert len({tool.name for tool in tools}) == len(names)
    assert all(re.fullmatch(r"transfer_to[\w-]{1,53}", tool.name, re.ASCII) for tool in tools)


def test_the_router_picks_a_receiver_and_is_checked():
    guard = Guard(max_hops=3, router=lambda package: package.context["to"])
    guard.agent(lambda task: Handoff(context={"to": task}), name="a", hands_to=["b"])
    guard.agent(lambda task: "b ran", name="b"), relay(guard, "c")
    assert guard.run("a", "b") == "b ran"
    for pick, error in (("c", HandoffRefused), ("ghost", UnknownReceiver)):
        with pytest.raises(error):
            guard.run("a", pick)


def desk(human, **options):
    guard = Guard(max_hops=2, constraints=RULES, fallback="human", **options)
    guard.agent(lambda task: Handoff("b"), name="a")
    guard.agent(lambda task: Handoff("a"), name="b")
    guard.agent(human, name="human", accepts="none")
    return guard


@pytest.mark.parametrize(
    "options", [{}, {"max_repeats": 1, "max_total_hops": 2}, {"mode": "observe"}]
)
def test_a_stopped_loop_goes_once_to_the_fallback(options):
    caught = []
    guard = desk(lambda task: (task, current()), on_violation=caught.append, **options)
    task, package = guard.run("a", TEXT)
    assert task.startswith(TEXT) and task.count(TEXT) == 1 and "ping-pong" in task
    assert [package.violation] == caught[:1] and isinstance(package.violation, HopLimitExceeded)
    assert (package.request, package.path) == (TEXT, ("a", "b", "a", "human"))
    assert asyncio.run(guard.arun("a", TEXT))[1].path == package.path


def test_the_fallback_is_bound_by_the_constraints_and_cannot_hand_off():
    guard = desk(lambda task: act())
    for act, error in (  # noqa: B007
        (guard.tool(lambda: None, name="delete_records"), ToolBlocked),
        (lambda: Handoff("a"), HandoffRefused),
        (relay(guard, "c"), HandoffRefused),
    ):
        with pytest.raises(error):
            guard.run("a", TEXT)


def test_the_fallback_is_only_for_limits_in_a_request_that_run_opened():
    guard = desk(lambda task: pytest.fail("ran"))
    with pytest.raises(HopLimitExceeded), guard.request(TEXT):
        guard.run("a", TEXT)
    guard.agent(lambda task: Handoff("ghost"), name="lost")
    with pytest.raises(UnknownReceiver):
        guard.run("lost", TEXT)


def test_check_lists_what_would_pass_in_silence():
    guard = Guard(max_hops=1, constraints=RULES, fallback="human")
    guard.tool(lambda: None, name="delete_records")
    relay(guard, "a", tools=["get_*"], hands_to=["ghost", "b"])
    guard.agent(lambda question: None, name="b", accepts="team:x")
    assert [(f.kind, f.subject) for f in guard.check()] == [
        ("unmatched_tool", "C3"),
        ("unmatched_tool", "a"),
        *[("route_to_nobody", name) for name in ("a", "a", "b", "human")],
        ("no_prompt", "b"),
    ]
    sound = Guard(max_hops=1, constraints=RULES[:1])
    relay(sound, "a", hands_to=["b"]), relay(sound, "b", hands_to=[])
    assert (sound.check(tools=["delete_records"]), sound.routes()) == ([], [("a", "b")])


def test_an_echo_may_start_with_an_id_and_its_error_lists_those_it_lacks(guard):
    agent = relay(guard, "a", echo=lambda package: "C1 and C3")
    with pytest.raises(ConstraintDropped) as caught, guard.request(TEXT):
        relay(guard, "first")(), agent()
    assert caught.value.constraint_ids == ("C2",)


def test_a_validators_words_stay_out_of_the_summary(guard):
    class Picky(BaseModel):
        note: str

        def model_post_init(self, context):
            raise ValueError(self.note)

    guard.declare("b", input_type=Picky)
    with pytest.raises(HandoffRefused, match="SECRET") as caught, guard.request(TEXT):
        relay(guard, "a")(then=Handoff("b", context={"note": "SECRET"}))
    assert "SECRET" not in caught.value.summary


def test_routes_reach_agents_listed_by_name_and_heed_the_senders_team():
    guard = Guard(max_hops=1, agents=["X1", "remote_*"])
    guard.declare("a", team="ops", description="First line.")
    guard.declare("b", accepts="team:ops")
    offered = {
        sender: [tool.name for tool in guard.transfer_tools(sender)] for sender in ("a", "X1")
    }
    assert offered == {"a": ["transfer_to_b", "transfer_to_X1"], "X1": ["transfer_to_a"]}


def test_the_step_to_the_fallback_is_a_transfer_that_draws_only_on_the_total(telemetry):
    guard = telemetry.guard(max_hops=1, fallback="human", on_handoff=(seen := []).append)
    (
        guard.agent(lambda task: Handoff("b"), name="a"),
        guard.agent(lambda task: Handoff("c"), name="b"),
    )
    guard.declare("c")
    guard.agent(lambda task: current(), name="human")
    package = guard.run("a", TEXT)
    error = package.violation
    assert (package.reason, package.task) == (str(error), str(error))
    assert package.context == {"violation": error} and seen[-1] == package
    hop = telemetry.span("handoff b -> human").attributes
    assert hop["hopguard.kind"] == "transfer" and not hop.get("hopguard.ping_pong")
    assert telemetry.span("invoke_workflow agents").attributes["hopguard.depth"] == 1
    assert telemetry.points("hopguard.request.hops")[0].sum == 2


@pytest.mark.parametrize("mode", ["enforce", "observe"])
def test_the_fallback_may_be_the_refused_receiver_and_may_call_tools(mode):
    guard = Guard(max_hops=0, max_repeats=2, fallback="human", mode=mode)
    page = guard.tool(lambda: "paged", name="page")
    guard.agent(lambda task: Handoff("human"), name="a")
    guard.agent(lambda task: page(), name="human")
    assert guard.run("a", TEXT) == "paged"


def test_two_methods_that_are_one_agent_by_accident_are_pointed_out(caplog):
    guard = Guard(max_hops=1)

    class Billing:
        @guard.agent
        def run(self, task): ...

        @guard.agent(name="orders")
        def one(self, task): ...

        @guard.agent(name="orders")
        def other(self, task): ...

    assert (guard.check(), caplog.text) == ([], "")

    class Triage:
        @guard.agent
        def run(self, task): ...

    assert re.search(r"Billing\.run and .*Triage\.run are both", caplog.text)
    assert [(f.kind, f.subject) for f in guard.check()] == [("agent_name", "run")]


def test_check_finds_a_misspelt_agent_and_a_missing_approver():
    def findings(name, approver):
        rule = {"id": "C1", "forbids": "pay", "unless_approved": True}
        guard = Guard(max_hops=1, constraints=[rule], approver=approver)
        guard.declare(name, tools=[]), guard.declare("remote", tools=[]), relay(guard, "billing")
        return [(f.kind, f.subject) for f in guard.check(tools=["pay"])]

    assert findings("biling", None) == [("no_approver", "C1"), ("agent_name", "biling")]
    assert findings("billing", bool) == []


@pytest.mark.parametrize("mode", ["enforce", "observe"])
@pytest.mark.parametrize("name", ["delete_records", "shell"])
def test_the_log_says_truly_whether_the_tool_was_stopped(mode, name, caplog):
    guard = Guard(max_hops=1, constraints=RULES, mode=mode)
    with suppress(ToolBlocked), guard.request(TEXT):
        relay(guard, "a", tools=["delete_*"])(then=guard.tool(lambda: None, name=name))
    assert ("did not run" in caplog.text, "did not stop" in caplog.text) == (
        mode == "enforce",
        mode == "observe",
    )


def test_a_class_is_no_agent_and_a_function_is_no_receiver(guard):
    with pytest.raises(ConfigurationError, match="Decorate the method"):
        guard.agent(Escalation)
    a = relay(guard, "a")
    with guard.request(TEXT), pytest.raises(ConfigurationError, match="by its name"):
        a(then=Handoff(a))


def test_a_tool_that_a_sibling_task_polls_is_no_progress():
    guard = Guard(max_hops=50, max_repeats=2)
    (a, b), poll = relays(guard, "ab"), guard.tool(lambda: None, name="poll")

    async def bounce():
        for _ in range(3):
            a(then=Handoff("b")), b()
            await turns.put(None)
            await turns.join()

    async def polls():
        while True:
            await turns.get()
            poll(), turns.task_done()

    async def main():
        async with guard.request(TEXT):
            sibling = asyncio.create_task(polls())
            try:
                await asyncio.create_task(bounce())
            finally:
                sibling.cancel()

    turns = asyncio.Queue()
    with pytest.raises(HopLimitExceeded, match="max_repeats"):
        asyncio.run(main())
