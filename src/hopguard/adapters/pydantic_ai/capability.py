"""The capabilities that report one run's events to its `PydanticRunState`."""

from __future__ import annotations

from dataclasses import dataclass, field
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
from hopguard.adapters import PatchedCall
from hopguard.adapters.pydantic_ai import tools
from hopguard.adapters.pydantic_ai.agents import GuardFrames, PydanticRunState
from hopguard.adapters.pydantic_ai.models import (
    ModelAttempt,
    ReadingModel,
    report_response,
    report_tools,
    settings_of,
)
from hopguard.adapters.pydantic_ai.prompts import PromptReader


@dataclass
class ShowingCapability(AbstractCapability[Any]):
    """Opens the `HookWindow` ahead of each kind of hook. A `GuardCapability` closes it."""

    states: list[PydanticRunState]

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost", wraps=[AbstractCapability])

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: Any
    ) -> Any:
        try:
            return await handler(await self.before_model_request(ctx, request_context))
        finally:
            self.states[0].window.close(request_context)

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        agents = [state.agent for state in self.states]
        self.states[0].window.open(agents, request_context, ctx.messages)
        return request_context

    prepare_model_request = before_model_request


def after_each_hook(call: PatchedCall, frames: GuardFrames) -> Any:
    """Keep what a history processor was shown out of the history, before another hook reads it."""
    for frame in frames.values():
        frame.state.window.clean_history()
    return call.proceed()


@dataclass
class GuardCapability(AbstractCapability[Any]):
    state: PydanticRunState
    attempt: ModelAttempt = field(default_factory=ModelAttempt)

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    def get_wrapper_model(self, model: Model) -> Model:
        return ReadingModel(model, self.state.reader, self.attempt)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return tools.GatedToolset(toolset, self.state)

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> AgentRunResult[Any]:
        state = self.state
        agent = state.agent = await state.run.astart_agent(
            state.target.name or "agent",
            task=state.task,
            said=state.said,
            span=tools.their_span("gen_ai.agent.call.id", ctx.run_id),
        )
        state.reader = PromptReader(agent)
        try:
            with agent.inside(), state.at("block"):
                result: AgentRunResult[Any] = await handler()
        except BaseException as error:
            # A violation is marked on the span where it happened.
            agent.end(None if isinstance(error, Violation) else error)
            raise
        agent.end()
        return result

    async def wrap_node_run(self, ctx: RunContext[Any], *, node: Any, handler: Any) -> Any:
        with self.state.at("hook"):
            result = await handler(node)
        if isinstance(result, End):
            self.state.run.check()
            # Those that an output function returns are a delegate's, which has dealt with them.
            if isinstance(result.data.output, DeferredToolRequests) and not result.data.tool_name:
                await self._pause(ctx, result.data.output)
        return result

    async def _pause(self, ctx: RunContext[Any], requests: DeferredToolRequests) -> None:
        # `run_stream` validates no external call, and a hook may defer a call ahead of the gate.
        for call in requests.calls:
            tool = ctx.tool_manager.get_tool_def(call.tool_name) if ctx.tool_manager else None
            await tools.clear_external(self.state, call, tool)
        self.state.pause(ctx.messages)

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: Any
    ) -> Any:
        try:
            return await handler(request_context)
        finally:
            self.state.window.close(request_context)  # a hook may have raised

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        self.state.window.close(request_context)
        return request_context

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        self.state.window.close(request_context)
        self.attempt = ModelAttempt(settings_of(request_context))
        self.state.gated.clear()  # some providers use an ID again
        report_tools(self.state.agent, request_context)
        return request_context

    # Before 2.64 a request has one attempt, and this is the last hook ahead of it.
    if not hasattr(AbstractCapability, "prepare_model_request"):
        before_model_request = prepare_model_request

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        self.attempt.answered, self.attempt = True, ModelAttempt(self.attempt.settings)
        report_response(self.state.agent, request_context, response)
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
                await tools.clear_external(self.state, call, tool_def)
            except ToolBlocked as error:
                raise ToolFailed(str(error)) from error
        return validated

    async def wrap_output_process(
        self, ctx: RunContext[Any], *, output_context: OutputContext, output: Any, handler: Any
    ) -> Any:
        return await tools.process_output(self.state, output_context, output, handler)
