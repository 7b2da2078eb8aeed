"""What a compiled graph's structure says."""

from __future__ import annotations

from typing import Any

from langgraph.constants import END, START
from langgraph.prebuilt import ToolNode

_AGENT_FACTORIES = ("langchain.agents.factory", "langgraph.prebuilt.chat_agent_executor")
_UNNAMED = "LangGraph"


def own_name(graph: Any) -> str | None:
    return None if graph.name == _UNNAMED else str(graph.name)


def is_model_node(graph: Any, node: str) -> bool:
    """Whether ``create_agent`` or ``create_react_agent`` made this node to call its model."""
    function = getattr(_body(graph, node), "func", None)
    return getattr(function, "__module__", None) in _AGENT_FACTORIES


def is_input_hook(node: str) -> bool:
    """Whether a prebuilt agent's node may edit the messages before its model reads them."""
    return node == "pre_model_hook" or node.endswith((".before_agent", ".before_model"))


def function_of(graph: Any, node: str) -> Any:
    body = _body(graph, node)
    return getattr(body, "func", None) or getattr(body, "afunc", None)


def is_prebuilt_agent(graph: Any) -> bool:
    return is_model_node(graph, "model") or is_model_node(graph, "agent")


def is_plumbing(graph: Any, node: str) -> bool:
    """Whether a node is no agent, even if a glob in ``agents`` matches its name."""
    return node == START or isinstance(_body(graph, node), ToolNode)


def is_static(graph: Any, source: str, target: str) -> bool:
    builder = getattr(graph, "builder", None)
    if builder is None:
        return False
    joins = (sources for sources, end in builder.waiting_edges if end == target)
    return (source, target) in builder.edges or any(source in sources for sources in joins)


def is_return(graph: Any, source: str, target: str) -> bool:
    """Whether a worker's only declared destination is a node that picks among several."""
    ends = _destinations(graph, source)
    return ends == {target} and len(_destinations(graph, target) - {END}) > 1


def node_names(graph: Any) -> list[str]:
    return [name for name in graph.nodes if name != START]


def _body(graph: Any, node: str) -> Any:
    return None if graph is None else getattr(graph.nodes.get(node), "bound", None)


def _destinations(graph: Any, node: str) -> set[str]:
    spec = graph.builder.nodes.get(node) if hasattr(graph, "builder") else None
    return set(spec.ends or ()) if spec else set()
