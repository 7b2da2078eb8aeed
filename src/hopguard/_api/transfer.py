"""``transfer_to_*`` tools, for a hand-written tool-calling loop."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass
from typing import Any

from hopguard.core.errors import ConfigurationError
from hopguard.core.options import require
from hopguard.core.policy import Policy
from hopguard.core.records import Handoff

# What both the OpenAI and the Anthropic API take as a tool's name.
_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_NOTE = {
    "reason": {"type": "string", "description": "Why this agent should take over."},
    "task": {"type": "string", "description": "What it should do."},
}


@dataclass(frozen=True)
class TransferTool:
    """A tool with which a model picks a receiver. Calling it returns the `Handoff`."""

    name: str
    description: str
    parameters: dict[str, Any]
    receiver: str
    _fields: frozenset[str] = frozenset()

    def __call__(self, /, **arguments: Any) -> Handoff:
        note = {key: str(arguments.get(key) or "") for key in _NOTE}
        context = {k: v for k, v in arguments.items() if k not in _NOTE or k in self._fields}
        return Handoff(self.receiver, note["reason"], note["task"], context)


def transfer_tool(
    policy: Policy, receiver: str, name: str | None, description: str | None
) -> TransferTool:
    _check_known(policy, receiver)
    if name is not None:
        ok = isinstance(name, str) and bool(_NAME.fullmatch(name))
        require(ok, "name", "1 to 64 ASCII letters, digits, _ or -", name)
    rules = policy.rules(receiver)
    schema = rules.input_type.model_json_schema() if rules.input_type else {}
    if "$ref" in schema:  # a model that refers to itself
        schema = {**schema["$defs"][schema.pop("$ref").rpartition("/")[2]], **schema}
    fields = schema.get("properties", {})
    parameters = {
        **{key: value for key, value in schema.items() if key not in ("title", "description")},
        "type": "object",
        "properties": {**{key: dict(part) for key, part in _NOTE.items()}, **fields},
        "required": list(dict.fromkeys(["reason", *schema.get("required", ())])),
    }
    if description is None:
        description = f"Hand the request to {receiver}. {rules.description or ''}".strip()
    return TransferTool(
        name or _tool_name(receiver), description, parameters, receiver, frozenset(fields)
    )


def transfer_tools(policy: Policy, sender: str) -> list[TransferTool]:
    _check_known(policy, sender)
    receivers = (n for n in policy.names() if n != sender and policy.allows(sender, n))
    return [transfer_tool(policy, receiver, None, None) for receiver in receivers]


def _tool_name(receiver: str) -> str:
    name = f"transfer_to_{receiver}"
    if _NAME.fullmatch(name):
        return name
    # The hash keeps "a b" apart from "a_b", whatever other agents come later.
    suffix = hashlib.sha256(ascii(receiver).encode()).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9_-]+', '_', name)[:55].rstrip('_')}_{suffix}"


def _check_known(policy: Policy, agent: str) -> None:
    if not isinstance(agent, str) or not policy.knows(agent):
        raise ConfigurationError(
            f"There is no agent {agent!r}. The guard knows {', '.join(policy.names()) or 'none'} "
            "so far: ask for transfer tools after the agents are decorated or declared."
        )
