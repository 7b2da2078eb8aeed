"""What passes between a guarded agent and its model."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestContext, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.native_tools import AbstractNativeTool, MCPServerTool
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage

from hopguard import Violation
from hopguard.adapters import AgentRun, HostedTool
from hopguard.adapters.pydantic_ai.agents import PydanticRunState
from hopguard.adapters.pydantic_ai.prompts import InstructionChange, PromptReader
from hopguard.adapters.pydantic_ai.team import HAND_OFF_PREFIXES, addressee, receivers

# These are native tools in name only: the app's own function tools do the work.
_LOCAL = ("memory", "computer")


@dataclass
class ModelAttempt:
    """The state of one attempt at a model request.

    Durable execution prepares a request on one `ReadingModel` and sends it on another, so the two
    share this object.
    """

    settings: Mapping[str, Any] = field(default_factory=dict)
    read: bool = False
    answered: bool = False  # once this is set, any further model call comes from a hook
    instructions: InstructionChange | None = None


class ReadingModel(WrapperModel):
    """Wraps a model, so that the guard can check and restore what the model is sent.

    It uses `prepare_messages`, which runs after every history processor and compaction, and whose
    result isn't stored. That method can't return instructions, so each method that sends a request
    adds them.
    """

    def __init__(self, wrapped: Model, reader: PromptReader, attempt: ModelAttempt) -> None:
        super().__init__(wrapped)
        self._reader = reader
        self._attempt = attempt

    def prepare_messages(
        self,
        messages: list[ModelMessage],
        model_request_parameters: ModelRequestParameters | None = None,
    ) -> list[ModelMessage]:
        if model_request_parameters is None or self._attempt.answered:
            return super().prepare_messages(messages, model_request_parameters)
        self._attempt.read = False
        return super().prepare_messages(*self._outgoing(messages, model_request_parameters))

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        messages, offered = self._outgoing(messages, model_request_parameters)
        return await super().request(messages, model_settings, offered)

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        messages, offered = self._outgoing(messages, model_request_parameters)
        async with super().request_stream(messages, model_settings, offered, run_context) as stream:
            yield stream

    async def count_tokens(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> RequestUsage:
        offered = self._instructed(model_request_parameters)
        return await super().count_tokens(messages, model_settings, offered)

    async def batch_encode(self, request: Any) -> Any:
        offered = self._instructed(request.model_request_parameters)
        return await super().batch_encode(replace(request, model_request_parameters=offered))

    def _outgoing(
        self, messages: list[ModelMessage], offered: ModelRequestParameters
    ) -> tuple[list[ModelMessage], ModelRequestParameters]:
        """Return the messages and parameters to send, having the guard read them if it hasn't.

        A run that continues a suspended response may skip `prepare_messages`.
        """
        attempt = self._attempt
        if not (attempt.read or attempt.answered):
            tools, settings = _hosted_tools(self.wrapped, offered), attempt.settings
            messages, attempt.instructions = self._reader.read(messages, offered, settings, tools)
            attempt.read = True
        return messages, self._instructed(offered)

    def _instructed(self, offered: ModelRequestParameters) -> ModelRequestParameters:
        attempt = self._attempt
        if attempt.answered or attempt.instructions is None:
            return offered
        return replace(offered, instruction_parts=attempt.instructions.apply(offered))


def settings_of(request: ModelRequestContext) -> dict[str, Any]:
    model = request.model
    while isinstance(model, (WrapperModel, FallbackModel)):
        model = model.wrapped if isinstance(model, WrapperModel) else model.models[0]
    return {**(model.settings or {}), **(request.model_settings or {})}


def _hosted_tools(
    model: Model, offered: ModelRequestParameters
) -> Iterator[HostedTool | Mapping[str, Any]]:
    """Yield the tools that the provider would run. An unsupported one runs locally, or never."""
    for tool in offered.native_tools:
        if _is_local(tool) or not _supports(model, tool):
            continue
        if isinstance(tool, MCPServerTool):
            yield {"type": tool.kind, "server_label": tool.id, "allowed_tools": tool.allowed_tools}
        else:
            yield from map(HostedTool, getattr(tool, "allowed_tools", None) or [tool.kind])


def _is_local(tool: AbstractNativeTool) -> bool:
    if tool.kind == "tool_search":
        return getattr(tool, "strategy", None) == "custom"
    return tool.kind in _LOCAL


def _supports(model: Model, tool: AbstractNativeTool) -> bool:
    try:
        return isinstance(tool, tuple(model.profile.get("supported_native_tools", [type(tool)])))
    except NotImplementedError:  # a model that stands for several has no profile
        while isinstance(model, WrapperModel):
            model = model.wrapped
        return not isinstance(model, FallbackModel) or any(_supports(m, tool) for m in model.models)


def report_tools(agent: AgentRun, request: ModelRequestContext) -> None:
    """Have the guard check the provider's tools before a model request.

    `ReadingModel` isn't enough: a compaction or a continued response skips `prepare_messages`.
    """
    agent.check_tools(_hosted_tools(request.model, request.model_request_parameters))


def report_response(
    state: PydanticRunState, request: ModelRequestContext, response: ModelResponse
) -> None:
    """Report a model's response, and note the guard's refusals of calls to unknown tools."""
    agent, text, calls = state.agent, response.text or "", response.tool_calls
    agent.after_model(text, [call.tool_name for call in calls], response.usage.total_tokens or None)
    offered = request.model_request_parameters
    tools = [tool.name for tool in (*offered.function_tools, *offered.output_tools)]
    state.receivers, state.refused = receivers(tools, agent.run.guard), {}
    for call in (call for call in calls if call.tool_name not in tools):
        # If a real tool has the same name after its prefix, the model only got the prefix wrong.
        # That is not a hand-off to an unknown agent, even if the real tool leads to no agent.
        is_near = addressee(call.tool_name) in map(addressee, tools)
        try:
            agent.failed_call(
                call.tool_name,
                call.args or {},
                receivers=state.receivers,
                text=text,
                prefixes=() if is_near else HAND_OFF_PREFIXES,
            )
        except Violation as error:
            state.refused[call.tool_call_id, call.tool_name] = error
