"""What a model's call will really run. PraisonAI repairs names and arguments after its hooks."""

from __future__ import annotations

import inspect
from typing import Any

from praisonaiagents.agent.handoff import ContextPolicy
from praisonaiagents.tools.decorator import FunctionTool
from praisonaiagents.tools.registry import get_registry
from praisonaiagents.tools.schema import build_tool_definition

from hopguard.adapters.praisonai.apps import handoff_of

_PLAIN = (type(None), bool, int, float, str, list, dict)


class ResolvedTool:
    """The tool that ``agent`` runs for the name ``asked``. ``tools`` are those of one call."""

    def __init__(self, agent: Any, asked: str, tools: Any = None) -> None:
        self._agent = agent
        named = [(agent._get_tool_display_name(tool), tool) for tool in tools or ()]
        named += agent._iter_active_named_tools()
        # An MCP server's tool takes precedence, and answers to its own name even if it has a
        # prefix.
        given = [*(tools or ()), *(agent.tools if isinstance(agent.tools, (list, tuple)) else ())]
        direct = set(map(id, given))
        served = [t for n, t in named if id(t) not in direct and _original_name(t, n) == asked]
        exact = [t for n, t in named if asked in (n, getattr(t, "__name__", None))]
        if not exact and getattr(agent, "_allow_global_tools", False):
            exact = list(filter(None, [get_registry().get(asked)]))
        self.served = bool(served)
        self.tool = next(iter(served + exact), None) or agent._self_repair_tool_name(asked)
        self.name: str = (self.tool and agent._get_tool_display_name(self.tool)) or asked
        self.handoff = handoff_of(self.tool)

    @property
    def is_tool(self) -> bool:
        """False for a transfer, and true for ``agent.as_tool()``, which is a ``Handoff`` too."""
        if self.handoff is None:
            return True
        alone = self.handoff.config.context_policy == ContextPolicy.NONE
        listed = self.handoff in (self._agent.handoffs or ())
        return bool(alone and self.handoff.tool_name_override and not listed)

    def receivers(self) -> list[str]:
        handoffs = (handoff_of(tool) for _, tool in self._agent._iter_active_named_tools())
        return [handoff.agent.name for handoff in handoffs if handoff]

    def cast(self, arguments: Any) -> Any:
        """Return the arguments as the sync path passes them: ``FORCE="yes"`` is ``force=True``."""
        if self.served or self.tool is None:
            return arguments
        return self._agent._cast_arguments(self._function(), arguments)

    def schema(self) -> dict[str, Any] | None:
        """Return the schema that the model is given, with the defaults that it leaves out."""
        function = self._function()
        if not callable(function):
            return None
        if hasattr(self.tool, "get_schema") and not inspect.isclass(self.tool):
            definition: Any = self.tool.get_schema()
        elif hasattr(self.tool, "to_openai_tool"):  # an MCP tool over HTTP, SSE or a WebSocket
            definition = self.tool.to_openai_tool()
        else:
            definition = build_tool_definition(function)
        schema = definition["function"].get("parameters") or {}
        properties = dict(schema.get("properties") or {})
        declared = self.tool if isinstance(self.tool, FunctionTool) else function
        for name, parameter in inspect.signature(declared).parameters.items():
            if name in properties and type(parameter.default) in _PLAIN:
                properties[name] = {"default": parameter.default, **properties[name]}
        return {**schema, "properties": properties}

    def _function(self) -> Any:
        return self._agent._resolve_callable_signature_target(self.tool)


def _original_name(tool: Any, name: str) -> str:
    return getattr(tool, "__original_name__", name)
