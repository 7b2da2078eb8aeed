"""What follows from a model's request and response: hosted tools, and transfers to nobody."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

# The types of tool that a provider only asks for, and the app runs. Any other is hosted.
_LOCAL_TYPES = re.compile(
    r"function|custom|local_shell|apply_patch|computer(_use_preview)?"
    r"|(bash|computer|memory|text_editor)_\d{8}"
)
# The same for definitions with no type: Bedrock's, Gemini's, and a bare name with its schema.
_LOCAL_KEYS = frozenset({"toolSpec", "cachePoint", "function_declarations", "functionDeclarations"})
_VERSION = re.compile(r"(_preview)?(_\d{8}|_\d{4}_\d\d_\d\d)?$")


class HostedTool(NamedTuple):
    """A tool that runs where the guard can't check it, such as at the model's provider.

    A rule may refer to it by its ``name`` or any of its ``aliases``.
    """

    name: str
    aliases: tuple[str, ...] = ()

    @property
    def acts(self) -> bool:
        """False for a search among the agent's own tools, which its ``tools`` need not list."""
        return not self.name.startswith("tool_search")


def hosted_tools(offered: Iterable[HostedTool | Mapping[str, Any]]) -> Iterator[HostedTool]:
    """Pick the hosted tools from definitions in a provider's format: all not known to be local."""
    for spec in offered:
        if isinstance(spec, HostedTool):
            yield spec
        elif (kind := spec.get("type")) is None:
            yield from _untyped(spec)
        elif kind == "namespace":
            yield from hosted_tools(spec.get("tools") or ())
        elif not _is_local(str(kind), spec):
            others = (kind, _VERSION.sub("", str(kind)), spec.get("server_label"))
            aliases = () if spec.get("allowed_tools") else tuple(map(str, filter(None, others)))
            yield from (HostedTool(name, aliases) for name in hosted_tool_names(spec))


def _is_local(kind: str, spec: Mapping[str, Any]) -> bool:
    if kind == "shell":
        return bool((spec.get("environment") or {}).get("type", "local") == "local")
    return bool(_LOCAL_TYPES.fullmatch(kind))


def _untyped(spec: Mapping[str, Any]) -> Iterator[HostedTool]:
    if "name" in spec:
        return
    for key, value in spec.items():  # as in Gemini's {"google_search": {}}
        if key not in _LOCAL_KEYS and value is not None:
            name = value.get("name", key) if key == "systemTool" else key  # Bedrock's
            yield HostedTool(name, (re.sub(r"(?<=[a-z])[A-Z]", r"_\g<0>", name).lower(),))


def hosted_tool_names(spec: Mapping[str, Any]) -> list[str]:
    """Return the names to give `AgentRun.cannot_gate` for a tool in OpenAI's or Anthropic's format.

    An MCP server stands for its ``allowed_tools``, if it lists any.
    """
    allowed = spec.get("allowed_tools") or ()
    listed = allowed.get("tool_names") if isinstance(allowed, Mapping) else allowed
    name = (spec.get("function") or spec).get("name") or spec.get("type")
    return list(listed or filter(None, [name]))


def transfer_to_nobody(
    call: str, receivers: Collection[str], prefixes: Iterable[str]
) -> str | None:
    """If a made-up tool's name looks like a transfer to an unknown agent, return that agent.

    It returns ``None`` if the agent is one of the ``receivers``, since the model only picked the
    wrong tool and may try again. With no receivers, a name like "transfer_to_savings" is taken to
    be about money, and also gives ``None``.
    """
    known = set(map(_as_in_a_tool_name, receivers))
    for prefix in (prefix for prefix in prefixes if known or "transfer" not in prefix):
        name = call.removeprefix(prefix)
        if name != call and name and _as_in_a_tool_name(name) not in known:
            return name
    return None


def _as_in_a_tool_name(agent: str) -> str:
    return re.sub(r"[\W_]+", "_", agent.lower())
