"""The capability that reports one run's events to its `Watch`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from pydantic_ai import AgentRunResult, DeferredToolRequests, RunContext
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import ModelResponse, ToolCallPart
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.output import OutputContext
from pydantic_ai.tools import ToolDefinition
from pydantic_ai.toolsets import AbstractToolset
from pydantic_graph import End

from hopguard import ToolBlocked, Violation
from hopguard.adapters.pydantic_ai import _tools
from hopguard.adapters.pydantic_ai._model import ReadingModel, check_receivers, hosted_tools
from hopguard.adapters.pydantic_ai._watch import Watch


@dataclass
class Guarding(AbstractCapability[Any]):
    watch: Watch

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    def get_wrapper_model(self, model: Model) -> Model:
        return ReadingModel(model, self.watch.agent)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return _tools.GatedToolset(toolset, self.watch)

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> AgentRunResult[Any]:
        watch = self.watch
        agent = watch.agent = await watch.run.astart_agent(
            watch.target.name or "agent",
            task=watch.task,
            said=watch.said,
            span=_tools.their_span("gen_ai.agent.call.id", ctx.run_id),
        )
        try:
            with agent.inside(), watch.at("block"):
                result: AgentRunResult[Any] = await handler()
        except BaseException as error:
            # A violation is marked on the span where it happened.
            agent.end(None if isinstance(error, Violation) else error)
            raise
        agent.end()
        return result

    async def wrap_node_run(self, ctx: RunContext[Any], *, node: Any, handler: Any) -> Any:
        with self.watch.at("hook"):
            result = await handler(node)
        if isinstance(result, End):
            self.watch.run.check()
            # Those that an output function returns are a delegate's, which has dealt with them.
            if isinstance(result.data.output, DeferredToolRequests) and not result.data.tool_name:
                await self._pause(ctx, result.data.output)
        return result

    async def _pause(self, ctx: RunContext[Any], requests: DeferredToolRequests) -> None:
        # `run_stream` validates no external call, and a hook may defer a call ahead of the gate.
        for call in requests.calls:
            tool = ctx.tool_manager.get_tool_def(call.tool_name) if ctx.tool_manager else None
            await _tools.clear_external(self.watch, call, tool)
        self.watch.pause(ctx.messages)

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        self.watch.run.check()  # ahead of a compaction, which may call a model too
        self.watch.gated.clear()  # some providers use an ID again
        for name in hosted_tools(request_context):
            self.watch.agent.cannot_gate(name)
        return request_context

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        check_receivers(self.watch.agent, request_context, response)
        return response

    async def wrap_tool_validate(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: Any,
        handler: Any,
    ) -> dict[str, Any]:
        validated: dict[str, Any] = await handler(args)
        if tool_def.kind == "external":
            try:
                await _tools.clear_external(self.watch, call, tool_def)
            except ToolBlocked as error:
                raise ToolFailed(str(error)) from error
        return validated

    async def wrap_output_process(
        self, ctx: RunContext[Any], *, output_context: OutputContext, output: Any, handler: Any
    ) -> Any:
        return await _tools.process_output(self.watch, output_context, output, handler)
