"""The ledger of a call that is served by an agent, and not by an endpoint around one."""

from __future__ import annotations

import dataclasses

from hopguard.core import hops
from hopguard.core.errors import Violation
from hopguard.core.ledger import Ledger
from hopguard.core.options import NO_RULES, AgentRules
from hopguard.core.policy import Policy
from hopguard.core.turns import AgentStart, AgentTurn, CallPosition, HandoffMessage, Hop
from hopguard.core.wire import parts
from hopguard.core.wire.envelope import ContinuedLedger
from hopguard.core.wire.parts import Data


def save_proxy(ledger: Ledger, turn: AgentTurn | None) -> Data | None:
    """Describe a proxy: a local agent that stands for a remote one, so its call is no new hop.

    Returns ``None`` if this service has yet to count a hop of its own. Otherwise two services that
    only pass a call on to each other would never reach ``max_hops``.
    """
    caller = ledger.root.within
    if turn is None or (caller is not None and turn.node.depth <= caller.node.depth):
        return None
    hop = turn.hop
    return {
        "withhold": ledger.policy.reading(turn.agent, turn.own).verbatim == "withhold",
        "awaited": hop is not None and hop.kind == "delegation" and not hop.fixed,
    }


class ServedLedger(ContinuedLedger):
    """If the calling agent is a proxy, the first agent here takes its place and its limits."""

    def __init__(self, policy: Policy, data: Data, *, called: bool) -> None:
        super().__init__(policy, data, called=called)
        self._proxy = self.root.within if data.get("proxy") else None
        self._withholds = self._proxy is not None and data["proxy"]["withhold"]
        # Whether the proxy's sender waits for a result, and so can be told of a correction.
        self._awaited = self._proxy is not None and data["proxy"]["awaited"]
        self.real_agent: str | None = None  # the first to start here

    def answering(self, turn: AgentTurn) -> None:
        """Make the reply end with ``turn``, which has answered but has yet to return."""
        with self.lock:
            self.last = turn

    def arrive(
        self, agent: str, position: CallPosition, start: AgentStart
    ) -> tuple[AgentTurn, Hop | None, list[Violation]]:
        with self.lock:
            if self._proxy is None or self.real_agent is not None:
                return super().arrive(agent, position, start)
            self.real_agent = agent
            node = self.retrace([*self._proxy.node.names()[:-1], agent], self._proxy.node.depth)
            turn = AgentTurn(node, position, self.constraints, position.branch.repeats, start.own)
            turn.sender, turn.message = self._proxy.sender, HandoffMessage(task=start.task)
            return turn, None, self.record(self._check_hop_to(turn), turn.sender, agent, node)

    def begin(self, turn: AgentTurn) -> None:
        with self.lock:
            self.real_agent = self.real_agent or turn.agent  # one that resumes doesn't `arrive`
            if self._proxy is not None and turn.agent == self.real_agent:
                turn.own = self._bound(turn.own, self._proxy.own)
            super().begin(turn)

    def _check_hop_to(self, turn: AgentTurn) -> list[Violation]:
        """The caller has counted this hop, but hasn't checked it by this side's rules."""
        node = turn.node
        if node.previous is None:
            return []
        sender = AgentTurn(node.previous, turn.position, self.constraints, turn.repeats, NO_RULES)
        # Check it as a fixed step, since the sender's `hands_to` names the proxy, not this agent.
        hop = Hop(sender, node, "transfer", turn.message, turn.repeats, True)
        violations = hop.violations = list(hops.check_route(hop, self.policy))
        if limit := self.limits.exceeded(node.depth, self.total):
            loop = sender.node.find(node.agent) is not None
            violations.append(hops.over_limit(sender.agent, node, limit, loop))
        if violations and self._awaited and self.policy.corrections:
            hops.advise(hop, self.policy, None, bool(limit), False)
            self._correct(violations, None)
        return violations

    def _bound(self, own: AgentRules, proxy: AgentRules) -> AgentRules:
        return dataclasses.replace(
            own,
            tools=_narrowed(own.tools, proxy.tools),
            hands_to=_narrowed(own.hands_to, proxy.hands_to),
            verbatim="withhold" if self._withholds else own.verbatim,
        )


def _narrowed(one: tuple[str, ...] | None, other: tuple[str, ...] | None) -> tuple[str, ...] | None:
    if one is None or other is None:
        return other if one is None else one
    return tuple(parts._both(list(one), other))
