"""What passes between a guarded agent and its model."""

from __future__ import annotations

from collections.abc import Iterator

from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestContext, ModelRequestParameters
from pydantic_ai.models.wrapper import WrapperModel

from hopguard.adapters import AgentRun
from hopguard.adapters.pydantic_ai._messages import read
from hopguard.adapters.pydantic_ai._team import addressee, receivers

# Native in name only: the app's own function tools do the work, or nothing is done but a look-up.
_NOT_HOSTED = ("memory", "computer", "tool_search")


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
        parts = model_request_parameters and model_request_parameters.instruction_parts
        seen = read(self._agent, messages, "\n".join(part.content for part in parts or ()))
        return super().prepare_messages(seen, model_request_parameters)


def hosted_tools(request: ModelRequestContext) -> Iterator[str]:
    """Name the tools that the provider would run. One that it lacks runs locally, or not at all."""
    for tool in request.model_request_parameters.native_tools:
        supported = request.model.profile.get("supported_native_tools", [type(tool)])
        if tool.kind not in _NOT_HOSTED and isinstance(tool, tuple(supported)):
            yield from getattr(tool, "allowed_tools", None) or [tool.kind]


def check_receivers(agent: AgentRun, request: ModelRequestContext, response: ModelResponse) -> None:
    """Report a call that is named like the agent's hand-offs, but for an agent that it lacks."""
    offered = request.model_request_parameters
    tools = [tool.name for tool in (*offered.function_tools, *offered.output_tools)]
    for call in response.tool_calls:
        name = addressee(call.tool_name)
        if name is None or name in map(addressee, tools):
            continue
        if reachable := receivers(tools, agent.run.guard):
            agent.hand_off(name, reachable=reachable, reason=response.text or "")
