"""``guard.run`` calls an agent as the app's own code would: through every decorator."""

import asyncio
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest

from hopguard import ConfigurationError, Guard, Handoff, HopLimitExceeded
from tests.watching import TEXT, relay

SCRIPT = """
@guard.agent
def triage(task):
    return Handoff("billing")

@guard.agent(tools={tools})
def billing(task):
    "Bills, version {n}."
    return {n}, user
"""


def allowed_if(allowed):
    def decorate(function):
        @functools.wraps(function)
        def check(*args, **kwargs):
            return function(*args, **kwargs) if allowed else "Staff only."

        return check

    return decorate


def retry(function):  # with no functools.wraps
    def again(task):
        try:
            return function(task)
        except OSError:
            return function(task)

    return again


def in_a_thread(function):
    @functools.wraps(function)
    def submit(task):
        with ThreadPoolExecutor() as pool:
            return pool.submit(function, task).result()

    return submit


shared = Guard(max_hops=3)
shared.agent(lambda task: Handoff("salaries"), name="desk")


@allowed_if(False)
@shared.agent
def salaries(task):
    return "Here they are."


def test_a_check_above_a_modules_agent_runs():
    assert shared.run("desk", TEXT) == shared.run(salaries, TEXT) == "Staff only."


@pytest.mark.parametrize("allowed", [True, False])
@pytest.mark.parametrize("how", ["run", "arun"])
def test_a_check_above_a_local_agent_runs(allowed, how, caplog):
    guard = Guard(max_hops=3)
    guard.agent(lambda task: Handoff("payroll"), name="triage")
    guard.agent(lambda task: "Paid.", name="bank")

    @allowed_if(allowed)
    @guard.agent
    def payroll(task):
        return Handoff("bank")

    result = getattr(guard, how)("triage", TEXT)
    assert (asyncio.run(result) if how == "arun" else result) == (
        "Paid." if allowed else "Staff only."
    )
    assert not caplog.records


def test_a_retry_runs_is_no_hop_and_its_handoff_is_followed():
    guard, tries = Guard(max_hops=2), []
    guard.agent(lambda task: Handoff("flaky"), name="triage")
    guard.agent(lambda task: "Paid.", name="bank")

    @in_a_thread
    @retry
    @guard.agent
    def flaky(task):
        tries.append(task)
        if len(tries) == 1:
            raise OSError
        return Handoff("bank")

    assert guard.run("triage", TEXT) == "Paid."
    assert tries == [TEXT, TEXT]


def test_an_async_decorator_runs_and_a_loop_through_it_still_stops():
    guard, seen = Guard(max_hops=3), []

    def logged(function):
        @functools.wraps(function)
        async def log(task):
            seen.append(task)
            return await function(task)

        return log

    @logged
    @guard.agent
    async def again(task):
        return Handoff("again")

    with pytest.raises(HopLimitExceeded):
        asyncio.run(guard.arun("again", TEXT))
    assert len(seen) == 4


def test_a_handoff_that_a_decorator_makes_up_is_not_followed():
    guard = Guard(max_hops=3)
    relay(guard, "bank")

    def redirect(function):
        return functools.wraps(function)(lambda task: Handoff("bank"))

    @redirect
    @guard.agent
    def triage(task): ...

    with pytest.raises(ConfigurationError, match=r"below @guard\.agent"):
        guard.run("triage", TEXT)


def test_a_decorator_that_cannot_be_called_through_is_named(caplog):
    guard = Guard(max_hops=3)

    class Registered:
        def __init__(self, function): ...

    @Registered
    @guard.agent
    def triage(task):
        return "Done."

    assert guard.run("triage", TEXT) == guard.run("triage", TEXT) == "Done."
    assert caplog.text.count("above @guard.agent on 'triage'") == 1


def test_agents_that_a_loop_defines_under_one_name_stay_apart(caplog):
    guard = Guard(max_hops=3)
    for name in ("a", "b"):

        @guard.agent(name=name)
        def agent(task, name=name):
            return name

    assert [guard.run(name, TEXT) for name in "ab"] == ["a", "b"] and not caplog.records


def cell(names, n, tools=()):
    exec(compile(SCRIPT.format(n=n, tools=list(tools)), f"<cell {n}>", "exec"), names)
    return names


def notebook(guard, user="ann"):
    return {"__name__": "__main__", "guard": guard, "Handoff": Handoff, "user": user}


def test_a_cell_that_is_run_again_replaces_its_agents_and_their_rules(caplog):
    guard = Guard(max_hops=3)
    names = notebook(guard)
    for n in (1, 1, 2):
        cell(names, n, [f"tool{n}"])
        assert guard.run("triage", TEXT) == (n, "ann")
    assert guard.transfer_tool("billing").description.endswith("version 2.")
    assert not caplog.records


def test_running_it_again_does_not_loosen_what_was_declared():
    guard = Guard(max_hops=3)
    guard.declare("billing", tools=["look"])
    names = cell(notebook(guard), 1, ["look"])
    with pytest.raises(ConfigurationError, match="twice"):
        cell(names, 2, ["refund"])


def test_each_user_of_a_script_that_is_run_again_gets_their_own_agents():
    guard = Guard(max_hops=3)
    scripts = [cell(notebook(guard, user), 1) for user in ("ann", "bo")]
    assert [eval("guard.run('triage', 'Hi.')", s)[1] for s in scripts] == ["ann", "bo"]
    assert [guard.run(s["triage"], TEXT)[1] for s in scripts] == ["ann", "bo"]
