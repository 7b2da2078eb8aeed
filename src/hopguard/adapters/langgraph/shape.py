"""What a compiled graph's structure says."""

from __future__ import annotations

import inspect
from typing import Any

from langgraph.constants import END, START
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel

_AGENT_FACTORIES = ("langchain.agents.factory", "langgraph.prebuilt.chat_agent_executor")
_UNNAMED = "LangGraph"
_FORMAT = "initial_response_format"  # only the closure of create_agent's model node has it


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


def model_node(graph: Any) -> str | None:
    return next((node for node in ("model", "agent") if is_model_node(graph, node)), None)


def is_prebuilt_agent(graph: Any) -> bool:
    return model_node(graph) is not None


def start_of_turn(graph: Any) -> str | None:
    """Return the node that a prebuilt agent runs first on the way to each model call."""
    hooks = (n for n in graph.nodes if is_input_hook(n) and not n.endswith(".before_agent"))
    return next(hooks, model_node(graph))


def state_keys(graph: Any) -> list[str]:
    return list(getattr(getattr(graph, "builder", None), "channels", ()))


def answers_in_messages(graph: Any) -> bool:
    """Whether the caller reads its answer from ``messages``, and expects no typed response."""
    keys = graph.output_channels
    if isinstance(keys, str) or "messages" not in keys:
        return False
    if is_model_node(graph, "model"):  # its state always has `structured_response`
        return inspect.getclosurevars(function_of(graph, "model")).nonlocals.get(_FORMAT) is None
    return "structured_response" not in keys


def is_subgraph(graph: Any, node: str) -> bool:
    return isinstance(_body(graph, node), Pregel)


def subgraph_of(graph: Any, node: str) -> Any:
    """Return the subgraph that a node is, or else one that the node's function calls.

    A called graph counts only if it is unnamed or has the node's name.
    """
    if is_subgraph(graph, node):
        return _body(graph, node)
    called = (inner for inner in graph.nodes[node].subgraphs if isinstance(inner, Pregel))
    return next((inner for inner in called if own_name(inner) in (None, node)), None)


def first_node(graph: Any) -> str | None:
    """The one node that a graph always starts with, if it has one."""
    builder = getattr(graph, "builder", None)
    if builder is None or builder.branches.get(START):
        return None
    first = [target for source, target in builder.edges if source == START]
    return first[0] if len(first) == 1 else None


def is_plumbing(graph: Any, node: str) -> bool:
    """Whether a node is START or a ToolNode: never an agent, even if an ``agents`` glob matches."""
    return node == START or isinstance(_body(graph, node), ToolNode)


def is_static(graph: Any, source: str, target: str) -> bool:
    builder = getattr(graph, "builder", None)
    if builder is None:
        return False
    joins = (sources for sources, end in builder.waiting_edges if end == target)
    return (source, target) in builder.edges or any(source in sources for sources in joins)


def is_return(graph: Any, source: str, target: str) -> bool:
    """Whether ``source`` declares only ``target`` as a destination, and ``target`` has several.

    That is the shape of a worker that returns to its supervisor.
    """
    ends = _destinations(graph, source)
    return ends == {target} and len(_destinations(graph, target) - {END}) > 1


def node_names(graph: Any) -> list[str]:
    return [name for name in graph.nodes if name != START]


def _body(graph: Any, node: str) -> Any:
    return None if graph is None else getattr(graph.nodes.get(node), "bound", None)


def _destinations(graph: Any, node: str) -> set[str]:
    spec = graph.builder.nodes.get(node) if hasattr(graph, "builder") else None
    return set(spec.ends or ()) if spec else set()
