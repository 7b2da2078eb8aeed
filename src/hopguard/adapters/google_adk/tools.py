"""The gate around a tool's body. By then the app's callbacks are done with its arguments."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

import wrapt
from google.adk.agents import BaseAgent, InvocationContext
from google.adk.agents.llm.task._finish_task_tool import FinishTaskTool
from google.adk.events import Event
from google.adk.flows.llm_flows.tools import _caller
from google.adk.tools.agent_tool import _TaskAgentTool
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.set_model_response_tool import SetModelResponseTool
from google.adk.tools.tool_context import ToolContext
from google.adk.tools.transfer_to_agent_tool import transfer_to_agent
from google.adk.workflow import BaseNode
from google.adk.workflow._tool_node import _ToolNode  # what a Workflow makes of a tool
from opentelemetry import trace

from hopguard import Violation
from hopguard.adapters import AgentRun, PatchedCall, Run, ToolRun, violation_in
from hopguard.adapters.google_adk.calls import refusal, refused
from hopguard.adapters.google_adk.frames import AdkFrame, AdkPosition
from hopguard.adapters.google_adk.lines import AgentLine, called
from hopguard.adapters.google_adk.spec import ADAPTER
from hopguard.adapters.google_adk.transfers import receivers

# The patch on `_live_caller` is optional only where `_caller` still makes the live calls itself.
if not hasattr(_caller, "_execute_single_prepared_call_live"):
    from google.adk.flows.llm_flows.tools import _live_caller

    ADAPTER.require(_live_caller, "_execute_single_prepared_call")

Body = Callable[[], Awaitable[Any]]
# ADK adds these tools itself, and they skip the gate here. The first two carry an agent's answer,
# and the third has no body.
_PLUMBING = (FinishTaskTool, SetModelResponseTool, _TaskAgentTool)


async def execute(call: PatchedCall, frame: AdkFrame) -> Any:
    if (position := frame.position) is None:
        return await call.proceed()
    prepared, calls = call["prepared_call"], frame.state.ending.calls
    with calls.running():
        event = await _ModelsCall(position, call["invocation_context"], prepared).execute(call)
        if event is not None:
            calls.unstored[prepared.function_call.id] = event
            if event.actions.transfer_to_agent:
                position.transfers.add(prepared.function_call.id)
    return event


class _ModelsCall:
    """A call that a model has made. A refusal, or a stop, becomes its result."""

    def __init__(self, position: AdkPosition, ctx: InvocationContext, prepared: Any) -> None:
        self._position = position
        self._ctx = ctx
        self._prepared = prepared
        self._tool: BaseTool = prepared.tool
        # Whether this call still has to be counted for the tool-loop check. The gate counts the
        # calls that reach it.
        self._counts = True

    async def execute(self, call: PatchedCall) -> Event | None:
        agent, event = self._position.agent, None
        if agent is not None and self._prepared.tool_lookup_error is not None:
            self._counts = False
            event = self._report_failure(agent, self._receivers())
        event = event or await call.proceed(tool_runner=lambda: self._run(call["tool_runner"]))
        if agent is None or event is None or not self._counts or agent.run.stopped:
            return event
        if event.actions.transfer_to_agent or _waits(self._prepared.tool_context):
            return event
        # The call missed the gate: a callback or a human answered it, or ADK found it malformed.
        return self._report_failure(agent, None) or event

    def _receivers(self) -> list[str]:
        sender = self._ctx.agent
        if "transfer_to_agent" in self._prepared.tools_dict and isinstance(sender, BaseAgent):
            return receivers(sender, self._tool.name.removeprefix("transfer_to_"))
        return []

    def _report_failure(self, agent: AgentRun, reachable: list[str] | None) -> Event | None:
        """Report a call that never reaches the gate. Return the guard's refusal, if any."""
        asked, ctx = self._prepared.function_call, self._ctx
        try:
            agent.failed_call(
                self._tool.name, asked.args or {}, receivers=reachable, text=self._position.said
            )
        except Violation as error:
            return Event(
                invocation_id=ctx.invocation_id,
                author=agent.name,
                branch=ctx.branch,
                content=refused(asked, error),
            )
        return None

    async def _run(self, body: Body) -> Any:
        tool, span = self._tool, trace.get_current_span()
        if getattr(tool, "func", None) is transfer_to_agent:
            span.update_name(tool.name)  # the handoff's span shows this step
            return await body()
        if isinstance(tool, _PLUMBING) or (agent := self._position.acting()) is None:
            result = await body()
            self._counts = _is_error(result)
            return result
        self._counts = False
        arguments, context = self._prepared.function_args, self._prepared.tool_context
        try:
            result = await _gate(agent, tool, arguments, context, body, span)
        except Exception as error:
            if (violation := for_the_model(error, agent.run)) is None:
                raise
            # Make sure that the model reads the refusal, and that no other agent takes over.
            context.actions.skip_summarization = context.actions.transfer_to_agent = None
            return refusal(violation)
        if context.actions.transfer_to_agent:
            self._position.context = arguments
        return result


