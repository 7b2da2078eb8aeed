"""Each index that keeps a large case linear gives the answers of a plain search."""

import random
import re
import sys
from concurrent.futures import Future
from fnmatch import fnmatchcase
from types import SimpleNamespace

import pytest

from hopguard import Guard
from hopguard.core import messages, phrases, verbatim
from hopguard.core.constraints import MAX_CONSTRAINTS, ConstraintSet, Rule
from hopguard.core.formats.base import ChatMessage
from hopguard.core.ledger import Ledger
from hopguard.core.options import NO_RULES
from hopguard.core.paths import PathNode, Repeats
from hopguard.core.turns import (
    AgentTurn,
    Branch,
    BranchTip,
    CallPosition,
    HandoffMessage,
    PendingHandoff,
)
from hopguard.core.waiting import choose
from tests.guard.receiving import received, user
from tests.watching import TEXT

PIECES = ["a", "b", "ab", "1", "12", " ", " ", " ", "\n", ".", "'", "_", "é", "\u0301", "中", "文"]


@pytest.fixture(params=range(25))
def rng(request):
    return random.Random(request.param)


def text_of(rng, most=30):
    return "".join(rng.choices(PIECES, k=rng.randint(0, rng.choice([3, most]))))


def holds(text, task):
    return verbatim.find(task, text) >= 0


def lineage(branch):
    return [branch, *lineage(branch.parent)] if branch else []


def plain_choice(handoffs, agent, position, texts):
    """Return the handoff to take, and those that become unclear."""
    left = [p for receiver in (agent, None) for p in handoffs if p.receiver == receiver]
    if [(p.receiver, p.sender.position.branch) for p in left] == [(agent, position.branch)]:
        return left[0], []
    if position.explicit:
        return next((p for p in left if p.sender is position.tip.turn), None), []
    above = lineage(position.branch)

    def is_held(p):
        return p.message.task and any(holds(text, p.message.task) for text in texts)

    def spoken_for(p):
        branch = p.sender.position.branch
        running = branch not in above and branch.work and not branch.work.done()
        return running and p.message.task and any(texts) and not is_held(p)

    def rank(p):
        line = enumerate(lineage(p.sender.position.branch))
        far = next(((above.index(b), down) for down, b in line if b in above), (len(above), 0))
        return far, not (p.message.task and p.message.task in texts), not is_held(p)

    ranks = {p: rank(p) for p in left if not spoken_for(p)}
    least = min(ranks.values(), default=None)
    best = [p for p in ranks if ranks[p] == least]
    said = [(p.sender.agent, p.message) for p in best]
    differ = any(one != said[0] or one[1].context is object for one in said[1:])
    return next(iter(best), None), best if differ else []


@pytest.mark.parametrize(("backlog", "variety"), [(0, 3), (10, 2), (30, 8), (250, 400)])
def test_an_agent_takes_the_handoff_that_a_plain_search_picks(rng, backlog, variety):
    branches = [Branch(Repeats()), Branch(Repeats())]
    for _ in range(rng.choice([0, 3, 12])):
        branches.append(rng.choice(branches).fork(None))
        branches[-1].work = rng.choice([None, Future(), Future()])
    tasks = ["", *(text_of(rng) for _ in range(variety))]
    contexts = rng.choice([[None], [None] * 9 + [{"n": 1}], [object], [None, {"n": 1}, object]])
    senders = [
        AgentTurn(PathNode(name), CallPosition(branch), ConstraintSet(), Repeats(), NO_RULES)
        for branch in branches
        for name in rng.choice(["a", "az"])
    ]
    ledger = Ledger(Guard(max_hops=1)._config.policy, TEXT)
    handoffs, unclear = [], set()

    def offer():
        message = HandoffMessage("", rng.choice(tasks), rng.choice(contexts))
        handoffs.append(PendingHandoff(rng.choice(senders), message, None, None))
        handoffs[-1].receiver = rng.choice(["b", "b", "b", "c", None])
        ledger.leave_waiting(handoffs[-1], ledger.root)

    def start():
        agent, tip = rng.choice("bbbcd"), rng.random() < 0.1 and BranchTip(rng.choice(senders))
        position = CallPosition(rng.choice(branches), tip or None)
        texts = [
            rng.choice(["", " ", "b"]).join(rng.choices([*tasks, "other"], k=rng.randint(1, 3)))
            for _ in range(rng.randint(0, 2))
        ]
        expected, guessed = plain_choice(handoffs, agent, position, texts)
        unclear.update(guessed)
        taken = choose(ledger.waiting, agent, position, SimpleNamespace(told=lambda: texts))
        assert taken is expected
        assert [p.unclear for p in handoffs] == [p in unclear for p in handoffs]
        if taken:
            withdraw(taken)

    def withdraw(pending):
        handoffs.remove(pending)
        ledger.withdraw(pending, ledger.waiting)
        ledger.withdraw(pending, ledger.waiting)  # as when two services both took it

    for _ in range(backlog):
        offer()
    for _ in range(100):
        rng.choice([offer, start, start])()
        if handoffs and rng.random() < 0.05:
            withdraw(rng.choice(handoffs))
        if rng.random() < 0.05 and (work := rng.choice(branches).work):
            work.cancel()
        assert {name: list(queue) for name, queue in ledger.waiting.items()} == {
            name: [p for p in handoffs if p.receiver == name]
            for name in {p.receiver for p in handoffs}
        }


