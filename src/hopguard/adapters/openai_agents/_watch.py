"""The hooks and the input filter of one guarded run."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable
from typing import Any

from agents import (
    Agent,
    CodeInterpreterTool,
    FileSearchTool,
    FunctionTool,
    Handoff,
    HostedMCPTool,
    ImageGenerationTool,
    ItemHelpers,
    ModelResponse,
    RunHooks,
    UserError,
    WebSearchTool,
)
from agents.lifecycle import RunHooksBase
from agents.run_config import CallModelData, ModelInputData

from hopguard.adapters import AgentRun, Run, ToolRun, hosted_tool_names, user_turns

_TRANSFER = "transfer_to_"
_HOSTED = (WebSearchTool, FileSearchTool, CodeInterpreterTool, ImageGenerationTool)


class Watch(RunHooks[Any]):
    """Reports each event to the run, and then to the app's own hooks."""

    def __init__(
        self,
        run: Run,
        words: list[str],
        their_hooks: Any,
        their_filter: Callable[[CallModelData[Any]], Any] | None,
        server_history: bool,
    ) -> None:
        if not (their_hooks is None or isinstance(their_hooks, RunHooksBase)):
            raise TypeError(f"`hooks` must be RunHooks, not {type(their_hooks).__name__}.")
        self.run = run
        self.words = words
        self.their_filter = their_filter
        self._theirs: RunHooksBase[Any, Any] = their_hooks or RunHooks()
        self._agent: AgentRun | None = None
        self._said: tuple[str, dict[str, Any]] = "", {}
        self._local_calls: list[tuple[Any, ToolRun]] = []
        self._has_read = False
        # With history kept at the provider, a model call's input is only what is new.
        self._on_server: list[Any] | None = [] if server_history else None

    def __deepcopy__(self, memo: object) -> Watch:
        return self

    async def in_control(self, agent: Agent[Any]) -> AgentRun:
        """A resumed run may call a tool before it announces its agent."""
        if self._agent is None:
            text = self.words[-1]
            self._agent = await self.run.astart_agent(agent.name, task=text, said=self.words)
        return self._agent

    async def __call__(self, data: CallModelData[Any]) -> ModelInputData:
        """The ``call_model_input_filter``. What it returns reaches the model, and no session."""
        if not self._has_read:
            self._has_read = True
            self._recall(data.model_data.input)
        agent, given = await self.in_control(data.agent), data.model_data
        for name in _hosted_tools(data.agent):
            agent.cannot_gate(name)
        if self.their_filter is not None:
            filtered = self.their_filter(data)
            given = await filtered if inspect.isawaitable(filtered) else filtered
            if not isinstance(given, ModelInputData):
                raise UserError("Your call_model_input_filter must return a ModelInputData.")
        if self._on_server is not None:
            return self._read_with_server_history(agent, given, self._on_server)
        seen = agent.read(given.input, instructions=given.instructions or "")
        return given if seen is given.input else ModelInputData(seen, given.instructions)

    def _recall(self, first_input: list[Any]) -> None:
        """The first model input is the session's history and then the new turn."""
        turns = user_turns(first_input)
        if len(turns) > len(self.words) and turns[-1] == self.words[-1]:
            self.run.recall(turns[:-1])
            self.words = turns

    def _read_with_server_history(
        self, agent: AgentRun, given: ModelInputData, sent: list[Any]
    ) -> ModelInputData:
        sent += given.input
        known = set(map(id, sent))
        seen = agent.read(list(sent), instructions=given.instructions or "")
        added = [item for item in seen if id(item) not in known]
        if not added:
            return given
        # The provider stores all input, but not instructions, so the constraints go there.
        request = agent.package
        words = [item for item in added if item["content"] in (*request.earlier, request.request)]
        rules = [item["content"] for item in added if item not in words]
        sent += words
        instructions = "\n\n".join(filter(None, [given.instructions, *rules]))
        return ModelInputData([*given.input, *words], instructions or None)

    async def on_agent_start(self, context: Any, agent: Agent[Any]) -> None:
        await self.in_control(agent)
        await self._theirs.on_agent_start(context, agent)

    async def on_agent_end(self, context: Any, agent: Agent[Any], output: Any) -> None:
        self.run.check()
        await self._theirs.on_agent_end(context, agent, output)
        (await self.in_control(agent)).end()

    async def on_llm_start(
        self, context: Any, agent: Agent[Any], system_prompt: str | None, input_items: list[Any]
    ) -> None:
        await self._theirs.on_llm_start(context, agent, system_prompt, input_items)

    async def on_llm_end(self, context: Any, agent: Agent[Any], response: ModelResponse) -> None:
        await self._theirs.on_llm_end(context, agent, response)
        calls = [item for item in response.output if item.type == "function_call"]
        if not calls:
            return
        receivers = _receivers(agent)
        text = "\n".join(filter(None, map(ItemHelpers.extract_last_text, response.output)))
        # Of several handoffs in one turn, the SDK makes the first.
        self._said = text, next((_arguments(c) for c in calls if c.name in receivers), {})
        for call in calls:
            name = call.name.removeprefix(_TRANSFER)
            if name == call.name or call.name in receivers or name in receivers.values():
                continue
            if all(tool.name != call.name for tool in await agent.get_all_tools(context)):
                sender = await self.in_control(agent)
                sender.hand_off(name, reachable=list(receivers.values()), reason=text)

    async def on_handoff(self, context: Any, from_agent: Agent[Any], to_agent: Agent[Any]) -> None:
        sender, (text, arguments) = await self.in_control(from_agent), self._said
        reason = str(arguments.get("reason") or "")
        name = to_agent.name
        sender.hand_off(name, reachable=[name], reason=reason, task=text, context=arguments)
        self._agent = await self.run.astart_agent(name, after=sender)
        await self._theirs.on_handoff(context, from_agent, to_agent)

    async def on_tool_start(self, context: Any, agent: Agent[Any], tool: Any) -> None:
        if not isinstance(tool, FunctionTool):  # shell, computer, patch and custom tools
            caller = await self.in_control(agent)
            call = await caller.acall_tool(tool.name, getattr(context, "tool_arguments", None))
            self._local_calls.append((tool, call))
        await self._theirs.on_tool_start(context, agent, tool)

    async def on_tool_end(self, context: Any, agent: Agent[Any], tool: Any, result: Any) -> None:
        index = next((i for i, (known, _) in enumerate(self._local_calls) if known is tool), None)
        if index is not None:
            self._local_calls.pop(index)[1].end()
        await self._theirs.on_tool_end(context, agent, tool, result)


def _receivers(agent: Agent[Any]) -> dict[str, str]:
    """Map each handoff tool's name to its agent's."""
    return dict(
        (item.tool_name, item.agent_name)
        if isinstance(item, Handoff)
        else (Handoff.default_tool_name(item), item.name)
        for item in agent.handoffs
    )


def _arguments(call: Any) -> dict[str, Any]:
    try:
        parsed = json.loads(call.arguments or "{}")
    except ValueError:
        return {}
    return parsed if isinstance(parsed, dict) else {}


def _hosted_tools(agent: Agent[Any]) -> list[str]:
    names: list[str] = []
    for tool in agent.tools:
        if isinstance(tool, HostedMCPTool):
            names += hosted_tool_names({**tool.tool_config, "name": tool.name})
        elif isinstance(tool, _HOSTED):
            names.append(tool.name)
    return names
