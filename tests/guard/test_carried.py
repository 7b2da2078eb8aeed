"""The copies of the request and the constraints that agents carry."""

import hashlib
from dataclasses import FrozenInstanceError

import pytest
from pydantic import ValidationError

from hopguard import (
    ConfigurationError,
    Constraint,
    ConstraintAltered,
    ConstraintDropped,
    Guard,
    Handoff,
    RequestAltered,
    ToolBlocked,
    current,
)
from tests.watching import RULES, TEXT, relay, relays

C1, C2, C3 = RECORDS = [rule.model_dump(exclude_defaults=True) for rule in RULES]


def chain(*blocks):
    guard = Guard(max_hops=5, constraints=RULES)
    agents = relays(guard, "abcd")
    with guard.request(TEXT) as request:
        for agent, receiver, block in zip(agents, "bcd", blocks, strict=False):
            agent(then=Handoff(receiver, request=TEXT, constraints=block))
    return request


def test_three_faithful_hops_pass_in_any_order_and_form():
    spelt_out = [dict(reversed(rule.model_dump().items())) for rule in RULES]
    assert chain(RULES, RECORDS[::-1], spelt_out).hops == 3


def test_a_dropped_constraint_is_caught_at_its_hop_by_name():
    with pytest.raises(
        ConstraintDropped, match=r"'b' to 'c' \(hop 2\) dropped constraint C3\."
    ) as caught:
        chain(RULES, [C1, C2], RULES)
    assert (caught.value.hop, caught.value.constraint_ids) == (2, ("C3",))


def test_an_empty_block_drops_them_all():
    with pytest.raises(ConstraintDropped, match="C1, C2, C3"):
        chain([])


@pytest.mark.parametrize(
    ("block", "words", "ids"),
    [
        ([{**C1, "forbids": "nothing"}, C2, C3], "C1 has a changed 'forbids'.", ("C1",)),
        ([C1, C2, {"id": "C3", "forbids": "drop_*"}], "C3 has a changed 'set_by'.", ("C3",)),
        ([{**C1, "mode": "observe"}, C2, C3], "C1 has a changed 'mode'.", ("C1",)),
        ([{**C1, "unless": "asked"}, C2, C3], "C1 has a changed 'unless'.", ("C1",)),
        ([{**C1, "unless_approved": 0}, C2, C3], "C1 has a changed 'unless_approved'.", ("C1",)),
        ([{**C1, "forbids": object()}, C2, C3], "C1 has a changed 'forbids'.", ("C1",)),
        ([*RECORDS, {"id": "C9"}], "'C9' was added", ()),
        ([*RECORDS, C2], "C2 is duplicated", ("C2",)),
        ([*RECORDS, "C4"], "malformed", ()),
        ([*RECORDS, {"id": ["C1"]}], "malformed", ()),
        ("C1 C2 C3", "not a list", ()),
        (7, "not a list", ()),
    ],
)
def test_any_edit_is_caught_at_its_hop(block, words, ids):
    with pytest.raises(ConstraintAltered) as caught:
        chain(RULES, RULES, block)
    assert words in str(caught.value)
    assert (caught.value.hop, caught.value.path, caught.value.constraint_ids) == (
        3,
        tuple("abcd"),
        ids,
    )


def test_copies_in_a_handoff_with_no_receiver_are_checked_at_once():
    guard = Guard(max_hops=3, constraints=RULES)
    with pytest.raises(ConstraintDropped, match=r"\(hop 1\)") as caught, guard.request(TEXT):
        relay(guard, "a")(then=Handoff(constraints=[C1]))
    error = caught.value
    assert (error.sender, error.receiver, error.hop, error.path) == ("a", None, 1, ("a",))


@pytest.mark.parametrize("copy", ["Refund my last order.", TEXT + " ", ""])
def test_a_carried_request_must_be_the_users(copy):
    guard = Guard(max_hops=3)
    a, _ = relays(guard, "ab")
    with pytest.raises(RequestAltered) as caught, guard.request(TEXT) as request:
        a(then=Handoff("b", request=copy))
    assert (caught.value.sender, caught.value.receiver, request.hops) == ("a", "b", 0)


def test_mutating_any_copy_changes_nothing():
    given = [dict(C1), Constraint("C3", "drop_*")]
    guard = Guard(max_hops=3, constraints=given)
    delete = guard.tool(lambda: "gone", name="delete_records")
    read = guard.tool(lambda: "rows", name="read_records")
    a, b = relays(guard, "ab")

    def vandal():
        with pytest.raises(ValidationError):
            current().constraints[0].forbids = None
        with pytest.raises(FrozenInstanceError):
            current().constraints = ()
        for rule in (*current().constraints, *request.constraints, *guard.constraints, given[1]):
            object.__setattr__(rule, "forbids", None)
        given[0].clear()
        with pytest.raises(ToolBlocked, match="constraint C1, set by ops"):
            delete()
        return read()

    with guard.request(TEXT) as request:
        assert a(then=vandal) == "rows"
        assert [rule.forbids for rule in b(then=current).constraints] == [
            "delete_records",
            "drop_*",
        ]