def test_a_set_of_constraints_is_unchanged_by_what_is_added_to_it_or_beside_it(rng):
    pytest.importorskip("cel_expr_python")
    tools = ["pay", "pay_all", "drop", "read"]
    pool = [
        Rule({"id": f"C{n % 20}", "forbids": rng.choice([*tools, "pay*", "*", "dro?", None])})
        for n in range(40)
    ]
    by_agent = Rule({"id": "A", "forbids": "pay", "when": "agent == 'a'"})
    by_log = Rule({"id": "L", "forbids": "pay", "when": "'read' in ran"})
    pool = list({rule.key: rule for rule in [*pool, by_agent, by_log]}.values())
    base = rng.sample(pool, rng.randint(0, 4))
    sets = [(ConstraintSet(base), [])]
    for _ in range(150):
        old, own = rng.choice([sets[-1], sets[-1], rng.choice(sets)])
        added = rng.choices(pool, k=rng.randint(0, 2))
        new = [rule for rule in dict.fromkeys(added) if rule not in base + own]
        sets.append((old.plus(added), own + new))
        (some, own), tool = rng.choice([sets[-1], rng.choice(sets)]), rng.choice(tools)
        expected = []
        for rules in base, own:
            covering = [r for r in rules if fnmatchcase(tool, r.constraint.forbids or "")]
            expected += sorted(covering, key=lambda rule: rule.constraint.forbids != tool)
        assert list(some.naming(tool)) == expected
        assert (tool in some.unnamed) == (not expected)
    for some, own in sets:
        assert list(some.rules) == base + own
        assert some.keys == {rule.key for rule in base + own}
        assert some.reads_agent == (by_agent in base + own)
        assert some.reads_tool_log == (by_log in base + own)


def test_a_constraint_past_the_limit_is_refused_and_leaves_no_mark():
    rules = [Rule({"id": f"C{n}", "forbids": f"t{n}"}) for n in range(MAX_CONSTRAINTS + 1)]
    nearly = ConstraintSet(rules[:1]).plus(rules[1:-2])
    with pytest.raises(ValueError, match="at most 10,000"):
        nearly.plus(rules[-2:])
    assert nearly.plus(rules[-1:]).rules == (*rules[:-2], rules[-1])


def turns_and_pieces(rng):
    """Hundreds of turns, and the pieces of a prompt that has some, whole or cut, in any order."""
    turns = [text_of(rng) for _ in range(400)]
    kept = rng.sample(turns, 60) if rng.random() < 0.5 else turns[::7]
    cut = [rng.choice([turn, turn, turn.strip(), turn[1:], turn[:-1]]) for turn in kept]
    return turns, [piece + rng.choice(["", " ", "\n"]) for piece in cut]


def test_turns_are_found_in_a_text_where_a_plain_search_finds_them(rng):
    turns, pieces = turns_and_pieces(rng)
    prompt, expected, cursor = "".join(pieces), [], 0
    for turn in turns:
        at = verbatim.find(turn, prompt, cursor)
        expected.append(at := at if at >= 0 else verbatim.find(turn, prompt))
        cursor = at + len(turn) if at >= 0 else cursor
    assert verbatim.locate(turns, prompt) == expected
    assert len(phrases.absent(turns, prompt)) > phrases.FEW


def test_turns_are_found_in_the_messages_where_a_plain_search_finds_them(rng):
    (turns, pieces), size = turns_and_pieces(rng), rng.choice([1, 5, 60])
    turns = list(dict.fromkeys(filter(str.strip, turns)))
    said = ["".join(pieces[n : n + size]) for n in range(0, len(pieces), size)]
    expected, cursor = [], 0
    for turn in turns:
        order = [*range(cursor, len(said)), *range(cursor)]
        inside = next((index for index in order if holds(said[index], turn)), -1)
        expected.append(said.index(turn) if turn in said else inside)
        cursor = max(cursor, expected[-1])
    assert messages.locate(turns, [ChatMessage("user", text) for text in said]) == expected


def test_a_text_gets_back_just_the_turns_that_it_lacks_in_every_form(rng):
    turns, pieces = turns_and_pieces(rng)
    turns, prompt = [turn for turn in turns if turn.strip()], "Task: " + "".join(pieces)

    def forms(turn):
        return turn, turn.strip(), turn.strip().replace("\n", "\r\n")

    lacking = [turn for turn in turns if not any(holds(prompt, form) for form in forms(turn))]
    assert received(prompt, earlier=turns) == "\n\n".join([*lacking, TEXT, prompt])


def test_missing_turns_go_between_the_ones_that_a_list_has(rng):
    turns = [f"Turn {n}." for n in range(300)]
    kept = [user(turn) for turn in turns if rng.random() < 0.3]
    assert received(kept, earlier=turns) == [*map(user, turns), user(TEXT)]


def test_a_search_never_cuts_what_the_index_takes_for_one_word():
    everything = "".join(map(chr, range(sys.maxunicode + 1)))
    letters = "".join(word for word in re.findall(phrases._WORD, everything) if len(word) > 1)
    assert "я" in letters
    assert not [letter for letter in letters if holds(f"word{letter}", "word")]


def test_a_hint_finds_nothing_that_a_search_gives_up_on():
    text, prompt = "a" * 100, f"{'a' * 1000} {'a' * 100}"
    assert verbatim.find(text, prompt, 1000) == 1001
    assert verbatim.find_near(text, prompt, 1000) == verbatim.find(text, prompt) == -1
