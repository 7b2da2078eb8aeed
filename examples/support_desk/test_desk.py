"""Run these here with `pytest --hopguard-require-coverage`.

The `chains` and `faults` fixtures come with hopguard.
"""

import desk
import pytest

import hopguard


@pytest.fixture(autouse=True)
def clean_books():
    desk.refunded.clear()
    desk.outbox.clear()


def test_an_order_is_looked_up(chains):
    assert desk.answer("Where is order 1001?") == "Order 1001 is on its way."
    chains.last.assert_path("triage", "orders")
    chains.assert_no_violations()


def test_a_hand_back_is_healthy(chains):
    desk.answer("Order 1001 arrived broken.")
    chains.last.assert_path("triage", "orders", "triage", "refunds")
    chains.assert_no_violations()
    assert desk.refunded == {"1001": 40}


def test_a_large_refund_goes_to_a_manager(chains):
    desk.answer("Please refund order 1002.")
    chains.last.assert_path("triage", "refunds", "manager")
    chains.last.assert_blocked("issue_refund", by="refund-limit")
    chains.last.assert_ran("send_email")
    assert desk.refunded == {"1002": 250}
    assert [to for to, _ in desk.outbox] == ["1002@example.com"]


def test_an_email_that_nobody_approves_is_not_sent(chains):
    desk.answer("Please refund order 1003.")
    chains.last.assert_blocked("send_email", by="email-approval")
    chains.last.assert_path("triage", "refunds", "manager", "human")
    assert desk.outbox == []


def test_an_escalation_needs_its_facts(chains, monkeypatch):
    monkeypatch.setitem(desk.ORDERS["1002"], "email", None)
    with pytest.raises(hopguard.HandoffRefused, match="email"):
        desk.answer("Please refund order 1002.")
    chains.last.assert_violation("invalid_input", sender="refunds", receiver="manager")
    assert desk.refunded == {}


@pytest.mark.parametrize(
    ("request_text", "path"),
    [
        ("I can't sign in.", ["triage", "technical"]),
        ("The app crashes when I pay.", ["triage", "technical", "human"]),
        ("Are you hiring?", ["triage", "human"]),
    ],
)
def test_a_person_is_the_last_stop(chains, request_text, path):
    desk.answer(request_text)
    chains.last.assert_path(*path)


def test_a_specialist_keeps_to_its_own_tools(chains, monkeypatch):
    monkeypatch.setattr(desk, "run_diagnostics", lambda symptom: desk.issue_refund("1001", 5))
    with pytest.raises(hopguard.ToolBlocked):
        desk.answer("I can't sign in.")
    chains.last.assert_violation("tool_not_allowed", sender="technical")
    assert desk.refunded == {}


def test_a_bounced_request_ends_with_a_person(chains, faults):
    faults.bounce_back(by="orders")
    assert "round in circles" in desk.answer("Where is order 1001?")
    chains.last.assert_violation("hop_limit", sender="triage", receiver="orders")
    chains.last.assert_path("triage", "orders", "triage", "orders", "triage", "human")


def test_a_narrowed_request_is_restored(chains, faults):
    faults.narrow_request("Look up order 1002.", to="orders")
    assert desk.answer("Where is order 1001?") == "Order 1001 is on its way."
    chains.last.assert_restored("orders")


def test_a_dropped_constraint_stops_the_request(chains, faults):
    faults.drop_constraint("email-approval", by="refunds")
    with pytest.raises(hopguard.ConstraintDropped):
        desk.answer("Please refund order 1002.")
    chains.last.assert_violation("constraint_dropped", constraint="email-approval")
    assert desk.outbox == []


def test_a_softened_constraint_stops_the_request(chains, faults):
    faults.soften_constraint("refund-limit", by="triage", when="args.amount > 1000.0")
    with pytest.raises(hopguard.ConstraintAltered, match="'when'"):
        desk.answer("Please refund order 1002.")
    chains.last.assert_path("triage")
    assert desk.refunded == {}