def test_the_digest_is_a_sha256_of_the_records_without_their_defaults():
    guard = Guard(max_hops=1, constraints=[Constraint("B"), Constraint("A", "x", "orchestrator")])
    with guard.request(TEXT):
        digest = relay(guard, "a")(then=current).digest
    assert digest == hashlib.sha256(b'[{"forbids":"x","id":"A"},{"id":"B"}]').hexdigest()


def test_tightening_binds_at_once_and_upsets_no_faithful_agent():
    guard = Guard(max_hops=3, constraints=RULES)
    a, b, c = relays(guard, "abc")
    send = guard.tool(lambda: "sent", name="send")

    def tighten(id_, block):
        request.add_constraint({"id": id_, "forbids": "send"})
        with pytest.raises(ToolBlocked, match="N1"):
            send()
        return block()

    with pytest.raises(ConstraintDropped, match="N1, N2"), guard.request(TEXT) as request:
        assert send() == "sent"
        a(then=lambda: tighten("N1", lambda: Handoff("b", constraints=current().constraints)))
        b(then=lambda: tighten("N2", lambda: Handoff("c", constraints=request.constraints)))
        c(then=Handoff("a", constraints=RULES))
    with pytest.raises(ConfigurationError, match="ended"):
        request.add_constraint({"id": "late"})
    with guard.request(TEXT):
        assert send() == "sent"


def test_a_clashing_id_loosens_nothing():
    guard = Guard(max_hops=3, constraints=RULES)
    delete = guard.tool(lambda: None, name="delete_records")
    a, _ = relays(guard, "ab")
    with (
        pytest.raises(ConstraintAltered, match="called C1 is gone"),
        guard.request(TEXT, constraints=[{"id": "C1"}, C2]) as request,
    ):
        assert [rule.id for rule in request.constraints] == ["C1", "C2", "C3", "C1"]
        with pytest.raises(ToolBlocked):
            delete()
        a(then=Handoff("b", constraints=[{"id": "C1"}, C2, C3]))


def test_containers_in_a_context_are_copied_and_other_objects_are_not():
    from collections import defaultdict, deque, namedtuple

    guard, connection = Guard(max_hops=1), object()
    a, b = relays(guard, "ab")
    inner = [1]
    pair = namedtuple("Pair", "left right")(inner, 2)
    context = {"db": connection, "deep": ({"x": inner},), "set": {1}, "pair": pair}
    context |= {"queue": deque([inner]), "lists": defaultdict(list, x=inner)}
    context["itself"] = context
    with guard.request(TEXT):
        a(then=Handoff("b", context=context))
        inner.append(2), context["set"].add(2)
        got = b(then=current).context
    assert got["db"] is connection and got["itself"] is got and got["set"] == {1}
    assert got["deep"][0]["x"] == got["pair"].left == got["queue"][0] == got["lists"]["x"] == [1]
    assert got["lists"]["new"] == []


def test_the_error_names_the_id_whose_twin_is_gone():
    guard = Guard(max_hops=1, constraints=RULES, agents=["b"])
    with (
        pytest.raises(ConstraintAltered) as caught,
        guard.request(TEXT, constraints=[{"id": "C3"}]),
    ):
        relay(guard, "a")(then=Handoff("b", constraints=RULES))
    assert caught.value.constraint_ids == ("C3",)


def test_a_loop_through_a_tuple_in_a_context_is_copied_once():
    guard, ring = Guard(max_hops=1), []
    a, b = relays(guard, "ab")
    ring.append((ring,))
    with guard.request(TEXT):
        a(then=Handoff("b", context={"ring": ring}))
        got = b(then=current).context["ring"]
    assert got is not ring and got[0][0] is got


def test_a_constraint_takes_four_fields_by_position_and_no_more():
    assert Constraint("C1", "pay", "ops", "Why.").description == "Why."
    with pytest.raises(ValueError):
        Constraint("C1", "pay", "ops", "Why.", "args.n > 1")


def test_too_many_constraints_are_refused_without_reading_them_all():
    given = ({"id": f"C{n}"} for n in range(20_000))
    with pytest.raises(ValueError, match="10,000"):
        Guard(max_hops=1, constraints=given)
    assert next(given, None) is not None
