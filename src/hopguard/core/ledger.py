"""One request's ledger. It is told what happens, and decides what may."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Hashable, Iterable, Sequence

from hopguard.core import carried, handoffs, hops
from hopguard.core.budget import Usage
from hopguard.core.constraints import Rule, copies
from hopguard.core.errors import Violation
from hopguard.core.options import AgentRules
from hopguard.core.paths import PathNode, Repeats
from hopguard.core.policy import Policy
from hopguard.core.records import Handoff, HandoffPackage
from hopguard.core.spending import Spending
from hopguard.core.turns import (
    NO_MESSAGE,
    AgentStart,
    AgentTurn,
    Branch,
    CallPosition,
    HandoffMessage,
    Hop,
    Kind,
    PendingHandoff,
    Queue,
    Waiting,
)
from hopguard.core.waiting import choose
from hopguard.core.witness import Note, Witness
from hopguard.core.words import UserTurn, UserWords


class Ledger(Spending):
    """The user's words, the constraints and the hops so far.

    Only its own methods change it. They return violations and raise none, so that the layer above
    can first put them on a span. A returned violation has already been recorded here, and has
    tripped the request if it should.
    """

    # The `tools` lists inherited from callers in another process, if no caller there is waiting.
    inherited: tuple[tuple[str, ...], ...] = ()
    least_version = 1  # the lowest envelope version that this ledger may be sealed in
    carried = False  # part of the request ran before a pause, or in another process
    _shares_budget = False  # with the request that it was opened in

    def __init__(
        self, policy: Policy, text: str, earlier: Iterable[str] = (), *, found: bool = False
    ) -> None:
        Spending.__init__(self, policy)
        self.words = UserWords(text, earlier, policy.redact, found=found)
        # `note_shared` replaces these markers when a prompt or a service gets the constraints or
        # the user's words. Unlike a count, a marker needs no lock.
        self.constraints_shared = self.words_shared = object()
        self._outer: weakref.ref[Ledger] | None = None
        self._anchors: dict[str, dict[int, tuple[int, str]]] = {}
        self.constraints = policy.constraints
        self.limits = policy.limits
        self.root = Branch(Repeats())
        self.waiting: Waiting = {}
        self.started = False
        self.total = 0
        self.depth = 0
        self.longest: PathNode | None = None
        self._edges: dict[tuple[str, str], int] = {}

    @property
    def text(self) -> str:
        return self.words.request.text

    @property
    def counts_repeats(self) -> bool:
        return self.witness is not None or self.limits.max_repeats is not None

    def call_witness(self) -> None:
        """Start taking notes for replay, if the guard observes or already counts tool calls.

        In the second case the notes cost little more.
        """
        if self.policy.mode == "observe" or self.watches_tools:
            outer = self._outer() if self._outer and self._shares_budget else None
            self.witness = Witness(outer.witness.meter if outer and outer.witness else None)
            self.counts_tools = True

    def note_turn(self, turn: AgentTurn) -> None:
        if self.witness is not None:
            with self.lock:
                turn.note = note = turn.note or self.witness.step(self.total)
            if self.carried:
                note["depth"] = turn.node.depth
            if own := [key for key in ("tools", "hands_to") if getattr(turn.own, key) is not None]:
                note["own"] = own

    def last_note(self) -> Note | None:
        with self.lock:
            self._meter()
            carried = self.carried or self.tool_log.losses > 0
            return self.witness.ending(self.total, carried) if self.witness else None

    def asked(self, turn: AgentTurn | None) -> str:
        """Return the user's words for ``turn``, or their stand-in if the request has no text."""
        return self.words.asked(turn.message.stand_in if turn else "").text

    def restorable(self, turn: AgentTurn | None) -> list[UserTurn]:
        """Return each user turn that could be restored to any agent, ending with the request."""
        words, policy = self.words, self.policy
        request = words.asked(turn.message.stand_in if turn else "")
        usual = words.background(request, policy.default_reading.earlier_turns)
        return [*max(usual, words.background(request, policy.most_earlier_turns), key=len), request]

    def note_shared(self, *, words: bool) -> None:
        """Note that a prompt or a service got the constraints, and maybe the user's ``words``.

        Caches use this to keep the result from other users.
        """
        self.constraints_shared = object()
        if words:
            self.words_shared = self.constraints_shared
        if self._outer is not None and (outer := self._outer()):
            outer.note_shared(words=words)

    def anchors_of(self, agent: str) -> dict[int, tuple[int, str]]:
        """Where each user turn went in the agent's last prompt, so that the next one matches."""
        return self._anchors.setdefault(agent, {})

    def tighten(self, rules: Iterable[Rule]) -> None:
        with self.lock:
            self.constraints = self.constraints.plus(rules)

    def inherit(self, outer: Ledger, *, budget: bool) -> None:
        """Bind a new request by the constraints of the one that it was opened in."""
        if budget and outer.purse is not None:
            self._bind(self.tool_rules, outer.purse)
        self.constraints = outer.constraints.plus(self.constraints.rules)
        self._outer, self._shares_budget = weakref.ref(outer), budget

    def tool_ran(self, repeats: Repeats) -> None:
        """A tool is progress, so what was said before it no longer counts as a repeat."""
        if self.counts_repeats:
            repeats.progressed()

    def start_free_tool(self, turn: AgentTurn | None, tool: str) -> bool:
        """Start a tool call if no rule applies to it, as with most. Return whether it started."""
        rules = self.constraints
        if self.counts_tools or (tool not in rules.unnamed and rules.naming(tool)):
            return False
        if turn is not None:
            policy = self.policy
            if turn.own.tools is not None or (
                policy.limits_tools and policy.of(turn.agent).rules.tools is not None
            ):
                return False
            turn.tool_calls += 1
        self.usage.tool_calls += 1
        self.tool_log.started.add(tool)
        return True

    def binds_tools_of(self, turn: AgentTurn) -> bool:
        """Whether any tool rule depends on this agent being the caller."""
        policy = self.policy
        listed = policy.limits_tools and policy.of(turn.agent).rules.tools is not None
        return listed or turn.own.tools is not None or self.constraints.reads_agent

    def note_picks(self, turn: AgentTurn, picks: set[str]) -> None:
        turn.picks = picks.union(turn.picks or ())

    def note_stream(self, turn: AgentTurn) -> None:
        """Note that the agent returned a stream, if no rule makes the guard read its tool calls."""
        if turn.note is not None and not self.binds_tools_of(turn):
            turn.note["unread"] = True

    def extend(self, node: PathNode, agent: str, fixed: bool = False) -> PathNode:
        bit = self._edges.setdefault((node.agent, agent), len(self._edges))
        return PathNode(agent, node, 1 << bit, fixed)

    def retrace(self, path: Sequence[str], depth: int) -> PathNode:
        """Rebuild a path that was saved as its names, and how many of its hops counted."""
        with self.lock:
            self.started = True
            node = PathNode(path[0])
            for agent in path[1:]:
                node = self.extend(node, agent, fixed=node.depth >= depth)
            return node

    def hand_off(
        self,
        turn: AgentTurn,
        handoff: Handoff,
        reachable: Collection[str] | None,
        picked: bool,
        counts: bool = True,
    ) -> tuple[PendingHandoff, list[Violation]]:
        """Check a handoff as it is returned. `post` then leaves it for its receiver.

        ``reachable`` is the receivers that exist, where a framework knows them. ``picked`` says
        that a model chose this handoff, and can be told if it is refused. If ``counts`` is false,
        an allowed handoff is only checked, and not counted.
        """
        receiver = handoff.receiver or None
        if receiver is not None and type(receiver) is not str:
            receiver = handoffs.as_name(receiver)
        context = handoffs.copy_containers(handoff.context) if handoff.context else None
        message = HandoffMessage(f"{handoff.reason or ''}", f"{handoff.task or ''}", context)
        said = handoffs.fingerprint(message[:3]) if self.counts_repeats else None
        violations: list[Violation] = []
        if handoff.request is not None or handoff.constraints is not None:
            who = hops.who(turn.agent, receiver, turn.node.hop + 1)
            violations += carried.check_request(
                handoff.request, self.words, turn.message.stand_in, who
            )
            violations += carried.check_constraints(
                handoff.constraints, turn.constraints, self.constraints, who
            )
        if receiver is None:
            for violation in violations:
                violation.hop, violation.path = turn.node.hop + 1, turn.node.names()
            recorded = self.record(violations, turn.agent, None, None)
            return PendingHandoff(turn, message, said, None), recorded
        with self.lock:
            node = self.extend(turn.node, receiver)
            hop = Hop(turn, node, "transfer", message, turn.repeats, False)
            hop.violations = violations
            recorded = self._take(hop, said, reachable, True, picked, counts)
        return PendingHandoff(turn, hop.message, said, hop), recorded

    def waiting_in(self, branch: Branch) -> Waiting:
        """The handoffs that an agent called on ``branch`` may take."""
        return self.waiting if branch.within is None else branch.within.waiting

    def leave_waiting(self, pending: PendingHandoff, branch: Branch) -> None:
        self.waiting_in(branch).setdefault(pending.receiver, []).append(pending)

    def withdraw(self, pending: PendingHandoff, waiting: Waiting) -> None:
        """Drop a handoff that has found its receiver."""
        others: Queue = waiting.get(pending.receiver, [])
        if others == [pending]:
            del waiting[pending.receiver]
        elif pending in others:
            others.remove(pending)
            if not others:
                del waiting[pending.receiver]

    def post(self, pending: PendingHandoff) -> None:
        turn = pending.sender
        with self.lock:
            branch = turn.position.branch
            self.leave_waiting(pending, branch)
            # A generator that yields a handoff has passed control, though it is still open.
            if branch.lead is turn.position:
                branch.move(turn)

    def arrive(
        self, agent: str, position: CallPosition, start: AgentStart
    ) -> tuple[AgentTurn, Hop | None, list[Violation]]:
        """Decide how an agent comes to hold control. `begin` then starts it.

        Returns its turn, the hop if that is made only now, and any violations.
        """
        branch, before, own = position.branch, position.tip.turn, start.own
        reachable = {agent: None, **dict.fromkeys(start.receivers)} if start.exists else None
        with self.lock:
            waiting = self.waiting if branch.within is None else branch.within.waiting
            if waiting and (pending := choose(waiting, agent, position, start)):
                self.withdraw(pending, waiting)
                return self._accept(pending, agent, position, own, reachable)
            alone = position.is_first()
            repeats = branch.repeats if alone else Repeats(branch.repeats)
            kind: Kind = "transfer"
            if branch.within is not None and not position.explicit:
                before, kind = branch.within, "delegation"
            elif before is None:
                return self._entry(
                    AgentTurn(PathNode(agent), position, self.constraints, repeats, own), start
                )
            elif before.agent == agent:
                return self.carry_on(before, position, repeats, own), None, []
            elif start.fixed and (earlier := before.node.find(agent)):
                turn = AgentTurn(earlier, position, self.constraints, repeats, own)
                turn.sender = before.agent
                return turn, None, []
            node = self.extend(before.node, agent, fixed=start.fixed)
            hop = Hop(before, node, kind, HandoffMessage(task=start.task), repeats, start.fixed)
            words = None
            if self.counts_repeats and alone and (kind == "delegation" or position.explicit):
                said = start.said()
                words = None if said is None else handoffs.fingerprint(said)
            picked = kind == "delegation" if start.picked is None else start.picked
            violations = self._take(hop, words, reachable, False, picked and not start.fixed)
            if kind == "delegation" and hop.said is not None:
                before.made = before.made or []
                before.made.append(hop)
            return self.receive(hop, position, own), hop, violations

    def complete(self, turn: AgentTurn, start: AgentStart) -> None:
        """Adjust a new turn that resumes after a pause, or whose request has no text."""
        if start.resumes:
            turn.first = False
        if not self.words.request.original:
            caller = turn.position.branch.within
            stand_in = (caller and caller.message.stand_in) or self.words.stand_in(start.stand_in)
            turn.message = turn.message._replace(stand_in=stand_in)
            if turn.hop is not None:
                turn.hop.message = turn.message

    def carry_on(
        self, before: AgentTurn, position: CallPosition, repeats: Repeats, own: AgentRules
    ) -> AgentTurn:
        """Return a new turn for the same agent: a step, a retry or a resume. It is not a hop."""
        turn = AgentTurn(before.node, position, self.constraints, repeats, own)
        turn.sender, turn.message = before.sender, before.message
        turn.first, turn.known = before.first, before.known
        return turn

    def receive(self, hop: Hop, position: CallPosition, own: AgentRules) -> AgentTurn:
        turn = AgentTurn(hop.node, position, self.constraints, hop.repeats, own)
        turn.hop, turn.sender = hop, hop.sender.agent
        turn.message, turn.known = hop.message, hop.known
        return turn

    def begin(self, turn: AgentTurn) -> None:
        with self.lock:
            if turn.position.is_first():
                turn.position.branch.lead = turn.position
            if self.longest is None or turn.node.hop > self.longest.hop:
                self.longest = turn.node
            if turn.node.depth > self.depth:
                self.depth = turn.node.depth

    def end(self, turn: AgentTurn, *, failed: bool) -> None:
        with self.lock:
            turn.ended = True
            if turn.position.branch.lead is turn.position:
                turn.position.branch.move(turn)
            if failed:  # so that a retry doesn't count as a repeat
                for hop in filter(None, [turn.hop, *(turn.made or ())]):
                    self._uncount_repeat(hop)
            turn.forget()

    def open_branch(self, position: CallPosition) -> Branch:
        """Give a joined workflow or framework run a branch that starts at ``position``."""
        with self.lock:
            branch = position.branch.fork(position.tip.turn)
            if position.is_first():
                position.branch.lead = position
                branch.repeats = position.branch.repeats
            return branch

    def close_branch(self, position: CallPosition, last: AgentTurn | None) -> None:
        """Move the caller's branch on to where the workflow or run ended."""
        with self.lock:
            if position.branch.lead is position:
                position.branch.lead = None
                if last is not None:
                    position.branch.move(last)

    def cancel(self, hop: Hop) -> None:
        """Take back a hop that the user's ``before_handoff`` vetoed."""
        with self.lock:
            self.total -= 1
            self._uncount_repeat(hop)

    def fall_back(self, sender: AgentTurn, agent: str, error: Violation) -> PendingHandoff:
        """Clear the trip, and pass control to the fallback agent whatever the limits say."""
        with self.lock:
            self.tripped = None
            message = HandoffMessage(str(error), str(error), {"violation": error}, violation=error)
            node = self.extend(sender.node, agent, fixed=True)
            hop = Hop(sender, node, "transfer", message, Repeats(), True)
            if self.witness is not None:
                hop.note = self.witness.step(self.total)
            self.total += 1
            return PendingHandoff(sender, message, None, hop)

    def catch_up(
        self,
        *,
        total: int = 0,
        depth: int = 0,
        longest: PathNode | None = None,
        observed: Iterable[str] = (),
        corrections: int = 0,
        usage: Usage | None = None,
    ) -> None:
        """Take in how far the request got before a pause, or in another process."""
        with self.lock:
            self.carried = True
            self.total, self.depth = max(self.total, total), max(self.depth, depth)
            if longest is not None and (self.longest is None or longest.hop > self.longest.hop):
                self.longest = longest
            self.observed.update(observed)
            self.corrections = max(self.corrections, corrections)
            if usage is not None:
                self.usage.add(usage.beyond(self.usage))

    def credit(self, branch: Branch, said: Hashable) -> None:
        """Attribute a repeat counted in a service to the agent that called it from ``branch``."""
        if (caller := branch.within) is not None:
            hop = Hop(caller, caller.node, "delegation", NO_MESSAGE, branch.repeats, False)
            hop.said = said
            caller.made = [*(caller.made or ()), hop]

    def package_of(self, turn: AgentTurn) -> HandoffPackage:
        """Return an agent's package, which is cached while the agent runs."""
        package = turn.package
        # The app may have edited the user's words.
        if package is None or package.request != self.asked(turn):
            package = self.package(turn)
        if not turn.ended:
            turn.package = package
        return package

    def package(self, turn: AgentTurn) -> HandoffPackage:
        message = turn.message
        return HandoffPackage(
            sender=turn.sender,
            receiver=turn.agent,
            reason=self.words.scrub(message.reason),
            task=self.words.scrub(message.task),
            context={} if message.context is None else handoffs.copy_containers(message.context),
            request=self.asked(turn),
            earlier=tuple(one.text for one in self.words.earlier),
            constraints=copies(turn.constraints.carried),
            digest=turn.constraints.digest,
            hop=turn.node.hop,
            path=turn.node.names(),
            input=message.input,
            violation=message.violation,
        )

    def _uncount_repeat(self, hop: Hop) -> None:
        if hop.said is not None:
            hop.repeats.add(hop.said, -1)
            hop.said = None

    def _accept(
        self,
        pending: PendingHandoff,
        agent: str,
        position: CallPosition,
        own: AgentRules,
        reachable: Collection[str] | None,
    ) -> tuple[AgentTurn, Hop | None, list[Violation]]:
        hop, new, violations = pending.hop, None, []
        if hop is None:
            sender = pending.sender
            node = self.extend(sender.node, agent)
            hop = new = Hop(sender, node, "transfer", pending.message, sender.repeats, False)
            violations = self._take(hop, pending.said, reachable, True, False)
        elif pending.violations:
            violations = self.record(pending.violations, hop.sender.agent, agent, hop.node)
        turn = self.receive(hop, position, own)
        if pending.unclear:
            turn.message = NO_MESSAGE
        return turn, new, violations

    def _entry(self, turn: AgentTurn, start: AgentStart) -> tuple[AgentTurn, None, list[Violation]]:
        violations = []
        turn.message = HandoffMessage(task=start.task)
        turn.known = start.exists or self.policy.knows(turn.agent)
        if self.witness is not None:
            turn.note = {**self.witness.step(self.total), "entry": True}
            if not turn.known:
                turn.note["unknown"] = "guard"
        if not turn.known:
            violations.append(hops.unknown_receiver(None, turn.node, "", self.policy.names()))
        if self.started and (limit := self.limits.exceeded(0, self.total + 1)):
            violations.append(hops.over_limit(None, turn.node, limit, False))
        if violations:
            violations = self.record(violations, None, turn.agent, turn.node)
        if not violations or self.policy.mode == "observe":
            turn.first = not self.started
            self.total += self.started
            self.started = True
        return turn, None, violations

    def _take(
        self,
        hop: Hop,
        said: Hashable | None,
        reachable: Collection[str] | None,
        returned: bool,
        picked: bool,
        counts: bool = True,
    ) -> list[Violation]:
        """Check a hop, and count it unless it is refused. Only a ``returned`` one has an input."""
        policy, sender, node, violations = self.policy, hop.sender, hop.node, hop.violations
        hop.ping_pong = node.edges == sender.node.edges
        if reachable is None:
            hop.known = node.agent in policy.declared or policy.knows(node.agent)
        else:
            hop.known = node.agent in reachable
        if not hop.known:
            names = policy.names() if reachable is None else reachable
            violations.insert(
                0, hops.unknown_receiver(sender.agent, node, hop.message.reason, names)
            )
        elif policy.routed or sender.own.hands_to is not None or sender.message.violation:
            violations += hops.check_route(hop, policy)
            if returned:
                violations += hops.check_input(hop, policy)
        if limit := self.limits.exceeded(0 if hop.fixed else node.depth, self.total + 1):
            hop.ping_pong = hop.ping_pong or sender.node.find(node.agent) is not None
            violations.append(hops.over_limit(sender.agent, node, limit, hop.ping_pong))
        key = None if said is None else (sender.agent, node.agent, said)
        times = 0 if key is None else hop.repeats.count(key) + 1
        if times and self.limits.repeated_too_often(times):
            hop.ping_pong = True
            violations.append(hops.repeated(hop, self.limits.max_repeats))
        if self.witness is not None and (counts or violations):
            hop.note = self.witness.hop(hop, self.total, times, picked, reachable is not None)
        recorded = []
        if violations:
            if picked and policy.corrections:
                knows_all = returned or reachable is None or len(reachable) > 1
                hops.advise(hop, policy, reachable, bool(limit), knows_all)
                self._correct(violations, sender.model_turn)
            recorded = self.record(violations, sender.agent, node.agent, node)
        if counts and (not violations or policy.mode == "observe"):
            self.total += 1
            if node.depth > self.depth:
                self.depth = node.depth
            if key is not None:
                hop.said = key
                hop.repeats.add(key, 1)
        return recorded
