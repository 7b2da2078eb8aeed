"""What passes between a guarded agent and its model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestContext, ModelRequestParameters
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.native_tools import AbstractNativeTool, MCPServerTool

from hopguard.adapters import AgentRun, HostedTool
from hopguard.adapters.pydantic_ai.messages import read
from hopguard.adapters.pydantic_ai.team import HAND_OFF_PREFIXES, addressee, receivers

# Native in name only: the app's own function tools do the work.
_LOCAL = ("memory", "computer")


class ReadingModel(WrapperModel):
    """`prepare_messages` comes after every history processor and compaction, and isn't stored."""

    def __init__(self, wrapped: Model, agent: AgentRun) -> None:
        super().__init__(wrapped)
        self._agent = agent

    def prepare_messages(
        self,
        messages: list[ModelMessage],
        model_request_parameters: ModelRequestParameters | None = None,
    ) -> list[ModelMessage]:
        offered = model_request_parameters or ModelRequestParameters()
        instructions = "\n".join(part.content for part in offered.instruction_parts or ())
        seen = read(self._agent, messages, instructions, _hosted_tools(self.wrapped, offered))
        return super().prepare_messages(seen, model_request_parameters)


def _hosted_tools(
    model: Model, offered: ModelRequestParameters
) -> Iterator[HostedTool | Mapping[str, Any]]:
    """Yield the tools that the provider would run. One it lacks runs locally, or not at all."""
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
    """A compaction, or a response that is continued, calls a model without `prepare_messages`."""
    agent.check_tools(_hosted_tools(request.model, request.model_request_parameters))


def report_response(agent: AgentRun, request: ModelRequestContext, response: ModelResponse) -> None:
    offered = request.model_request_parameters
    tools = [tool.name for tool in (*offered.function_tools, *offered.output_tools)]
    # A model may get only the prefix wrong, also of a tool that leads to no agent.
    addressees = set(map(addressee, tools))
    agent.after_model(
        [c.tool_name for c in response.tool_calls if addressee(c.tool_name) not in addressees],
        offered=tools,
        receivers=receivers(tools, agent.run.guard),
        text=response.text or "",
        prefixes=HAND_OFF_PREFIXES,
    )
