import asyncio
import threading

import pytest

from hopguard import Constraint, Handoff, NoRequest, ToolBlocked
from hopguard.adapters import Run
from tests.watching import TEXT, relay

RULE = Constraint("C1", "refund", when="args.amount > 100", unless_approved=True)


@pytest.fixture(params=["sync tool", "async tool"])
def refund_under(request):
    def make(guard):
        def refund(amount: int, items: list[int] | None = None):
            return "ran"

        async def later(amount: int, items: list[int] | None = None):
            return "ran"

        if request.param == "sync tool":
            return guard.tool(refund)
        return lambda *args: asyncio.run(guard.tool(later, name="refund")(*args))

    return make


@pytest.fixture(params=["sync approver", "async approver", "approver that returns a coroutine"])
def approver_from(request):
    def make(decide):
        async def later(call):
            return decide(call)

        return {"sync approver": decide, "async approver": later}.get(
            request.param, lambda c: later(c)
        )

    return make


def decisions(telemetry):
    return [s.attributes.get("hopguard.approval") for s in telemetry.spans if "refund" in s.name]


def test_each_call_is_asked_about_and_only_true_lets_it_run(telemetry, refund_under, approver_from):
    asked, answers = [], iter([True, "yes", 1, None, OSError()])

    def decide(call):
        asked.append(call)
        if isinstance(answer := next(answers), Exception):
            raise answer
        return answer

    guard = telemetry.guard(constraints=[RULE], approver=approver_from(decide))
    refund, billing = refund_under(guard), relay(guard, "billing")
    with guard.request(TEXT):
        assert refund(100) == billing(then=lambda: refund(150)) == "ran"
        for _ in range(4):
            with pytest.raises(ToolBlocked, match="without approval"):
                refund(150)
    first = asked[0]
    assert (first.tool, first.agent, first.constraint, first.request) == (
        "refund",
        "billing",
        RULE,
        TEXT,
    )
    assert first.args == {"amount": 150, "items": None}
    assert decisions(telemetry) == [None, "approved", "refused", "refused", "refused", "error"]


def test_no_approver_refuses(telemetry, refund_under):
    guard = telemetry.guard(constraints=[RULE])
    with guard.request(TEXT), pytest.raises(ToolBlocked, match=r"Guard\(approver="):
        refund_under(guard)(150)
    assert decisions(telemetry) == ["no_approver"]


@pytest.mark.parametrize("is_async", [False, True])
def test_an_approver_that_never_answers_refuses(telemetry, refund_under, is_async):
    gone = threading.Event()

    async def never(call):
        await asyncio.Event().wait()

    approver = never if is_async else lambda call: gone.wait()
    guard = telemetry.guard(constraints=[RULE], approver=approver, approval_timeout=0.05)
    with guard.request(TEXT), pytest.raises(ToolBlocked, match="approval_timeout"):
        refund_under(guard)(150)
    gone.set()
    assert decisions(telemetry) == ["timeout"]


@pytest.mark.parametrize(("changes", "runs"), [(1, True), (99, False)])
def test_arguments_that_change_during_the_wait_are_asked_about_again(
    telemetry, refund_under, changes, runs
):
    items, asked = [1], []

    def approver(call):
        asked.append(list(call.args["items"]))
        call.args["items"].clear()  # the approver's own copy
        if len(asked) <= changes:
            items.append(2)
        return True

    guard = telemetry.guard(constraints=[RULE], approver=approver)
    with guard.request(TEXT):
        if runs:
            assert (refund_under(guard)(150, items), asked) == ("ran", [[1], [1, 2]])
        else:
            with pytest.raises(ToolBlocked, match="kept changing"):
                refund_under(guard)(150, items)
            assert len(asked) == 3


def test_an_approval_does_not_outrank_another_rule(telemetry):
    asked = []

    def approver(call):
        asked.append(call.constraint.id)
        if call.args["amount"] == 200:
            request.add_constraint({"id": "STOP", "forbids": "refund"})
        return True

    rules = [RULE, Constraint("C2", "ref*", unless_approved=True)]
    guard = telemetry.guard(constraints=rules, approver=approver)
    refund = guard.tool(lambda amount: "ran", name="refund")
    with guard.request(TEXT) as request:
        assert refund(150) == "ran"
        for _ in range(2):
            with pytest.raises(ToolBlocked, match="STOP"):
                refund(200)
    assert asked == ["C1", "C2", "C1"]


@pytest.mark.parametrize("how", ["ends", "trips"])
def test_a_late_approval_runs_nothing_once_the_request_is_over(telemetry, how):
    guard = telemetry.guard(constraints=[RULE], approver=lambda call: answer.wait())

    @guard.tool
    async def refund(amount):
        pytest.fail("ran")

    async def main():
        try:
            async with guard.request(TEXT):
                call = asyncio.ensure_future(refund(150))
                await asyncio.sleep(0)
                if how == "trips":
                    relay(guard, "a")(then=Handoff("ghost"))
        finally:
            answer.set()
            await call

    answer = asyncio.Event()
    with pytest.raises(NoRequest if how == "ends" else KeyError):
        asyncio.run(main())
    assert telemetry.unfinished == 0


@pytest.mark.parametrize(("mode", "rule_mode"), [("observe", "enforce"), ("enforce", "observe")])
def test_nobody_is_asked_in_observe_mode(telemetry, refund_under, mode, rule_mode):
    asked, rule = [], RULE.model_copy(update={"mode": rule_mode})
    guard = telemetry.guard(constraints=[rule], mode=mode, approver=asked.append)
    with guard.request(TEXT) as request:
        assert refund_under(guard)(150) == "ran"
    assert (asked, [v.mode for v in request.violations]) == ([], ["observe"])


def test_an_adapters_approval_covers_the_decorated_tool_once_and_for_those_arguments(telemetry):
    asked = []

    def approver(call):
        asked.append(call.args["amount"])
        return len(asked) == 1

    guard = telemetry.guard(constraints=[RULE], approver=approver)
    refund, run = guard.tool(lambda amount: "ran", name="refund"), Run(guard, TEXT)

    def app():
        with run.start_agent("a").call_tool("refund", {"amount": 150}):
            with pytest.raises(ToolBlocked):
                refund(900)
            assert refund(150) == "ran"
            with pytest.raises(ToolBlocked):
                refund(150)

    run.call(app)
    assert asked == [150, 900, 150]
