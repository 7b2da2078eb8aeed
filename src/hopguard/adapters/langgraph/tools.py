"""The gate on every LangChain tool, and the transfers that tools make."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from langchain_core.messages import ToolMessage
from langgraph.errors import GraphBubbleUp, GraphInterrupt, ParentCommand
from langgraph.types import Command
from pydantic import BaseModel

from hopguard import ToolBlocked, Violation
from hopguard.adapters import PatchedCall, Run, ToolRun, result_for, validated, violation_in
from hopguard.adapters.langgraph import history, transfers, words
from hopguard.adapters.langgraph.agents import FRAMES, GraphRun, LangGraphFrame, NodeRun, Place
from hopguard.adapters.langgraph.state import GraphAgent, LangGraphRunState, ToolTransfer


class _LangChainToolCall:
    def __init__(self, frame: LangGraphFrame, call: PatchedCall) -> None:
        self._frame = frame
        self._tool = tool = call.instance
        self._id, given = call["tool_call_id"], call["tool_input"]
        self._running: ToolRun | None = None
        self._member = frame.node.actor()
        self.agent = self._member.agent
        self.is_transfer = transfers.destination_of(tool) is not None
        self._by_name = isinstance(given, dict)
        if self._by_name:
            # This private method is how LangChain separates the model's arguments from the graph's.
            self.arguments = tool._filter_injected_args(given)
        else:
            self.arguments = {next(iter(tool.args), "input"): given}

    def schema(self) -> dict[str, Any]:
        schema = self._tool.tool_call_schema
        if not isinstance(schema, dict):
            v2 = hasattr(schema, "model_json_schema")
            schema = schema.model_json_schema() if v2 else schema.schema()
        # LangChain converts arguments only if they are named and the tool has a Pydantic model.
        # Otherwise they reach the tool's body unchanged.
        model = self._tool.args_schema
        converts = self._by_name and isinstance(model, type) and issubclass(model, BaseModel)
        return validated(schema) if converts else dict(schema)

    def refuse(self, error: Exception) -> Any:
        """Return a refusal as the result of a model's call, and raise any other error.

        If the app's own code made the call, raise the refusal, so that it can't pass for a result.
        """
        violation = violation_in(error)
        if violation is None or not self._is_a_models():
            raise error
        if isinstance(violation, ToolBlocked) and self._running is not None:
            raise error  # the blocked call is an inner one, made by this tool's own code
        text = _refusal(self._frame.node, self._member, violation)
        if self._id is None:
            return text
        return self._keep(history.error_result(self._id, self._tool.name, text))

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
        except GraphBubbleUp as pause:
            tool.failed, tool.paused = True, isinstance(pause, GraphInterrupt)
            raise
        except BaseException as error:
            failure = error
            raise
        finally:
            tool.end(failure)

    def returned(self, result: Any) -> Any:
        node, member, running, asks = self._frame.node, self._member, self._running, []
        for target, upward in transfers.targets_in(result):
            asks.append(ask := ToolTransfer(target, self.arguments, self.is_transfer))
            if running is not None and target not in member.home:
                running.passed_control = True
            if node.state.outlives_stop and self._is_a_models():
                transfers.check(node, member, ask, upward=upward)
            elif self._is_a_models():
                member.agent.would_be_told()
        member.asks += asks
        if running is not None:
            running.failed |= _reports_error(result, self._id)
        return self._keep(result)

    def _is_a_models(self) -> bool:
        if self._id is not None:
            return True
        said = self._member.said if self._frame.tool is None else None
        return said is not None and any(name == self._tool.name for name, _ in said[1])

    def _keep(self, result: Any) -> Any:
        if isinstance(result, ToolMessage):
            self._member.results[result.tool_call_id] = result
        return result


def run(call: PatchedCall, here: Place) -> Any:
    if not isinstance(here, LangGraphFrame):
        return call.proceed()
    if here.node.is_stranded():
        with _own_run(here.node) as frame:
            return run(call, frame)
    use = _LangChainToolCall(here, call)
    try:
        if use.is_transfer:
            return use.returned(call.proceed())
        cleared = use.agent.call_tool(call.instance.name, use.arguments, schema=use.schema)
        with use.running(cleared):
            return use.returned(call.proceed())
    except Exception as error:
        return use.refuse(error)


async def arun(call: PatchedCall, here: Place) -> Any:
    if not isinstance(here, LangGraphFrame):
        return await call.proceed()
    if here.node.is_stranded():
        with _own_run(here.node) as frame:
            return await arun(call, frame)
    use = _LangChainToolCall(here, call)
    try:
        if use.is_transfer:
            return use.returned(await call.proceed())
        cleared = await use.agent.acall_tool(call.instance.name, use.arguments, schema=use.schema)
        with use.running(cleared):
            return use.returned(await call.proceed())
    except Exception as error:
        return use.refuse(error)


def format_output(call: PatchedCall, here: Place) -> Any:
    if call["status"] == "error" and isinstance(here, LangGraphFrame) and here.tool is not None:
        here.tool.failed = True
    return call.proceed()


@contextmanager
def _own_run(node: NodeRun) -> Iterator[LangGraphFrame]:
    """Open a new run for a node's late tool call, since no agent can start in a closed run."""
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
    """Report a model's call of a tool that doesn't exist: it may be a loop or a bad transfer."""
    result = call.proceed()
    if result is None or not isinstance(here, LangGraphFrame):
        return result
    node, asked = here.node, call["call"]
    member = node.actor()
    receivers = transfers.receivers_for(node, asked["name"], call.instance.tools_by_name)
    try:
        member.agent.failed_call(asked["name"], asked["args"], receivers=receivers)
    except Violation as violation:
        result = history.error_result(asked["id"], asked["name"], _refusal(node, member, violation))
    member.results[asked["id"]] = result
    return result


def _refusal(node: NodeRun, member: GraphAgent, violation: Violation) -> str:
    """Return a refused call's result. Raise a stop, unless the graph will take a closing step."""
    if violation.outcome == "corrected":
        member.corrected = True
    elif not (isinstance(violation, ToolBlocked) or node.state.closes_steps()):
        raise violation
    return result_for(violation)


def _reports_error(result: Any, call_id: str | None) -> bool:
    """Whether a tool returned its own error ``ToolMessage``, either directly or in a `Command`."""
    for part in result if isinstance(result, list) else [result]:
        for message in words.messages_in(part, "messages") if isinstance(part, Command) else [part]:
            if not isinstance(message, ToolMessage):
                continue
            if message.status == "error" and call_id in (None, message.tool_call_id):
                return True
    return False
