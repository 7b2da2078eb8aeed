"""Seeded properties of the envelope."""

import itertools

import pytest
from cryptography.fernet import Fernet
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

import hopguard
from hopguard import EnvelopeRejected, Handoff, HopLimitExceeded
from tests.remote.team import KEY, NO_ERASING, WORDS, described, make_guard

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)
# Lone surrogates too: a JSON body can put one in a str.
unicode = st.text(st.characters(exclude_categories=()) | st.sampled_from('\ud83d\ude00\0\r\n"\\'))
scalars = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
)
values = st.recursive(
    scalars | unicode, lambda v: st.lists(v) | st.dictionaries(unicode, v), max_leaves=8
)

with make_guard().request(WORDS, constraints=[NO_ERASING]) as _request:
    TOKEN = _request.snapshot()


def rejected(token):
    with pytest.raises(EnvelopeRejected), make_guard().resume(token):
        pass


@seeded
@given(unicode, st.lists(unicode, max_size=3), st.text(), unicode, st.dictionaries(unicode, values))
@example("\ud83d\ude00", ["😀"], "", "", {})
def test_any_unicode_round_trips(text, earlier, description, task, context):
    there, here = make_guard(agents=["b"]), make_guard()
    a = there.agent(lambda: Handoff("b", reason=task, task=task, context=context), name="a")
    b = here.agent(lambda: hopguard.current(), name="b")
    rules = [{"id": "C", "description": description}]
    with there.request(text, earlier=earlier, constraints=rules) as request:
        a()
        token = request.snapshot()
        expected = there.agent(lambda: hopguard.current(), name="b")()
    assert token.isascii()
    with here.resume(token):
        assert b() == expected


@seeded
@given(st.integers(0, len(TOKEN)), st.integers(0, len(TOKEN)), st.text(max_size=3) | st.just("="))
@example(len(TOKEN), 0, "=")
@example(20, 0, "!")
@example(2, 0, "0")
def test_any_alteration_is_rejected(start, removed, put):
    altered = TOKEN[:start] + put + TOKEN[start + removed :]
    assume(altered.strip() != TOKEN)
    rejected(altered)


def test_every_one_character_change_and_every_cut_is_rejected():
    for at, old in enumerate(TOKEN):
        rejected(TOKEN[:at])
        rejected(TOKEN[:at] + chr(ord(old) ^ 1) + TOKEN[at + 1 :])
        rejected(TOKEN[:at] + {"-": "+", "_": "/"}.get(old, "!") + TOKEN[at + 1 :])


@seeded
@given(st.binary())
@example(b'{"v": 3, "kind": "request"}')
@example(b'{"v": 1, "kind": "reply"}')
@example(b"[]")
def test_other_things_sealed_with_the_key_are_rejected(plain):
    rejected("hg1." + Fernet(KEY).encrypt(plain).decode())


@seeded
@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from([None, "", *"abc"])), max_size=10),
    st.sets(st.integers(0, 9)),
    st.integers(0, 6),
    st.integers(0, 8),
    st.sampled_from([None, 1, 2]),
)
def test_pauses_change_no_decision(script, pauses, max_hops, total, repeats):
    """Each step is an agent and whom it hands to: nobody, whoever comes next, or a name."""

    def play(pauses):
        guard = make_guard(
            max_hops=max_hops, max_total_hops=total, max_repeats=repeats, agents=["?"]
        )
        seen = []

        @guard.agent(name_from="name")
        def agent(name, to):
            seen.append(hopguard.current())
            return None if to is None else Handoff(to or None, context={"from": name})

        cuts = [0, *sorted(pauses), len(script)]
        block = guard.request("hi")
        try:
            for start, end in itertools.pairwise(cuts):
                with block as request:
                    for step in script[start:end]:
                        agent(*step)
                block = guard.resume(request.snapshot())
        except HopLimitExceeded as error:
            seen.append(described(error))
        return seen, request.hops, request.path

    assert play(pauses) == play(())
