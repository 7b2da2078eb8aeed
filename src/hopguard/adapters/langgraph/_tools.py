"""The gate on every LangChain tool, and the transfers that tools make."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool
from langgraph.constants import END
from langgraph.errors import GraphBubbleUp, ParentCommand
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, Send

from hopguard import ToolBlocked
from hopguard.adapters import ToolRun
from hopguard.adapters.langgraph._watch import Ask, Frame, at, current_frame

_DESTINATION = "__handoff_destination"  # how langgraph-swarm and -supervisor mark a handoff tool
_TRANSFER = "transfer_to_"


class _Call:
    def __init__(self, frame: Frame, tool: Any, given: Any) -> None:
        self._frame = frame
        self._tool = tool
        self._running: ToolRun | None = None
        self._member = frame.node.actor()
        self.agent = self._member.agent
        self.is_transfer = _DESTINATION in (tool.metadata or {})
        if isinstance(given, dict):
            # Private, but it is how LangChain itself tells the model's arguments from the graph's.
            self.arguments = tool._filter_injected_args(given)
        else:
            self.arguments = {next(iter(tool.args), "input"): given}

    def schema(self) -> dict[str, Any]:
        schema = self._tool.tool_call_schema
        if not isinstance(schema, dict):
            v2 = hasattr(schema, "model_json_schema")
            schema = schema.model_json_schema() if v2 else schema.schema()
        return dict(schema)

    def refuse(self, error: ToolBlocked, call_id: str | None) -> Any:
        """Answer a model's call. The app's own code must not take a refusal for a result."""
        name, said = self._tool.name, self._member.said
        if call_id is not None:
            return ToolMessage(str(error), tool_call_id=call_id, name=name, status="error")
        if self._frame.tool is None and said and any(asked == name for asked, _ in said[1]):
            return str(error)
        raise error

    @contextmanager
    def running(self, tool: ToolRun) -> Iterator[None]:
        self._running, failure = tool, None
        frame = Frame(self._frame.node, tool, self._tool.name, self.arguments)
        try:
            with tool.inside(), at(frame):
                yield
        except ParentCommand as command:
            self.returned(command.args[0])
            raise
        except BaseException as error:
            failure = None if isinstance(error, GraphBubbleUp) else error
            raise
        finally:
            tool.end(failure)

    def returned(self, result: Any) -> Any:
        for target in _targets(result):
            self._member.asks.append(Ask(target, self.arguments, self.is_transfer))
            if self._running is not None and target not in self._member.home:
                self._running.passed_control = True
        return result


def _run(
    original: Callable[..., Any], tool: Any, /, tool_input: Any, *args: Any, **kwargs: Any
) -> Any:
    if (frame := current_frame()) is None:
        return original(tool, tool_input, *args, **kwargs)
    call = _Call(frame, tool, tool_input)
    if call.is_transfer:
        return call.returned(original(tool, tool_input, *args, **kwargs))
    try:
        cleared = call.agent.call_tool(tool.name, call.arguments, schema=call.schema)
    except ToolBlocked as error:
        return call.refuse(error, kwargs.get("tool_call_id"))
    with call.running(cleared):
        return call.returned(original(tool, tool_input, *args, **kwargs))


async def _arun(
    original: Callable[..., Any], tool: Any, /, tool_input: Any, *args: Any, **kwargs: Any
) -> Any:
    if (frame := current_frame()) is None:
        return await original(tool, tool_input, *args, **kwargs)
    call = _Call(frame, tool, tool_input)
    if call.is_transfer:
        return call.returned(await original(tool, tool_input, *args, **kwargs))
    try:
        cleared = await call.agent.acall_tool(tool.name, call.arguments, schema=call.schema)
    except ToolBlocked as error:
        return call.refuse(error, kwargs.get("tool_call_id"))
    with call.running(cleared):
        return call.returned(await original(tool, tool_input, *args, **kwargs))


def _validate(original: Callable[..., Any], tool_node: Any, /, call: Any) -> Any:
    """Report a transfer to nobody. A model that only picked the wrong tool may try again."""
    refusal, frame = original(tool_node, call), current_frame()
    if refusal is not None and frame is not None and call["name"].startswith(_TRANSFER):
        name, nodes = call["name"].removeprefix(_TRANSFER), frame.node.level.reachable()
        if name.lower() not in ("_".join(node.lower().split()) for node in nodes):
            frame.node.actor().agent.hand_off(name, reachable=nodes)
    return refusal


def _targets(result: Any) -> Iterator[str]:
    for command in result if isinstance(result, list) else [result]:
        if isinstance(command, Command):
            goto = command.goto
            for target in [goto] if isinstance(goto, (str, Send)) else goto:
                if target != END:
                    yield target.node if isinstance(target, Send) else target


HOOKS: list[tuple[Any, str, Callable[..., Any]]] = [
    (BaseTool, "run", _run),
    (BaseTool, "arun", _arun),
    # Private, but the one place that knows a tool not to exist: middleware may add some per call.
    (ToolNode, "_validate_tool_call", _validate),
]
