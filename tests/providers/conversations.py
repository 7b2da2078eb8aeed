"""Conversations in no provider's format. Each text is unique, so that its copies can be counted."""

from itertools import count
from typing import NamedTuple

from hypothesis import strategies as st

STORED = "Constraints that bind every agent on this request:\n- OLD: Use French. (set by ops)"


class System(NamedTuple):
    text: str
    cached: bool = False


class User(NamedTuple):
    text: str
    picture: bool = False
    cached: bool = False
    in_parts: bool = False


class Assistant(NamedTuple):
    """One response, with the results of its calls if it makes any."""

    n: int
    text: str = ""
    calls: int = 0
    thinks: bool = False
    compacts: bool = False
    remark: str = ""  # what the app sends beside the results
    cached: bool = False
    searches: bool = False  # with a tool that the provider runs

    @property
    def ids(self):
        return [f"c{self.n:06}{call:02}" for call in range(self.calls)]


class Conversation(NamedTuple):
    events: list
    turns: list  # what the user said, the request last
    task: str  # the text of the last user message


def words(n):
    return f"<the user's turn {n}>"


flags = st.booleans()
rarely = st.sampled_from([False, False, False, True])


@st.composite
def responses(draw, n, *, calls, compacts=False):
    """``n`` must be unique in the conversation."""
    return Assistant(
        n,
        f"<answer {n}>" if not calls or draw(flags) else "",
        draw(st.integers(1, 2)) if calls else 0,
        draw(flags),
        compacts and draw(rarely),
        f"<remark {n}>" if calls and draw(rarely) else "",
        draw(rarely),
        draw(rarely),
    )


@st.composite
def conversations(draw, fates=("kept", "embedded", "lost"), *, stored=True, compacts=True):
    events, numbers = [], count()
    turns = [words(n) for n in range(draw(st.integers(1, 3)))]
    if draw(flags):
        old = f"\n\n{STORED}" if stored and draw(rarely) else ""
        events.append(System(f"<system prompt>{old}", draw(rarely)))
    if compacts and draw(rarely):
        events.append(Assistant(next(numbers), "<summed up>", compacts=True))
    for n, turn in enumerate(turns):
        forms = {"kept": turn, "embedded": f"<task {n}> {turn} <end>", "lost": f"<task {n}>"}
        text = task = forms[draw(st.sampled_from(fates))]
        old = draw(st.sampled_from([None, None, None, "alone", "joined", "answered"]))
        if stored and old == "joined":
            text = f"{STORED}\n\n{text}"
        elif stored and old:
            events.append(User(STORED, cached=draw(rarely)))
            if old == "answered":
                events.append(Assistant(next(numbers), "<understood>"))
        events.append(User(text, draw(rarely), draw(rarely), draw(flags)))
        for _ in range(draw(st.integers(0, 2))):
            events.append(draw(responses(next(numbers), calls=True, compacts=compacts)))
        if turn is not turns[-1]:
            events.append(draw(responses(next(numbers), calls=False, compacts=compacts)))
    return Conversation(events, turns, task)
