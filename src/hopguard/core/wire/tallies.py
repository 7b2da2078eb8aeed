"""A request's corrections, spending and tool calls as plain data, for a pause or a service."""

from __future__ import annotations

import dataclasses
import time
from typing import Any

from hopguard.core.budget import Budget, Usage
from hopguard.core.ledger import Ledger
from hopguard.core.paths import Repeats
from hopguard.core.tool_log import ToolRules
from hopguard.core.turns import Branch
from hopguard.core.wire.parts import Data

_LATEST_CALLS = 16  # so that they fit in a header


def version_for(ledger: Ledger) -> int:
    """Pick the envelope's version. Old services refuse 2, so use it only if 1 would lose data."""
    needs = ledger.watches_tools or ledger.constraints.reads_tool_log
    return 2 if needs and ledger.policy.mode == "enforce" else ledger.least_version


def save_options(ledger: Ledger) -> Data:
    rules = ledger.tool_rules
    return {
        "budget": ledger.purse and dataclasses.asdict(ledger.purse.budget),
        "max_tool_repeats": rules.max_repeats,
        "repeatable": list(rules.repeatable),
        "inherit_tools": rules.inherited,
    }


def load_options(ledger: Ledger, data: Data) -> None:
    rules = ToolRules(data["max_tool_repeats"], tuple(data["repeatable"]), data["inherit_tools"])
    ledger.restrict(rules, data["budget"] and Budget(**data["budget"]))


def save(ledger: Ledger, repeats: Repeats) -> Data:
    log, purse = ledger.tool_log, ledger.purse
    data: Data = {
        "corrections": ledger.corrections,
        "usage": dataclasses.astuple(ledger.usage),
        "started": None if log.losses else sorted(log.started),
        "ran": None if log.losses else sorted(log.ran),
    }
    if purse is not None:
        spent = dataclasses.astuple(purse.spent)
        data["spent"] = {"usage": spent, "seconds": purse.seconds(), "at": time.time()}
    if ledger.tool_rules.max_repeats:
        counts: list[tuple[Any, int]] = list(repeats.calls.said().items())[-_LATEST_CALLS:]
        data["known"] = [call.hex() for call in list(log.known)[-_LATEST_CALLS:]]
        data["calls"] = [[agent, call.hex(), count] for (agent, call), count in counts]
    return data


def save_reply(ledger: Ledger, repeats: Repeats, received: Data | None) -> Data:
    """Return a reply's tallies: only the tools, or the lost lists, that are new to the caller."""
    data, log, received = save(ledger, repeats), ledger.tool_log, received or {}
    if log.losses <= (received.get("started") is None):
        data["started"] = sorted(log.started.difference(received.get("started") or ()))
        data["ran"] = sorted(log.ran.difference(received.get("ran") or ()))
    if ledger.tool_rules.max_repeats:
        data["new_call"] = ledger.root.repeats.calls.progress > 0
    if ledger.purse is not None:
        data["spent"]["waited"] = ledger.purse.stood_still()
    return data


def without_lists(envelope: Data) -> Data:
    """Drop ``started`` and ``ran`` to fit a header. Conditions over there find them lost."""
    return {**envelope, "tallies": {**envelope["tallies"], "started": None, "ran": None}}


def load(ledger: Ledger, repeats: Repeats, data: Data | None, *, paused: bool) -> None:
    """Carry on from ``data``. Unless the request was ``paused``, the time since then counts too."""
    if data is None:
        return ledger.tool_log.take_in(None, None)
    ledger.catch_up(corrections=data["corrections"], usage=Usage(*data["usage"]))
    if ledger.purse is not None:
        spent = data.get("spent") or {"usage": data["usage"], "seconds": 0, "at": time.time()}
        waited = 0 if paused else max(time.time() - spent["at"], 0)
        ledger.purse.catch_up(Usage(*spent["usage"]), spent["seconds"] + waited)
    _load_calls(ledger, repeats, data)


def take_reply(ledger: Ledger, branch: Branch, data: Data | None, sent: Data) -> None:
    """Add what a call spent. Use the difference: parallel calls started from the same totals."""
    if data is None:
        return ledger.tool_log.take_in(None, None)
    ledger.add_usage(Usage(*data["usage"]).beyond(Usage(*sent["usage"])))
    ledger.catch_up(corrections=ledger.corrections + data["corrections"] - sent["corrections"])
    if ledger.purse is not None and (spent := data.get("spent")):
        ledger.purse.excuse(branch.within, spent["waited"], spent["seconds"])
    if data.get("new_call"):
        branch.repeats.calls.progressed()
    _load_calls(ledger, branch.repeats, data)


def _load_calls(ledger: Ledger, repeats: Repeats, data: Data) -> None:
    ledger.tool_log.take_in(data["started"], data["ran"])
    for call in data.get("known", ()):
        ledger.tool_log.remember(bytes.fromhex(call))
    for agent, call, count in data.get("calls", ()):
        repeats.calls.raise_to((agent, bytes.fromhex(call)), count)
