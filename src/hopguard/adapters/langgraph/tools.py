"""The gate on every LangChain tool, and the transfers that tools make."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from langchain_core.messages import ToolMessage
from langgraph.constants import END
from langgraph.errors import GraphBubbleUp, ParentCommand
from langgraph.types import Command, Send

from hopguard import ToolBlocked
from hopguard.adapters import PatchedCall, Run, ToolRun
from hopguard.adapters.langgraph.agents import FRAMES, GraphRun, LangGraphFrame, NodeRun, Place
from hopguard.adapters.langgraph.state import LangGraphRunState, ToolTransfer

_DESTINATION = "__handoff_destination"  # how langgraph-swarm and -supervisor mark a handoff tool


class _LangChainToolCall:
    def __init__(self, frame: LangGraphFrame, tool: Any, given: Any) -> None:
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
        frame = LangGraphFrame(self._frame.node, tool, self._tool.name, self.arguments)
        try:
            with tool.inside(), FRAMES.at(frame):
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
            self._member.asks.append(ToolTransfer(target, self.arguments, self.is_transfer))
            if self._running is not None and target not in self._member.home:
                self._running.passed_control = True
        return result


def run(call: PatchedCall, here: Place) -> Any:
    if not isinstance(here, LangGraphFrame):
        return call.proceed()
    if here.node.is_stranded():
        with _own_run(here.node) as frame:
            return run(call, frame)
    use = _LangChainToolCall(here, call.instance, call["tool_input"])
    if use.is_transfer:
        return use.returned(call.proceed())
    try:
        cleared = use.agent.call_tool(call.instance.name, use.arguments, schema=use.schema)
    except ToolBlocked as error:
        return use.refuse(error, call["tool_call_id"])
    with use.running(cleared):
        return use.returned(call.proceed())


async def arun(call: PatchedCall, here: Place) -> Any:
    if not isinstance(here, LangGraphFrame):
        return await call.proceed()
    if here.node.is_stranded():
        with _own_run(here.node) as frame:
            return await arun(call, frame)
    use = _LangChainToolCall(here, call.instance, call["tool_input"])
    if use.is_transfer:
        return use.returned(await call.proceed())
    try:
        cleared = await use.agent.acall_tool(call.instance.name, use.arguments, schema=use.schema)
    except ToolBlocked as error:
        return use.refuse(error, call["tool_call_id"])
    with use.running(cleared):
        return use.returned(await call.proceed())


@contextmanager
def _own_run(node: NodeRun) -> Iterator[LangGraphFrame]:
    """No agent can start in a run that has closed, so the node's late call gets a new one."""
    state, failure = LangGraphRunState(Run(node.state.run.guard, ""), {}), None
    state.run.open()
    try:
        yield LangGraphFrame(NodeRun(GraphRun(state, None, None, ""), node.name, {}))
    except BaseException as error:
        failure = error
        raise
    finally:
        state.open = False
        state.run.close(failure)


def validate(call: PatchedCall, here: Place) -> Any:
    """Report a model's call of a tool that turns out not to exist: it may be a transfer."""
    refusal = call.proceed()
    if refusal is not None and isinstance(here, LangGraphFrame):
        here.node.actor().agent.after_model(
            [call["call"]["name"]],
            offered=call.instance.tools_by_name,
            receivers=here.node.level.reachable(),
        )
    return refusal


def _targets(result: Any) -> Iterator[str]:
    for command in result if isinstance(result, list) else [result]:
        if isinstance(command, Command):
            goto = command.goto
            for target in [goto] if isinstance(goto, (str, Send)) else goto:
                if target != END:
                    yield target.node if isinstance(target, Send) else target
