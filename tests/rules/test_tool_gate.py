"""Which rules a tool call meets, and what its error tells the caller."""

import pytest

from hopguard import ConfigurationError, Constraint, Guard, ToolBlocked
from hopguard.adapters import Run
from tests.watching import RULES, TEXT, relay


def refusal(call):
    try:
        call()
    except ToolBlocked as error:
        return error
    return None


def test_declared_tools_bind_a_decorated_agent_of_that_name():
    guard = Guard(max_hops=1, agents=["a"])
    guard.declare("a", tools=["read"])
    serve = guard.agent(lambda name, call: refusal(call), name_from="name")
    read, write = (guard.tool(lambda: None, name=name) for name in ("read", "write"))
    with guard.request(TEXT):
        assert serve("a", read) is None
        error = serve("a", write)
    assert (error.rule, error.tool, error.sender) == ("tool_not_allowed", "write", "a")


@pytest.mark.parametrize(
    ("constraints", "tools", "rule"),
    [(RULES, None, "tool_blocked"), ([], ["drop_all"], None), ([], ["read"], "tool_not_allowed")],
)
def test_a_rule_may_mean_a_tool_by_its_alias(constraints, tools, rule):
    guard = Guard(max_hops=1, constraints=constraints)
    guard.declare("a", tools=tools)
    run = Run(guard, TEXT)

    def call():
        run.start_agent("a").call_tool("db_drop_all", {}, aliases=("drop_all",))

    assert getattr(run.call(refusal, call), "rule", None) == rule


@pytest.mark.parametrize("glob", ["drop_*", "drop_al?", "drop_[a]ll"])
def test_each_kind_of_glob_covers_a_tool(glob):
    guard = Guard(max_hops=1, constraints=[Constraint("C1", glob)])
    with guard.request(TEXT):
        assert refusal(guard.tool(lambda: None, name="drop_all"))
        assert not refusal(guard.tool(lambda: None, name="keep_all"))


def test_an_observed_rule_that_cannot_be_judged_hides_no_enforced_one():
    trial = Constraint("NEW", "send", when="args.missing", mode="observe")
    guard = Guard(max_hops=1, constraints=[trial, Constraint("C1", "send")])
    with guard.request(TEXT):
        assert refusal(guard.tool(lambda: None, name="send")).constraint_ids == ("C1",)


def test_a_plain_ban_does_not_read_the_arguments():
    guard = Guard(max_hops=1, constraints=[Constraint("NEW", "send", mode="observe")])
    with guard.request(TEXT) as request:
        guard.tool(lambda amount: None, name="send")(float("nan"))
    assert "can't be cleared" not in str(*request.violations)


def test_the_error_names_the_caller_the_tool_and_the_rule_and_its_summary_no_description():
    rule = Constraint("C1", "send", "ops", "Ann said so.", when="args.n > 1")
    guard = Guard(max_hops=1, constraints=[rule])
    send = guard.tool(lambda n: None, name="send")
    with guard.request(TEXT):
        error = relay(guard, "a")(then=lambda: refusal(lambda: send(2)))
    for words in ("'a' may not call the tool 'send'", "when args.n > 1", "did not run"):
        assert words in error.summary and words in str(error)
    assert "Ann said so." in str(error) and "Ann" not in error.summary
    assert (error.tool, error.ping_pong) == ("send", False)


def test_a_served_agents_own_tools_cannot_leave_out_one_that_no_hook_sees():
    guard = Guard(max_hops=1, agents=["a"])

    @guard.agent(name_from="name", tools=["read"])
    def serve(name, tool):
        run = Run(guard, TEXT)
        run.call(lambda: run.start_agent(name).cannot_gate(tool))

    with guard.request(TEXT):
        serve("a", "read")
        with pytest.raises(ConfigurationError, match="provider"):
            serve("a", "search")


def test_a_request_may_be_tightened_without_end():
    guard = Guard(max_hops=1)
    with guard.request(TEXT) as request:
        for n in range(1200):
            request.add_constraint({"id": f"C{n}", "forbids": f"tool{n}"})
        assert refusal(guard.tool(lambda: None, name="tool0")).constraint_ids == ("C0",)


def test_the_rule_that_names_a_tool_is_cited_ahead_of_a_glob():
    rules = [Constraint("ANY", "*"), Constraint("XML", "toXML")]
    guard = Guard(max_hops=1, constraints=rules)
    with guard.request(TEXT):
        assert refusal(guard.tool(lambda: None, name="toXML")).constraint_ids == ("XML",)


def test_a_call_outside_any_agent_is_at_hop_zero_of_no_path():
    guard = Guard(max_hops=1, constraints=RULES)
    with guard.request(TEXT):
        error = refusal(guard.tool(lambda: None, name="drop_all"))
    assert (error.sender, error.hop, error.path) == (None, 0, ())
