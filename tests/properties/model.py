"""What should happen in a request, by the documented rules alone. It imports no hopguard.

"Unstated" marks a choice that those rules leave open.
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise


@dataclass
class Refusal(Exception):
    rule: str
    path: tuple | None = None  # Of a refused hop.


@dataclass(eq=False)
class Answer:
    """One answer of a model, with all that it asks for."""

    calls: set = field(default_factory=set)
    corrected: bool = False


@dataclass(eq=False)
class Place:
    """Where calls are made from: the user's loop or an agent's body, on one branch."""

    inside: "Call | None" = None
    parent: "Place | None" = None
    finished: "Call | None" = None
    running: list = field(default_factory=list)
    ended: bool = False

    def branch(self):
        return Place(self.inside, self, self.finished)

    def lineage(self):
        return [self, *(self.parent.lineage() if self.parent else ())]

    def distance(self, other):
        mine, theirs = set(self.lineage()), set(other.lineage())
        return len(mine - theirs), len(theirs - mine)


@dataclass(eq=False)
class Call:
    place: Place
    first: bool  # No call that overlaps it was made before it.
    path: tuple = ()
    context: int | None = None
    opens: bool = False  # It is the request's first agent.
    sayings: list = field(default_factory=list)  # What a retry of it would say again.

    def __post_init__(self):
        self.body = Place(self)


@dataclass(eq=False)
class Offer:
    """A handoff that waits for its receiver."""

    sender: Call
    receiver: str | None
    task: str
    number: int
    clear: bool = True

    @property
    def words(self):
        return self.sender.path[-1], self.task, self.number

    def is_kept_from(self, place, task):
        """Whether it is for another task, on a branch that may yet follow it."""
        home = self.sender.place
        other_task = task and self.task and task != self.task
        return other_task and not home.ended and home not in place.lineage()


@dataclass(eq=False)
class Saying:
    receiver: str
    words: tuple


class Model:
    def __init__(
        self,
        names,
        forbidden,
        budget,
        *,
        max_hops,
        max_total_hops,
        max_repeats,
        max_tool_repeats,
        repeatable,
        corrections,
        mode,
    ):
        self.names, self.forbidden = names, set(forbidden)
        self.max_hops, self.max_total, self.max_repeats = max_hops, max_total_hops, max_repeats
        self.enforcing = mode == "enforce"
        self.root = Place()
        self.total, self.longest, self.entered, self.tripped = 0, (), False, None
        self.offers, self.violations, self.handoffs = {}, [], []
        self.said = []  # Since a tool last ran. Repeats are modelled on one branch only.
        self.max_tool_repeats, self.repeatable = max_tool_repeats, repeatable
        self.corrections_left, self.budget, self.spent = corrections, budget, Counter()
        self.ever_called, self.called = set(), Counter()  # The second, since a new call.
        self.answers = {}  # The latest of each running agent, and under None, of the user's loop.

    def call(self, place, name, task):
        self._unless_tripped()
        call = Call(place, first=not any(other.first for other in place.running))
        before = place.finished
        if offer := self._take_offer(place, name, task):
            saying = self.offers.pop(offer) or Saying(name, offer.words)
            if offer.receiver is None:
                self._hop(offer.sender.path, name, saying)
            call.path, call.sayings = (*offer.sender.path, name), [saying]
            call.context = offer.number if offer.clear else None
        elif place.inside:
            call.sayings = [Saying(name, (place.inside.path[-1], task))]
            call.path = self._hop(place.inside.path, name, *call.sayings, picked_by=place.inside)
            place.inside.sayings += call.sayings
        elif before is None:
            call.opens, call.path = not self.entered, self._entry(name)
        elif before.path[-1] == name:
            # Unstated: a step or a retry gets the same package again.
            call.path, call.context, call.opens = before.path, before.context, before.opens
        else:
            call.path = self._hop(before.path, name)
        self.longest = max(self.longest, call.path, key=len)
        place.running.append(call)
        return call

    def finish(self, call, *, failed=False):
        call.place.running.remove(call)
        if call.first:
            call.place.finished = call
        if failed:
            self.said = [saying for saying in self.said if saying not in call.sayings]

    def hand_off(self, call, receiver, task, number, fault=None):
        self.finish(call)
        self._unless_tripped()
        offer, saying = Offer(call, receiver, task, number), None
        if receiver is not None:
            saying = Saying(receiver, offer.words)
            self._hop(call.path, receiver, saying, fault, picked_by=call)
        elif fault:
            self._refuse(fault)
        self.offers[offer] = saying

    def model_call(self, place):
        self._unless_tripped()
        self.answers[place.inside] = Answer()
        self.spent["model_calls"] += 1
        if self._is_over("model_calls", 0):
            self._refuse("budget")

    def tool(self, place, name, argument):
        self._unless_tripped()
        loops = self._loops(place.inside, name, argument)
        # Unstated: a spent budget comes before a loop, and both before a constraint.
        for rule in filter(
            None, (self._is_over("tool_calls", 1) and "budget", loops and "tool_loop")
        ):
            self._correct(rule, None, place.inside)
            self._refuse(rule)
        if name in self.forbidden:
            self.violations.append(("tool_blocked", "blocked" if self.enforcing else "observed"))
            if self.enforcing:
                raise Refusal("tool_blocked")
        self.said = []
        self.spent["tool_calls"] += 1

    def _is_over(self, kind, more):
        return self.budget[kind] is not None and self.spent[kind] + more > self.budget[kind]

    def _loops(self, agent, name, argument):
        if self.max_tool_repeats is None or name in self.repeatable:
            return False
        call, answer = (name, argument), self.answers.get(agent, Answer())
        if call not in self.ever_called:
            self.ever_called.add(call)
            self.called.clear()
        key = agent and agent.path[-1], call
        if call not in answer.calls or not self.called[key]:
            self.called[key] += 1
        answer.calls.add(call)
        return self.called[key] > self.max_tool_repeats

    def _take_offer(self, place, name, task):
        # Unstated: a handoff waits in the loop or the agent that called its sender.
        offers = [o for o in self.offers if o.sender.place.inside is place.inside]
        offers = [o for key in (name, None) for o in offers if o.receiver == key]
        offers = [o for o in offers if not o.is_kept_from(place, task)]
        nearest = min((place.distance(o.sender.place) for o in offers), default=None)
        offers = [o for o in offers if place.distance(o.sender.place) == nearest]
        offers = [o for o in offers if task and o.task == task] or offers
        if len({o.words for o in offers}) > 1:
            for offer in offers:
                offer.clear = False
        return offers[0] if offers else None

    def _entry(self, name):
        if self.entered:
            if self.total >= self.max_total:
                self._refuse("hop_limit", (name,))
            self.total += 1
        self.entered = True
        return (name,)

    def _hop(self, path, receiver, saying=None, fault=None, picked_by=None):
        onward = (*path, receiver)
        over = len(path) > self.max_hops or self.total >= self.max_total
        repeats = sum(vars(earlier) == vars(saying) for earlier in self.said) if saying else 0
        stuck = self.max_repeats is not None and repeats >= self.max_repeats
        label = (path[-1], receiver) in pairwise(path) or (over and receiver in path) or stuck
        self.handoffs.append((path[-1], receiver, len(path), label))
        unknown = receiver not in self.names
        # Unstated: which of several broken rules is the one raised.
        rules = unknown and "unknown_receiver", fault, over and "hop_limit", stuck and "ping_pong"
        for rule in filter(None, rules):
            if picked_by and not fault:
                self._correct(rule, onward, picked_by)
            self._refuse(rule, onward)
        self.said += [saying] if saying else []
        self.total += 1
        return onward

    def _correct(self, rule, path, agent):
        answer = self.answers.get(agent, Answer())
        if self.enforcing and (answer.corrected or self.corrections_left):
            self.corrections_left -= not answer.corrected
            answer.corrected = True
            self.violations.append((rule, "corrected"))
            raise Refusal(rule, path)

    def _refuse(self, rule, path=None):
        violation = rule, "stopped" if self.enforcing else "observed"
        if violation not in self.violations:
            self.violations.append(violation)
        if self.enforcing:
            self.tripped = Refusal(rule, path)
            raise self.tripped

    def _unless_tripped(self):
        if self.tripped:
            raise self.tripped
