"""One request's ledger. It is told what happens, and decides what may."""

from __future__ import annotations

import threading
from collections.abc import Collection, Hashable, Iterable, Sequence

from hopguard.core import carried, hops, offers
from hopguard.core.constraints import Rule, copies
from hopguard.core.errors import ConfigurationError, ToolBlocked, Violation
from hopguard.core.paths import Repeats, Step
from hopguard.core.policy import AgentRules, Policy
from hopguard.core.records import Handoff, HandoffPackage
from hopguard.core.turns import (
    NO_NOTE,
    Arrival,
    Branch,
    Hop,
    Kind,
    Note,
    Offer,
    Place,
    Turn,
    Waiting,
)

MAX_CHARACTERS = 1_000_000


class Ledger:
    """The user's words, the constraints and the hops so far.

    A method returns its faults and raises none of them, so that the layer above can first record
    them. Each fault has already been entered, and has tripped the request if it should.
    """

    def __init__(self, policy: Policy, text: str, earlier: Iterable[str] = ()) -> None:
        self.policy = policy
        self.text = text
        self.earlier: tuple[str, ...] = ()
        self.recall(earlier)
        self.block = policy.block
        self.max_hops = policy.max_hops
        self.max_total_hops = policy.max_total_hops
        self.max_repeats = policy.max_repeats
        self.trace_id: str | None = None
        self.root = Branch(Repeats())
        self.waiting: Waiting = {}
        self.started = False
        self.total = 0
        self.depth = 0
        self.longest: Step | None = None
        self.violations: list[Violation] = []
        self.tripped: Violation | None = None
        # Re-entrant, since the garbage collector may close a guarded generator at any point.
        self.lock = threading.RLock()
        self._edges: dict[tuple[str, str], int] = {}
        self.observed: set[str] = set()

    def recall(self, earlier: Iterable[str]) -> None:
        """Take the user's previous turns, unless some are already known."""
        if not self.earlier:
            self.earlier = check_words(self.text, earlier)
            self.words = [turn for turn in (*self.earlier, self.text) if turn.strip()]

    def asked(self, turn: Turn | None) -> str:
        """The words that ``turn`` works for: the user's, or those that stand for them."""
        return self.text or (turn.note.request if turn else "")

    def tighten(self, rules: Iterable[Rule]) -> None:
        with self.lock:
            self.block = self.block.plus(rules)

    def enter(
        self,
        faults: Iterable[Violation],
        sender: str | None,
        receiver: str | None,
        step: Step | None,
    ) -> list[Violation]:
        """Enter faults, and return those that are news. An enforced one is the last."""
        entered = []
        for fault in faults:
            fault.sender, fault.receiver, fault.trace_id = sender, receiver, self.trace_id
            if self.policy.mode == "observe":
                fault.mode = "observe"
            with self.lock:
                if fault.mode == "observe" and not isinstance(fault, ToolBlocked):
                    if fault.rule in self.observed:
                        continue
                    self.observed.add(fault.rule)
                if step is not None and not fault.path:
                    fault.hop, fault.path = step.hop, step.names()
                self.violations.append(fault)
                entered.append(fault)
                if fault.mode == "enforce":
                    if not isinstance(fault, ToolBlocked) and self.tripped is None:
                        self.tripped = fault
                    break
        return entered

    def extend(self, step: Step, agent: str, fixed: bool = False) -> Step:
        bit = self._edges.setdefault((step.agent, agent), len(self._edges))
        return Step(agent, step, 1 << bit, fixed)

    def retrace(self, path: Sequence[str], depth: int) -> Step:
        """Rebuild a path that was saved as its names, and how many of its hops counted."""
        with self.lock:
            self.started = True
            step = Step(path[0])
            for agent in path[1:]:
                step = self.extend(step, agent, fixed=step.depth >= depth)
            return step

    def hand_off(
        self, turn: Turn, handoff: Handoff, reachable: Collection[str] | None
    ) -> tuple[Offer, list[Violation]]:
        """Check a handoff as it is returned. `post` then leaves it for its receiver.

        ``reachable`` is the receivers that exist, where a framework knows them.
        """
        receiver = handoff.receiver or None
        if receiver is not None and type(receiver) is not str:
            receiver = offers.as_name(receiver)
        context = offers.copy_containers(handoff.context) if handoff.context else None
        note = Note(f"{handoff.reason or ''}", f"{handoff.task or ''}", context)
        said = offers.fingerprint(note[:3]) if self.max_repeats else None
        faults: list[Violation] = []
        if handoff.request is not None or handoff.constraints is not None:
            who = hops.who(turn.agent, receiver, turn.step.hop + 1)
            faults += carried.check_request(handoff.request, self.asked(turn), who)
            faults += carried.check_constraints(handoff.constraints, turn.block, self.block, who)
        if receiver is None:
            for fault in faults:
                fault.hop, fault.path = turn.step.hop + 1, turn.step.names()
            return Offer(turn, note, said, None), self.enter(faults, turn.agent, None, None)
        with self.lock:
            step = self.extend(turn.step, receiver)
            hop = Hop(turn, step, "transfer", note, turn.repeats, False)
            hop.faults = faults
            entered = self._take(hop, said, reachable, True)
        return Offer(turn, hop.note, said, hop), entered

    def waiting_in(self, branch: Branch) -> Waiting:
        """The handoffs that an agent called on ``branch`` may take."""
        return self.waiting if branch.within is None else branch.within.waiting

    def post(self, offer: Offer) -> None:
        turn = offer.sender
        with self.lock:
            key = offer.hop.step.agent if offer.hop else None
            self.waiting_in(turn.place.branch).setdefault(key, []).append(offer)
            # A generator that yields a handoff has passed control, though it is still open.
            if turn.place.branch.lead is turn.place:
                turn.place.branch.move(turn)

    def arrive(
        self, agent: str, place: Place, call: Arrival
    ) -> tuple[Turn, Hop | None, list[Violation]]:
        """Decide how an agent comes to hold control. `begin` then starts it.

        Returns its turn, the hop if that is made only now, and any faults.
        """
        branch, before, own = place.branch, place.stand.turn, call.own
        reachable = (agent,) if call.exists else None
        with self.lock:
            waiting = self.waiting_in(branch)
            if waiting and (offer := offers.choose(waiting, agent, place, call)):
                return self._accept(offer, waiting, agent, place, own, reachable)
            alone = place.is_first()
            repeats = branch.repeats if alone else Repeats(branch.repeats)
            kind: Kind = "transfer"
            if branch.within is not None and not place.explicit:
                before, kind = branch.within, "delegation"
            elif before is None:
                return self._entry(Turn(Step(agent), place, self.block, repeats, own), call)
            elif before.agent == agent:
                return self.carry_on(before, place, repeats, own), None, []
            elif call.fixed and (earlier := before.step.find(agent)):
                turn = Turn(earlier, place, self.block, repeats, own)
                turn.sender = before.agent
                return turn, None, []
            step = self.extend(before.step, agent, fixed=call.fixed)
            hop = Hop(before, step, kind, Note(task=call.task), repeats, call.fixed)
            words = None
            if self.max_repeats and alone and (kind == "delegation" or place.explicit):
                said = call.said()
                words = None if said is None else offers.fingerprint(said)
            faults = self._take(hop, words, reachable, False)
            if kind == "delegation" and hop.said is not None:
                before.made = before.made or []
                before.made.append(hop)
            return self.receive(hop, place, own), hop, faults

    def carry_on(self, before: Turn, place: Place, repeats: Repeats, own: AgentRules) -> Turn:
        """The same agent again, which is no hop: a step, a retry or the end of a pause."""
        turn = Turn(before.step, place, self.block, repeats, own)
        turn.sender, turn.note = before.sender, before.note
        turn.first, turn.known = before.first, before.known
        return turn

    def receive(self, hop: Hop, place: Place, own: AgentRules) -> Turn:
        turn = Turn(hop.step, place, self.block, hop.repeats, own)
        turn.hop, turn.sender, turn.note, turn.known = hop, hop.sender.agent, hop.note, hop.known
        return turn

    def begin(self, turn: Turn) -> None:
        with self.lock:
            if turn.place.is_first():
                turn.place.branch.lead = turn.place
            if self.longest is None or turn.step.hop > self.longest.hop:
                self.longest = turn.step
            if turn.step.depth > self.depth:
                self.depth = turn.step.depth

    def end(self, turn: Turn, *, failed: bool) -> None:
        with self.lock:
            turn.ended = True
            if turn.place.branch.lead is turn.place:
                turn.place.branch.move(turn)
            if failed:  # trying again is no repeat
                for hop in filter(None, [turn.hop, *(turn.made or ())]):
                    self._unsay(hop)
            turn.forget()

    def step_aside(self, place: Place) -> Branch:
        """Give a joined workflow or framework run a branch that starts at ``place``."""
        with self.lock:
            branch = place.branch.fork(place.stand.turn)
            if place.is_first():
                place.branch.lead = place
                branch.repeats = place.branch.repeats
            return branch

    def step_back(self, place: Place, last: Turn | None) -> None:
        """Move the caller's branch on to where the workflow or run ended."""
        with self.lock:
            if place.branch.lead is place:
                place.branch.lead = None
                if last is not None:
                    place.branch.move(last)

    def cancel(self, hop: Hop) -> None:
        """Take back a hop that the user's ``before_handoff`` vetoed."""
        with self.lock:
            self.total -= 1
            self._unsay(hop)

    def fall_back(self, sender: Turn, agent: str, error: Violation) -> Offer:
        """Clear the trip, and pass control to the fallback agent whatever the limits say."""
        with self.lock:
            self.tripped = None
            self.total += 1
            note = Note(str(error), str(error), {"violation": error}, violation=error)
            step = self.extend(sender.step, agent, fixed=True)
            hop = Hop(sender, step, "transfer", note, Repeats(), True)
            return Offer(sender, note, None, hop)

    def package(self, turn: Turn) -> HandoffPackage:
        note = turn.note
        return HandoffPackage(
            sender=turn.sender,
            receiver=turn.agent,
            reason=note.reason,
            task=note.task,
            context={} if note.context is None else offers.copy_containers(note.context),
            request=self.asked(turn),
            earlier=self.earlier,
            constraints=copies(turn.block.carried),
            digest=turn.block.digest,
            hop=turn.step.hop,
            path=turn.step.names(),
            input=note.input,
            violation=note.violation,
        )

    def _unsay(self, hop: Hop) -> None:
        if hop.said is not None:
            hop.repeats.add(hop.said, -1)
            hop.said = None

    def _accept(
        self,
        offer: Offer,
        waiting: Waiting,
        agent: str,
        place: Place,
        own: AgentRules,
        reachable: Collection[str] | None,
    ) -> tuple[Turn, Hop | None, list[Violation]]:
        key = agent if offer.hop else None
        waiting[key].remove(offer)
        if not waiting[key]:
            del waiting[key]
        hop, new, faults = offer.hop, None, []
        if hop is None:
            sender = offer.sender
            step = self.extend(sender.step, agent)
            hop = new = Hop(sender, step, "transfer", offer.note, sender.repeats, False)
            faults = self._take(hop, offer.said, reachable, True)
        elif offer.faults:
            faults = self.enter(offer.faults, hop.sender.agent, agent, hop.step)
        turn = self.receive(hop, place, own)
        if offer.unclear:
            turn.note = NO_NOTE
        return turn, new, faults

    def _entry(self, turn: Turn, call: Arrival) -> tuple[Turn, None, list[Violation]]:
        faults = []
        turn.note = Note(task=call.task)
        turn.known = call.exists or self.policy.knows(turn.agent)
        if not turn.known:
            faults.append(hops.unknown_receiver(None, turn.step, "", self.policy.names()))
        if self.started and self.total >= self.max_total_hops:
            limit = self.max_total_hops
            faults.append(hops.over_limit(None, turn.step, "max_total_hops", limit, False))
        if faults:
            faults = self.enter(faults, None, turn.agent, turn.step)
        if not faults or self.policy.mode == "observe":
            turn.first = not self.started
            self.total += self.started
            self.started = True
        return turn, None, faults

    def _take(
        self,
        hop: Hop,
        said: Hashable | None,
        reachable: Collection[str] | None,
        returned: bool,
    ) -> list[Violation]:
        """Check a hop and, unless it is refused, count it. A ``returned`` one has an input."""
        policy, sender, step, faults = self.policy, hop.sender, hop.step, hop.faults
        hop.ping_pong = step.edges == sender.step.edges
        hop.known = policy.knows(step.agent) if reachable is None else step.agent in reachable
        if not hop.known:
            names = policy.names() if reachable is None else reachable
            faults.insert(0, hops.unknown_receiver(sender.agent, step, hop.note.reason, names))
        elif policy.routed or sender.own.hands_to is not None or sender.note.violation:
            faults += hops.check_route(hop, policy)
            if returned:
                faults += hops.check_input(hop, policy)
        too_far = not hop.fixed and step.depth > self.max_hops
        if too_far or self.total >= self.max_total_hops:
            limit = (
                ("max_hops", self.max_hops) if too_far else ("max_total_hops", self.max_total_hops)
            )
            hop.ping_pong = hop.ping_pong or sender.step.find(step.agent) is not None
            faults.append(hops.over_limit(sender.agent, step, *limit, hop.ping_pong))
        key = None if said is None else (sender.agent, step.agent, said)
        if key is not None and self.max_repeats and hop.repeats.count(key) >= self.max_repeats:
            hop.ping_pong = True
            faults.append(hops.repeated(hop, self.max_repeats))
        entered = self.enter(faults, sender.agent, step.agent, step) if faults else []
        if not faults or policy.mode == "observe":
            self.total += 1
            if step.depth > self.depth:
                self.depth = step.depth
            if key is not None:
                hop.said = key
                hop.repeats.add(key, 1)
        return entered


def check_words(text: str, earlier: Iterable[str]) -> tuple[str, ...]:
    """Check a request's words, and return its earlier turns."""
    if not isinstance(text, str):
        raise ConfigurationError(f"A request is the user's words as a str, not {type(text)}.")
    if isinstance(earlier, str) or not isinstance(earlier, Iterable):
        raise ConfigurationError("`earlier` is a list of the user's previous turns.")
    turns = tuple(earlier)
    if not all(isinstance(turn, str) for turn in turns):
        raise ConfigurationError("Each of the `earlier` turns must be a str.")
    if max(map(len, (text, *turns))) > MAX_CHARACTERS:
        raise ValueError(
            f"A request, or an earlier turn, may have at most {MAX_CHARACTERS:,} characters."
        )
    return turns
