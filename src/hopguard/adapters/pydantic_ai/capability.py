"""The capabilities that report one run's events to its `PydanticRunState`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError
from pydantic_ai import (
    AgentRunResult,
    CallToolsNode,
    DeferredToolRequests,
    ModelRequestNode,
    ModelRetry,
    RunContext,
)
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.messages import ModelResponse, ToolCallPart
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.output import OutputContext
from pydantic_ai.tools import ToolDefinition
from pydantic_ai.toolsets import AbstractToolset
from pydantic_graph import End

from hopguard import ToolBlocked, Violation
from hopguard.adapters import PatchedCall
from hopguard.adapters.pydantic_ai import deferred, tools
from hopguard.adapters.pydantic_ai.agents import GuardFrames, PydanticRunState
from hopguard.adapters.pydantic_ai.models import (
    ModelAttempt,
    ReadingModel,
    report_response,
    report_tools,
    settings_of,
)


@dataclass
class OutermostCapability(AbstractCapability[Any]):
    """Runs before the app's hooks, once for all of the run's guards.

    It opens the `HookWindow`, which a `GuardCapability` closes. It also gives the last answer, so
    that none of the app's hooks or validators process that answer.
    """

    states: list[PydanticRunState]

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost", wraps=[AbstractCapability])

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: Any
    ) -> Any:
        ending = self.states[0].ending
        try:
            ending.check()
            return await handler(await self.before_model_request(ctx, request_context))
        except Violation as error:
            if not ending.take_answer(error):
                raise
            return ending.response()
        finally:
            self.states[0].window.close(request_context)

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        agents = [state.agent for state in self.states]
        self.states[0].window.open(agents, request_context, ctx.messages)
        return request_context

    prepare_model_request = before_model_request

    async def wrap_output_process(
        self, ctx: RunContext[Any], *, output_context: OutputContext, output: Any, handler: Any
    ) -> Any:
        ending = self.states[0].ending
        if ending.answer is not None and output_context.tool_call is None:
            return ending.answer
        try:
            return await handler(output)
        except Violation as error:
            # A response isn't in the history while the app reads its output from a stream. No
            # model call follows that, so no model can be told of a refusal.
            is_streamed = not isinstance(ctx.messages[-1], ModelResponse)
            if output_context.tool_call is not None and not is_streamed:
                raise  # it becomes the result of that call
            is_last_chance = is_streamed and not ctx.partial_output
            if error.outcome == "corrected" and not is_last_chance:
                raise ModelRetry(str(error)) from error
            if not ending.take_answer(error):
                raise
            ending.delivered = is_streamed
            return ending.answer


def after_each_hook(call: PatchedCall, frames: GuardFrames) -> Any:
    """Remove the turns that the guard added from the history, before the next hook reads it."""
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
        state.run_id = ctx.run_id
        try:
            state.ending.check()  # another of the run's guards may have refused the agent
            await state.start(tools.their_span("gen_ai.agent.call.id", ctx.run_id))
        except Violation as error:
            if not state.ending.take_answer(error):
                raise
            with state.at("block"):
                answered: AgentRunResult[Any] = await handler()
            return answered
        agent = state.agent
        if state.results is not None:
            deferred.report_resumed(state, ctx.messages, state.results)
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
        state, ending = self.state, self.state.ending
        with state.at("hook"):
            result = await handler(node)
        if isinstance(result, ModelRequestNode):
            deferred.report_handled(state, result.request)
            ending.take_answer()
        elif isinstance(result, End) and not ending.delivered:
            try:
                ending.check()
                # Deferred requests that an output function returns come from a delegate, which has
                # already dealt with them.
                if (
                    isinstance(result.data.output, DeferredToolRequests)
                    and not result.data.tool_name
                ):
                    await self._pause(ctx, result.data.output)
            except Violation as error:
                # After any other node, `run_stream` has already given the app its output.
                if not (isinstance(node, CallToolsNode) and ending.take_answer(error)):
                    raise
                return ending.one_more_step(ctx.messages)
        return result

    async def _pause(self, ctx: RunContext[Any], requests: DeferredToolRequests) -> None:
        # Gate the external calls that haven't been gated yet. `run_stream` doesn't validate
        # external calls, and a hook may defer a call before it reaches the gate.
        for call in requests.calls:
            tool = ctx.tool_manager.get_tool_def(call.tool_name) if ctx.tool_manager else None
            await deferred.clear_external(self.state, call, tool)
        self.state.pause(ctx.messages, requests)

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
        self.state.gated.clear()  # some providers reuse call IDs
        report_tools(self.state.agent, request_context)
        return request_context

    # Before Pydantic AI 2.64, a request has one attempt, and `before_model_request` is the last
    # hook before it.
    if not hasattr(AbstractCapability, "prepare_model_request"):
        before_model_request = prepare_model_request

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        self.attempt.answered, self.attempt = True, ModelAttempt(self.attempt.settings)
        report_response(self.state, request_context, response)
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
        state = self.state
        with tools.refusal_as_result(state):
            # Without this check, a call that needs approval would pause a stopped run.
            state.ending.check()
            try:
                validated: dict[str, Any] = await handler(args)
            except (ValidationError, ModelRetry):
                state.agent.failed_call(call.tool_name, call.args or {})
                raise
            if tool_def.kind == "external":
                await deferred.clear_external(state, call, tool_def)
        return validated

    async def wrap_output_process(
        self, ctx: RunContext[Any], *, output_context: OutputContext, output: Any, handler: Any
    ) -> Any:
        try:
            return await tools.process_output(
                self.state, output_context, output, handler, partial=ctx.partial_output
            )
        except ToolBlocked as error:
            raise ModelRetry(str(error)) from error
