"""Follows the agents of one guarded run, through the SDK's hooks and its input filter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from agents import (
    Agent,
    FunctionTool,
    ItemHelpers,
    ModelResponse,
    RunHooks,
)
from agents.lifecycle import RunHooksBase
from agents.run_config import CallModelData, ModelInputData

from hopguard.adapters import AgentRun, Frames, HookPass, Run, ToolRun, user_turns
from hopguard.adapters.formats import OPENAI_RESPONSES
from hopguard.adapters.openai_agents.models import ModelReader, arguments_of, receivers_of
from hopguard.adapters.openai_agents.spec import ADAPTER


class OpenAIFrame(NamedTuple):
    run: Run
    in_tool: bool = False


FRAMES = Frames[OpenAIFrame](ADAPTER)


class OpenAIRunState(RunHooks[Any]):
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
        self._last_input: list[Any] = []
        self._handed_over: HookPass | None = None
        self._reader = ModelReader(their_filter, server_history=server_history)

    def __deepcopy__(self, memo: object) -> OpenAIRunState:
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
        agent = await self.in_control(data.agent)
        if self._handed_over is not None:  # a handoff's input_filter has run since the last call
            self._handed_over.finish(data.model_data.input, may_summarise=True)
        self._handed_over, self._last_input = None, list(data.model_data.input)
        return await self._reader.read(agent, data)

    def _recall(self, first_input: list[Any]) -> None:
        """The first model input is the session's history and then the new turn."""
        turns = user_turns(first_input)
        if len(turns) > len(self.words) and turns[-1] == self.words[-1]:
            self.run.recall(turns[:-1])
            self.words = turns
        self.run.notice(first_input, OPENAI_RESPONSES)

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
        receivers = receivers_of(agent)
        text = "\n".join(filter(None, map(ItemHelpers.extract_last_text, response.output)))
        # Of several handoffs in one turn, the SDK makes the first.
        self._said = text, next((arguments_of(c) for c in calls if c.name in receivers), {})
        offered = {*receivers, *(tool.name for tool in agent.tools)}
        if any(call.name not in offered for call in calls):  # listing MCP tools may be slow
            offered.update(tool.name for tool in await agent.get_all_tools(context))
        (await self.in_control(agent)).after_model(
            [call.name for call in calls], offered=offered, receivers=receivers.values(), text=text
        )

    async def on_handoff(self, context: Any, from_agent: Agent[Any], to_agent: Agent[Any]) -> None:
        sender, (text, arguments) = await self.in_control(from_agent), self._said
        reason = str(arguments.get("reason") or "")
        name = to_agent.name
        sender.hand_off(name, reachable=[name], reason=reason, task=text, context=arguments)
        self._handed_over = sender.before_hooks(self._last_input, OPENAI_RESPONSES)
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
