"""A list that its provider accepts goes in, and one that it accepts comes out."""

import copy
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hopguard import filters
from tests.providers import judges
from tests.providers.conversations import User, conversations, rarely, responses, words
from tests.providers.rig import (
    GUARDS,
    PROVIDERS,
    REQUESTS,
    ROUTES,
    has_picture,
    receiver,
    role,
    still_read,
    text_of,
)

each_provider = pytest.mark.parametrize("provider", PROVIDERS.values(), ids=PROVIDERS)
routes = st.sampled_from(ROUTES)
rules = st.sampled_from([(GUARDS,), (GUARDS, REQUESTS), (REQUESTS,), ()])


def examples(share):
    """A share of the profile's number, so that a longer profile searches further."""
    return settings(max_examples=int(settings.default.max_examples * share))


class Careless:
    """Drops messages with no regard for what they are, and may return copies of the rest."""

    def __init__(self, dropped, copies):
        self.dropped, self.copies = dropped, copies

    def __call__(self, messages):
        kept = [message for n, message in enumerate(messages) if n % 7 not in self.dropped]
        return copy.deepcopy(kept) if self.copies else kept

    def __repr__(self):
        return f"Careless({self.dropped}, {self.copies})"


ready_made = st.sampled_from([filters.remove_tools, filters.remove_system])
last_few = st.integers(0, 7).map(filters.keep_last)
careless = st.builds(Careless, st.sets(st.integers(0, 6), min_size=1), st.booleans())


def doubled(messages):
    return sum(role(one) == role(other) == "user" for one, other in pairwise(messages))


def check(provider, chat, route, rules, picture, history=None, first=False):
    messages = provider.write(chat.events)
    provider.judge(messages)
    before = copy.deepcopy(messages)
    options = {"rules": rules, "picture": picture, "first": first}
    with receiver(provider, route, chat.turns, history=history, **options) as send:
        sent = send(messages)
    assert messages == before
    provider.judge(sent.messages)

    read = still_read(sent.messages)
    said = text_of(message for message in read if role(message) == "user")
    if not first:
        assert [said.count(turn) for turn in chat.turns] == [1] * len(chat.turns)
        assert not picture or any(map(has_picture, read))
    told = text_of([*read, sent.instructions])
    if route != "separate" or not first:
        assert [told.count(rule["description"]) for rule in rules] == [1] * len(rules)
    if route != "separate":
        assert "- OLD:" not in told
        assert doubled(sent.messages) <= doubled(messages) or (history and doubled(messages))
    with receiver(provider, route, chat.turns, **options) as send:
        again = send(*sent)
    assert sent.starts(again) and again.starts(sent)
    return messages, sent.messages


@each_provider
@examples(0.25)
@given(conversations(), routes, rules, rarely, rarely)
def test_restoring(provider, chat, route, rules, picture, first):
    messages, sent = check(provider, chat, route, rules, picture, first=first)
    assert text_of(sent).count(chat.task) == 1 or still_read(messages) != messages
    if route != "separate" and isinstance(chat.events[-1], User):
        last = judges.plain(sent[-1])
        said = text_of([last.get("content") or last["parts"]])
        after = said.partition(chat.task)[2]
        assert chat.task in said and "<" not in after


@each_provider
@examples(0.25)
@given(conversations(), routes, rules, rarely, ready_made | last_few, rarely)
def test_a_ready_made_filter(provider, chat, route, rules, picture, history, first):
    messages, sent = check(provider, chat, route, rules, picture, history, first)
    if history is not filters.remove_system:
        assert text_of(sent).count("<system prompt>") == text_of(messages).count("<system prompt>")
    if history is filters.remove_tools:
        assert "look" not in text_of(sent)


@each_provider
@examples(0.25)
@given(conversations(), routes, rules, rarely, careless, rarely)
def test_a_careless_filter(provider, chat, route, rules, picture, history, first):
    check(provider, chat, route, rules, picture, history, first)


@each_provider
@examples(0.1)
@given(
    conversations(),
    st.sampled_from(ROUTES[1:]),
    rules,
    rarely,
    st.none() | ready_made | last_few,
    st.tuples(responses(90, calls=True), responses(91, calls=False)),
)
def test_a_prompt_only_grows_while_an_agent_works(
    provider, chat, route, rules, picture, history, steps
):
    history = history if route == "adapter" else None  # a decorated call is filtered as a whole
    more = [[], steps[:1], [*steps, User("<try again>")]]
    options = {"rules": rules, "picture": picture, "history": history}
    with receiver(provider, route, chat.turns, **options) as send:
        prompts = [send(provider.write([*chat.events, *events])) for events in more]
    for one, other in pairwise(prompts):
        provider.judge(other.messages)
        assert one.starts(other)


@each_provider
@examples(0.08)
@given(
    conversations(["kept", "embedded"], compacts=False),
    st.sampled_from(ROUTES[1:]),
    rules,
    responses(90, calls=False),
    rarely,
)
def test_a_prompt_only_grows_from_turn_to_turn(provider, chat, route, rules, answer, first):
    prompts = []
    for events, turns in [([], []), ([answer, User(words(9))], [words(9)])]:
        with receiver(provider, route, [*chat.turns, *turns], rules=rules, first=first) as send:
            prompts.append(send(provider.write([*chat.events, *events])))
    one, other = prompts
    assert one.starts(other)
