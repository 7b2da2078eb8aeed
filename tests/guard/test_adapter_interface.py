"""The parts of `hopguard.adapters` that no framework is needed to try."""

import pytest

import hopguard
from hopguard import ConfigurationError, Guard, HandoffRefused, HopLimitExceeded, PingPongDetected
from hopguard.adapters import Run, current_runs, current_tools
from tests.watching import RULES, TEXT, relay


def walk(guard, steps):
    """Each step is an agent's name, with a leading = if the app's author fixed it."""
    with guard.request(TEXT) as request:
        run, agent = Run(guard, TEXT), None
        run.open()
        try:
            for step in steps.split():
                agent = run.start_agent(step[-1], after=agent, fixed=len(step) > 1, said="same")
        finally:
            run.close()
    return request.hops, "".join(request.path), "".join(agent.package.path)


def test_fixed_steps_draw_only_on_the_total():
    assert walk(Guard(max_hops=1), "a =b =c d =e") == (4, "abcde", "abcde")
    with pytest.raises(HopLimitExceeded, match="max_hops=1"):
        walk(Guard(max_hops=1), "a =b c d")
    with pytest.raises(HopLimitExceeded, match="max_total_hops=2"):
        walk(Guard(max_hops=1, max_total_hops=2), "a =b =c =d")


def test_a_fixed_step_back_is_a_return():
    assert walk(Guard(max_hops=1), "s a =s b =s c =s") == (3, "sa", "s")
    with pytest.raises(PingPongDetected):
        walk(Guard(max_hops=1, max_repeats=2), "s a =s a =s a")


def test_a_fixed_step_is_not_the_senders_pick_but_the_receiver_may_refuse_it():
    guard = Guard(max_hops=1)
    guard.declare("a", hands_to=[]), guard.declare("c", accepts="none")
    assert walk(guard, "a =b")[0] == 1
    with pytest.raises(HandoffRefused):
        walk(guard, "a =c")


def test_a_receiver_takes_the_handoff_of_the_agent_that_it_follows():
    run = Run(Guard(max_hops=1), TEXT)

    def app():
        senders = [run.start_agent(name) for name in "ab"]
        for sender in senders:
            sender.hand_off("c", reachable=["c"], task=sender.name)
        return [run.start_agent("c", after=sender).package.task for sender in senders[::-1]]

    assert run.call(app) == ["b", "a"]


def test_a_decorated_wrapper_of_the_same_agent_is_no_hop_and_the_loop_goes_on_from_the_run():
    guard = Guard(max_hops=2)

    def framework(*names):
        run = Run(guard, TEXT)

        def app(agent=None):
            for name in names:
                agent = run.start_agent(name, after=agent)
            return agent.package.path

        return run.call(app)

    with guard.request(TEXT):
        assert relay(guard, "a")(then=lambda: framework("a", "b")) == ("a", "b")
    with guard.request(TEXT):
        framework("a", "b")
        assert framework("c") == ("a", "b", "c")


def test_a_resume_keeps_the_path_the_total_and_the_constraints_of_its_own_user_only():
    guard = Guard(max_hops=1)

    def start(text, resume, then):
        run = Run(guard, text, resume=resume)
        return run.call(lambda: then(run))

    def pause(run):
        run.start_agent("c", after=run.start_agent("b", after=run.start_agent("a")), fixed=True)
        run.pause("key")

    with guard.request(TEXT, constraints=RULES):
        start(TEXT, None, pause)
    resumed = start(TEXT, "key", lambda run: run.start_agent("c").package)
    stranger = start("Other.", "key", lambda run: run.start_agent("c").package)
    assert (resumed.path, resumed.sender, len(resumed.constraints)) == (tuple("abc"), "b", 3)
    assert (stranger.path, stranger.constraints) == (("c",), ())
    with pytest.raises(HopLimitExceeded, match="max_hops=1"):
        start(TEXT, "key", lambda run: run.start_agent("d", after=run.start_agent("c")))
    with guard.request(TEXT) as request:
        start(TEXT, "key", lambda run: run.start_agent("c"))
    assert request.hops == 2


@pytest.mark.parametrize(
    ("options", "tools", "refused"),
    [
        ({"constraints": RULES}, None, True),
        ({}, ["read"], True),
        ({}, ["drop_*"], False),
        ({"constraints": RULES, "mode": "observe"}, None, False),
        ({"constraints": [{"id": "C", "forbids": "*", "mode": "observe"}]}, None, False),
    ],
)
def test_a_rule_on_a_tool_that_no_hook_sees_is_refused(options, tools, refused):
    guard = Guard(max_hops=1, **options)
    guard.declare("a", tools=tools)
    run = Run(guard, TEXT)
    try:
        run.call(lambda: run.start_agent("a").cannot_gate("drop_all"))
    except ConfigurationError as error:
        assert refused and "provider" in str(error)
    else:
        assert not refused


def test_hooks_find_the_run_and_the_tool_only_from_inside():
    run = Run(Guard(max_hops=1), TEXT)

    def app():
        with run.start_agent("a").call_tool("read", {}) as tool:
            assert current_tools() == [tool]
        assert (current_runs(), current_tools(), hopguard.current().receiver) == ([run], [], "a")

    run.call(app)
    assert current_runs() == []
    with pytest.raises(ConfigurationError, match="not open"):
        run.start_agent("late")


@pytest.mark.parametrize("obj", [object(), [], "app", Guard, lambda task: None])
def test_an_unknown_object_is_never_left_looking_guarded(obj):
    with pytest.raises(ConfigurationError, match="can't instrument"):
        hopguard.instrument(obj, Guard(max_hops=1))


def test_a_decorated_function_that_is_a_frameworks_agent_counts_once_but_its_recursion_counts():
    guard = Guard(max_hops=1)
    node, run = relay(guard, "a"), Run(guard, TEXT)

    def app():
        assert run.knows("a") and not run.knows("b")
        with run.start_agent("a").inside():
            inner = node(then=lambda: node(then=hopguard.current))
            return node(then=lambda: (hopguard.current().path, current_runs())), inner.path

    assert run.call(app) == ((("a",), [run]), ("a", "a"))
