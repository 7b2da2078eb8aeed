"""Wraps a prebuilt agent's hooks, so that a redactor also sees the words that the guard restores.

LangChain builds the hooks into the compiled graph. To leave that graph unchanged, each such node
runs a wrapped copy of its function.
"""

from __future__ import annotations

import copy
import dataclasses
import inspect
import sys
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType
from typing import Any

from hopguard import ConfigurationError
from hopguard.adapters import AgentRun
from hopguard.adapters.langgraph import shape
from hopguard.adapters.langgraph.agents import FRAMES, LangGraphFrame, NodeRun
from hopguard.adapters.langgraph.messages import MESSAGES
from hopguard.adapters.langgraph.updates import StateHookPass

Function = Callable[..., Any]
_STOCK = "langchain.agents.middleware."
_CHAINS = ("wrap_model_call_handler", "awrap_model_call_handler")


def screen(agent: AgentRun, graph: Any) -> None:
    """Pass the user's words through the rule of each ``PIIMiddleware`` in the graph.

    Older releases of that middleware read only the last user message.
    """
    module = sys.modules.get(f"{_STOCK}pii")
    for name in graph.nodes if module else ():
        owner: Any = getattr(shape.function_of(graph, name), "__self__", None)
        if module and isinstance(owner, module.PIIMiddleware) and name.endswith(".before_model"):
            if owner.strategy == "block":  # restored words must not make the middleware stop a run
                owner = copy.copy(owner)
                owner.strategy = "redact"
            if owner.apply_to_input:
                agent.screen(partial(_redacted, owner))


def _redacted(middleware: Any, text: str) -> str:
    return str(middleware._process_content(text)[0])


def watched(node: NodeRun, task: Any) -> Any:
    """Return ``task``, or a wrapped copy if its node runs hooks that may edit the model's input."""
    graph, member = node.level.graph, node.level.member
    if member is None:
        return task
    function = shape.function_of(graph, node.label)
    wrap: Callable[[Function], Function]
    if node.label == "model" and shape.is_model_node(graph, node.label):
        wrap = partial(_around_chain, node, member.agent)
    elif shape.is_input_hook(node.label) and function and not _is_stock(function):
        wrap = partial(_around_hook, member.agent)
    else:
        return task
    proc = copy.copy(task.proc)
    body, *writers = proc.steps
    proc.steps = [body := copy.copy(body), *writers]
    for name in ("func", "afunc"):
        if (theirs := getattr(body, name, None)) is not None:
            setattr(body, name, wrap(theirs))
    return dataclasses.replace(task, proc=proc)


def _is_stock(function: Function) -> bool:
    """Whether a hook is LangChain's built-in middleware, which is not shown the restored words.

    Of those, only ``PIIMiddleware`` redacts, and `screen` covers it. A summariser would store the
    words that it was shown.
    """
    module = getattr(function, "__module__", None) or ""
    # The `types` module has the decorators, which wrap the app's own hooks.
    return module.startswith(_STOCK) and module != f"{_STOCK}types"


def _around_hook(agent: AgentRun, hook: Function) -> Function:
    def around(state: Any, *args: Any, **kwargs: Any) -> Any:
        hooks = StateHookPass(agent, state)
        update = hook(hooks.state, *args, **kwargs)
        return _later(hooks.finish, update) if inspect.isawaitable(update) else hooks.finish(update)

    return around


async def _later(finish: Function, update: Any) -> Any:
    return finish(await update)


def _around_chain(node: NodeRun, agent: AgentRun, function: Any) -> Function:
    """Copy the model node's function, with its ``wrap_model_call`` chain wrapped.

    The chain can be reached only through that function's closure.
    """
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    name = next((name for name in _CHAINS if name in cells), None)
    if name is None:
        raise ConfigurationError(
            "hopguard can't find the middleware of this version of langchain's create_agent. "
            "docs/frameworks/langgraph.md lists the supported versions."
        )
    if (chain := cells[name].cell_contents) is not None:
        run = _run_chain if name == _CHAINS[0] else _arun_chain
        cells[name] = CellType(partial(run, node, agent, chain))
    made = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, (*cells.values(),)
    )
    made.__kwdefaults__ = function.__kwdefaults__
    return made


def _run_chain(node: NodeRun, agent: AgentRun, chain: Function, request: Any, ask: Function) -> Any:
    hooks = agent.before_hooks(request.messages, MESSAGES)

    def innermost(edited: Any) -> Any:
        with FRAMES.at(LangGraphFrame(node)):
            return ask(edited.override(messages=hooks.finish(edited.messages)))

    with FRAMES.at(LangGraphFrame(node, in_middleware=True)):
        return chain(request.override(messages=hooks.messages), innermost)


async def _arun_chain(
    node: NodeRun, agent: AgentRun, chain: Function, request: Any, ask: Function
) -> Any:
    hooks = agent.before_hooks(request.messages, MESSAGES)

    async def innermost(edited: Any) -> Any:
        with FRAMES.at(LangGraphFrame(node)):
            return await ask(edited.override(messages=hooks.finish(edited.messages)))

    with FRAMES.at(LangGraphFrame(node, in_middleware=True)):
        return await chain(request.override(messages=hooks.messages), innermost)
