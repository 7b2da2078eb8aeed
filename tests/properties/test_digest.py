"""The digest tells sets of constraints apart by their content, and by nothing else."""

import json

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import hopguard
from hopguard import ConstraintAltered, ConstraintDropped, Guard, Handoff
from tests.watching import TEXT, relays

DEFAULTS = {"forbids": None, "set_by": "orchestrator", "description": ""}
text = st.text(st.characters(exclude_categories=["Cs"]), max_size=6) | st.text('"\\,:{}e\u0301é ')
FIELDS = {"forbids": st.none() | st.text("ab*", min_size=1), "set_by": text, "description": text}
records = st.fixed_dictionaries({"id": text.filter(str.strip)}, optional=FIELDS)
blocks = st.lists(records, min_size=1, max_size=4, unique_by=lambda record: record["id"])


def digest(of_guard, of_request=()):
    guard = Guard(max_hops=0, constraints=of_guard)
    (agent,) = relays(guard, "a")
    with guard.request(TEXT, constraints=of_request):
        return agent(then=hopguard.current).digest


def carry(block, carried):
    guard = Guard(max_hops=1, constraints=block)
    sender, _ = relays(guard, "ab")
    with guard.request(TEXT) as request:
        sender(then=Handoff("b", constraints=carried))
    return request


@st.composite
def respelled(draw, block):
    """The same constraints in another order of records and keys, with defaults spelled out."""
    spelled = [{**DEFAULTS, **record} if draw(st.booleans()) else record for record in block]
    return [dict(draw(st.permutations(list(r.items())))) for r in draw(st.permutations(spelled))]


@st.composite
def edited(draw, block):
    at, name = draw(st.integers(0, len(block) - 1)), draw(st.sampled_from(list(FIELDS)))
    value = draw(FIELDS[name])
    assume(value != {**DEFAULTS, **block[at]}[name])
    return [*block[:at], {**block[at], name: value}, *block[at + 1 :]], block[at]["id"], name


@given(blocks, st.data())
def test_spelling_and_who_gave_a_constraint_change_no_digest(block, data):
    same, cut = data.draw(respelled(block)), data.draw(st.integers(0, len(block)))
    assert digest(same[:cut], same[cut:]) == digest(block)


@given(blocks)
def test_an_observed_constraint_changes_no_digest(block):
    assert digest([{**block[0], "mode": "observe"}, *block[1:]]) == digest(block[1:])


@given(blocks, st.data())
def test_a_faithful_copy_passes_even_through_json(block, data):
    request = carry(block, json.loads(json.dumps(data.draw(respelled(block)))))
    assert (request.hops, request.violations) == (1, ())


@given(blocks, st.data())
def test_any_edit_changes_the_digest_and_is_named(block, data):
    changed, id_, name = data.draw(edited(block))
    assert digest(changed) != digest(block)
    with pytest.raises(ConstraintAltered, match=name) as caught:
        carry(block, changed)
    assert caught.value.constraint_ids == (id_,)


@given(blocks, st.data())
def test_dropped_constraints_are_named(block, data):
    shuffled, cut = data.draw(st.permutations(block)), data.draw(st.integers(1, len(block)))
    with pytest.raises(ConstraintDropped) as caught:
        carry(block, shuffled[cut:])
    assert set(caught.value.constraint_ids) == {record["id"] for record in shuffled[:cut]}


junk = st.recursive(
    st.none() | st.floats() | st.binary() | text,
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["id", 1, *FIELDS]), inner),
    max_leaves=4,
)


@given(blocks, st.data())
def test_anything_added_is_an_alteration(block, data):
    extra = data.draw(st.sampled_from(block) | records | junk)
    with pytest.raises(ConstraintAltered):
        carry(block, [*block, extra])