def for_the_model(error: BaseException | None, run: Run) -> Violation | None:
    """Return the correction or stop behind ``error``, to give the model as a tool call's result."""
    violation = violation_in(error)
    if violation is not None and violation.outcome == "corrected":
        return violation
    return None if violation is None else run.stopped


async def _gate(
    agent: AgentRun,
    tool: BaseTool,
    arguments: dict[str, Any],
    context: ToolContext,
    body: Body,
    span: trace.Span | None,
) -> Any:
    try:
        call = await agent.acall_tool(tool.name, arguments, schema=lambda: _schema(tool), span=span)
    except Violation as error:
        if error.outcome != "blocked":
            raise
        return refusal(error)
    line = called(call, tool, arguments)
    try:
        with AdkPosition(line, agent, call).inside():
            result = await body()
        if violation := for_the_model(line.error, agent.run):
            raise violation
    except BaseException as error:
        call.end(error)
        raise
    call.failed |= line.error is not None or _is_error(result)
    call.paused = _waits(context)
    call.end()
    return result


def _is_error(result: Any) -> bool:
    """Whether a tool's result reports an error.

    ADK's tools, MCP's and those that follow ADK's guide return their errors instead of raising.
    """
    if not isinstance(result, dict):
        return False
    flagged = any(result.get(key) for key in ("error", "isError", "is_error"))
    return flagged or str(result.get("status")).lower() == "error"


def _waits(context: ToolContext) -> bool:
    """Whether the call has paused for the user, and will be made again."""
    actions = context.actions
    return bool(actions.requested_tool_confirmations or actions.requested_auth_configs)


def _schema(tool: BaseTool) -> dict[str, Any] | None:
    declaration = tool._get_declaration()  # the only way to a tool's parameters
    if declaration is None:
        return None
    if declaration.parameters is not None:
        return declaration.parameters.model_dump(mode="json", by_alias=True, exclude_none=True)
    return declaration.parameters_json_schema


async def call_task(
    caller: AgentRun, agent: BaseAgent, arguments: dict[str, Any]
) -> tuple[ToolRun, AgentLine]:
    """Gate the call of a task-mode agent."""
    tool = _TaskAgentTool(agent)
    call = await caller.acall_tool(agent.name, arguments, schema=lambda: _schema(tool))
    return call, called(call, tool, arguments)


def gated_node(node: BaseNode, line: AgentLine) -> BaseNode:
    """Gate a Workflow's tool node. No agent calls that tool, so the node is a step of its own."""
    if not isinstance(node, _ToolNode):
        return node
    tool = node.tool

    class GatedNodeTool(wrapt.ObjectProxy):  # type: ignore[type-arg]
        async def run_async(self, *, args: dict[str, Any], tool_context: ToolContext) -> Any:
            def body() -> Awaitable[Any]:
                return tool.run_async(args=args, tool_context=tool_context)

            step = await line.start(node.name, tool_context.branch, None)
            try:
                with line.run.state.ending.calls.running():
                    return await _gate(step, tool, args, tool_context, body, None)
            finally:
                step.end()
                line.finished(step, tool_context.branch)

    return node.model_copy(update={"tool": GatedNodeTool(tool)})
