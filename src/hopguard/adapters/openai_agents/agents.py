"""Follows the agents of one guarded run, through the SDK's hooks and its input filter."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from agents import Agent, FunctionTool, Handoff, ItemHelpers, ModelResponse, RunConfig, RunHooks
from agents.lifecycle import RunHooksBase
from agents.run_config import CallModelData, ModelInputData

from hopguard import Violation
from hopguard.adapters import AgentRun, Frames, HookPass, Run, ToolRun, result_for, user_turns
from hopguard.adapters.formats import OPENAI_RESPONSES
from hopguard.adapters.openai_agents.models import ModelReader, arguments_of, receivers_of
from hopguard.adapters.openai_agents.spec import ADAPTER
from hopguard.adapters.openai_agents.unknown_tools import UnknownTools


@dataclasses.dataclass
class BuiltInCall:
    """A call of a tool that isn't a function. The SDK's hooks get the tool, but not the call."""

    arguments: str | None
    cleared: ToolRun | None = None


class OpenAIFrame(NamedTuple):
    state: OpenAIRunState
    in_tool: bool = False
    built_in: BuiltInCall | None = None


FRAMES = Frames[OpenAIFrame](ADAPTER)


class OpenAIRunState(RunHooks[Any]):
    """Reports each event to the run, and then to the app's own hooks."""

    def __init__(
        self,
        run: Run,
        words: list[str],
        their_hooks: Any,
        their_config: RunConfig,
        server_history: bool,
    ) -> None:
        if not (their_hooks is None or isinstance(their_hooks, RunHooksBase)):
            raise TypeError(f"`hooks` must be RunHooks, not {type(their_hooks).__name__}.")
        self.run = run
        self.words = words
        their_filter: Any = their_config.call_model_input_filter
        # An agent that is used as a tool inherits its caller's filter.
        if isinstance(their_filter, OpenAIRunState):
            their_filter = their_filter.their_filter
        self.their_filter: Any = their_filter
        self.answer: str | None = None
        self.corrected = False  # a tool call of this turn was refused, and the model must hear why
        self._answering: asyncio.Task[Any] | None = None
        self.awaits_model = False
        self._unknown = UnknownTools(their_config.tool_error_formatter)
        self.config = dataclasses.replace(
            their_config, call_model_input_filter=self, tool_error_formatter=self._unknown
        )
        self._checked: str | None = None
        self._theirs: RunHooksBase[Any, Any] = their_hooks or RunHooks()
        self._agent: AgentRun | None = None
        self._said: tuple[str, dict[str, Any]] = "", {}
        self._has_read = False
        self._last_input: list[Any] = []
        self._handed_over: HookPass | None = None
        self._reader = ModelReader(their_filter, server_history=server_history)

    def __deepcopy__(self, memo: object) -> OpenAIRunState:
        return self

    async def in_control(self, agent: Agent[Any]) -> AgentRun:
        """Return the current agent's run, starting ``agent`` if none has started yet.

        A resumed run may call a tool before the SDK announces its agent.
        """
        if self._agent is None:
            text = self.words[-1]
            self.run.can_answer(agent.output_type in (None, str))
            self._agent = await self.run.astart_agent(agent.name, task=text, said=self.words)
        return self._agent

    def take_answer(self, error: BaseException | None = None) -> bool:
        """Say whether the run has been stopped, and is to end with the guard's last answer."""
        self.answer, self._answering = self.run.last_answer(error), asyncio.current_task()
        return self.answer is not None

    def answer_here(self) -> str | None:
        """Return the last answer, but only in the task that took it.

        A guardrail's own run is in another task, and must still call its real model.
        """
        return self.answer if self._answering is asyncio.current_task() else None

    async def __call__(self, data: CallModelData[Any]) -> ModelInputData:
        """The ``call_model_input_filter``. Its result goes to the model, but not to a session."""
        self.corrected, self._checked = False, None
        try:
            return data.model_data if self.take_answer() else await self._read(data)
        except Violation as error:
            if not self.take_answer(error):
                raise
            return data.model_data

    async def _read(self, data: CallModelData[Any]) -> ModelInputData:
        if not self._has_read:
            self._has_read = True
            self._recall(data.model_data.input)
        agent = await self.in_control(data.agent)
        if self._handed_over is not None:  # a handoff's input_filter has run since the last call
            self._handed_over.finish(data.model_data.input, may_summarise=True)
        self._handed_over, self._last_input = None, list(data.model_data.input)
        seen = await self._reader.read(agent, data)
        self.awaits_model = True
        return seen

    def _recall(self, first_input: list[Any]) -> None:
        """Find the user's earlier turns in the first model input, which includes the session's."""
        turns = user_turns(first_input)
        if len(turns) > len(self.words) and turns[-1] == self.words[-1]:
            self.run.recall(turns[:-1])
            self.words = turns
        self.run.notice(first_input, OPENAI_RESPONSES)

    async def on_agent_start(self, context: Any, agent: Agent[Any]) -> None:
        try:
            await self.in_control(agent)
        except Violation as error:
            if not self.take_answer(error):
                raise
        await self._theirs.on_agent_start(context, agent)

    async def on_agent_end(self, context: Any, agent: Agent[Any], output: Any) -> None:
        if self.answer is None:
            self.run.check()
        await self._theirs.on_agent_end(context, agent, output)
        if self._agent is not None:
            self._agent.end()

    async def on_llm_start(
        self, context: Any, agent: Agent[Any], system_prompt: str | None, input_items: list[Any]
    ) -> None:
        await self._theirs.on_llm_start(context, agent, system_prompt, input_items)

    async def on_llm_end(self, context: Any, agent: Agent[Any], response: ModelResponse) -> None:
        await self._theirs.on_llm_end(context, agent, response)

    def responded(
        self, response: ModelResponse, handoffs: Sequence[Handoff], unknown: Sequence[Any]
    ) -> bool:
        """Report a model's response. Return whether the guard refused every ``unknown`` call."""
        assert self._agent is not None
        self.awaits_model, self._unknown.refused = False, {}
        calls = [item for item in response.output if item.type == "function_call"]
        text = "\n".join(filter(None, map(ItemHelpers.extract_last_text, response.output)))
        tokens = response.usage.total_tokens or None
        self._agent.after_model(text, [call.name for call in calls], tokens)
        receivers = {handoff.tool_name: handoff.agent_name for handoff in handoffs}
        # If the model asks for several handoffs in one turn, the SDK makes the first.
        self._said = text, next((arguments_of(c) for c in calls if c.name in receivers), {})
        for call in unknown:
            try:
                self._agent.failed_call(
                    call.name, call.arguments, receivers=receivers.values(), text=text
                )
            except Violation as error:
                self._unknown.refused[call.call_id], self.corrected = result_for(error), True
        return all(call.call_id in self._unknown.refused for call in unknown)

    async def check_handoff(self, sender: Agent[Any], receiver: str) -> None:
        text, arguments = self._said
        reachable = {receiver: None} | dict.fromkeys(receivers_of(sender).values())
        (await self.in_control(sender)).hand_off(
            receiver,
            reachable=reachable,
            reason=str(arguments.get("reason") or ""),
            task=text,
            context=arguments,
            picked=True,
        )
        self._checked = receiver

    async def on_handoff(self, context: Any, from_agent: Agent[Any], to_agent: Agent[Any]) -> None:
        if self._checked is None:
            await self.check_handoff(from_agent, to_agent.name)
        sender, self._checked = await self.in_control(from_agent), None
        self._handed_over = sender.before_hooks(self._last_input, OPENAI_RESPONSES)
        self._agent = await self.run.astart_agent(to_agent.name, after=sender)
        self.run.can_answer(to_agent.output_type in (None, str))
        await self._theirs.on_handoff(context, from_agent, to_agent)

    async def on_tool_start(self, context: Any, agent: Agent[Any], tool: Any) -> None:
        if not isinstance(tool, FunctionTool):  # shell, computer, patch and custom tools
            caller, frame = await self.in_control(agent), FRAMES.get()
            call = (frame and frame.built_in) or BuiltInCall(None)
            arguments = getattr(context, "tool_arguments", call.arguments)
            call.cleared = await caller.acall_tool(tool.name, arguments)
        await self._theirs.on_tool_start(context, agent, tool)

    async def on_tool_end(self, context: Any, agent: Agent[Any], tool: Any, result: Any) -> None:
        await self._theirs.on_tool_end(context, agent, tool, result)
