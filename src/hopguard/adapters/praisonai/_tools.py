"""The gate on tools, and the handoffs that a model asks for.

It stands after PraisonAI's hooks, approvals and guardrails, since each of those can rewrite a
call's arguments. No public hook does.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from praisonaiagents.agent.agent import Agent
from praisonaiagents.tools import tool_proxy

from hopguard import ToolBlocked
from hopguard.adapters import AgentRun, ToolRun
from hopguard.adapters.praisonai import _marks
from hopguard.adapters.praisonai._entries import Kwargs, Method, as_turn, guard_for
from hopguard.adapters.praisonai._lookup import TRANSFER, Target
from hopguard.adapters.praisonai._turns import HERE, Frame, Halt, Turn, turn_of


class ToolFailed(Exception):
    """For the span of a call whose exception PraisonAI has turned into a result."""


class _Checked(dict[str, Any]):
    """Arguments that have already been past the guardrails and the gate."""


class _Call(Frame):
    """One attempt to run a tool. ``result`` is what the framework gets back."""

    def __init__(self, turn: Turn, tools: Any = None) -> None:
        super().__init__(turn.run)
        self.turn = turn
        self.tools = tools
        self.judged = False
        self.result: Any = None
        self._blocks = ExitStack()
        self._tool: ToolRun | None = None
        self._receiver: Turn | None = None

    def turn_of(self, agent: Any) -> Turn | None:
        return self.turn.turn_of(agent)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Nothing of ours is raised here, where it would leave a call without its result."""
        error: BaseException | None = None
        try:
            with self.here(), self._blocks:
                yield
        except Halt as halt:
            self.turn.failure = halt.error
        except BaseException as raised:
            error = raised
            raise
        finally:
            try:
                self.turn.check()
            except Exception as stop:
                self.result = _refusal(stop)
            else:
                if isinstance(self.result, dict) and self.result.get("error"):
                    error = ToolFailed(self.result["error"])
            self._end(error)

    def admit(self, name: str, arguments: Any, *, runs_here: bool) -> Any:
        """Return a refusal, or else put the rest of the attempt inside the tool or the receiver."""
        try:
            target = self._find(name)
            if target.is_tool:
                given = target.cast(arguments) if runs_here else arguments
                self._enter(self.turn.running.call_tool(target.name, given, schema=target.schema))
            if runs_here and target.handoff:
                self._receive(target, self.run.start_agent(**self._how(target, arguments)))
        except Exception as error:
            return self._refuse(error)
        return None

    async def admit_async(self, name: str, arguments: Any) -> Any:
        try:
            target, running = self._find(name), self.turn.running
            if target.is_tool:
                self._enter(await running.acall_tool(target.name, arguments, schema=target.schema))
            if target.handoff:
                self._receive(target, await self.run.astart_agent(**self._how(target, arguments)))
        except Exception as error:
            return self._refuse(error)
        return None

    def _find(self, name: str) -> Target:
        self.turn.check()
        target = Target(self.turn.agent, name, self.tools)
        if target.handoff:
            _marks.check(target.handoff.agent, self.run.guard)
        elif not target.is_tool:
            self.turn.running.hand_off(name.removeprefix(TRANSFER), reachable=target.receivers())
        return target

    def _how(self, target: Target, arguments: Any) -> Kwargs:
        """The receiver starts now, so that an attempt that the framework refuses counts too."""
        return {
            "name": target.handoff.agent.name,
            "under": self._tool or self.turn.running,
            "task": str(arguments.get("task") or ""),
            "said": dict(arguments),
        }

    def _enter(self, tool: ToolRun) -> None:
        self._tool = tool
        self._blocks.enter_context(tool.inside())

    def _receive(self, target: Target, running: AgentRun) -> None:
        self._receiver = Turn(target.handoff.agent, running, entry=False)
        self._blocks.enter_context(self._receiver.inside())

    def _refuse(self, error: Exception) -> dict[str, Any]:
        if not isinstance(error, ToolBlocked):
            self.turn.failure = error
        return _refusal(error)

    def _end(self, error: BaseException | None) -> None:
        if (receiver := self._receiver) is not None:
            # Asking again after a failure is no repeat, but after a refusal it is.
            receiver.running.end(error if receiver.prompt else None)
        if self._tool is not None:
            self._tool.end(error)


def _refusal(error: Exception) -> dict[str, Any]:
    """PraisonAI neither retries a result like this nor holds it against the tool."""
    return {"error": str(error), "permission_denied": True}


def _unjudged(agent: Any) -> _Call | None:
    here = HERE.get()
    if not isinstance(here, _Call) or here.judged or here.turn.agent is not agent:
        return None
    return here


def _execute(method: Method, agent: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _attempt(agent, functools.partial(method, agent, *args, **kwargs))


def _attempt(agent: Any, body: Callable[[], Any]) -> Any:
    if guard_for(agent) is None:
        return body()
    if (turn := turn_of(agent)) is None:  # the app itself called `execute_tool`
        return as_turn(agent, "", _attempt, lambda: _attempt(agent, body))
    call = _Call(turn)
    with call.running():
        call.result = body()
    return call.result


async def _execute_async(method: Method, agent: Any, /, *args: Any, **kwargs: Any) -> Any:
    if guard_for(agent) is None:
        return await method(agent, *args, **kwargs)
    if (turn := turn_of(agent)) is None:
        again = functools.partial(_execute_async, method, agent, *args, **kwargs)
        return await as_turn(agent, "", method, again)
    call = _Call(turn, args[3] if len(args) > 3 else kwargs.get("tools_override"))
    with call.running():
        call.result = await method(agent, *args, **kwargs)
    return call.result


def _guardrails(method: Method, agent: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The last check before a tool runs. It returns a refusal, or ``(None, arguments)``."""
    check = functools.partial(method, agent, *args, **kwargs)
    if guard_for(agent) is None:
        return check()
    name, arguments = args[:2]
    if isinstance(arguments, _Checked):
        return None, dict(arguments)
    if _unjudged(agent) is not None:
        return _judge(agent, name, check, runs_here=True)
    # Code that the model wrote asks, and then calls the tool by itself. In a clone it asks the
    # agent that was cloned.
    caller = here.turn.agent if isinstance(here := HERE.get(), _Call) else agent
    return _attempt(caller, lambda: _judge(caller, name, check, runs_here=False))


def _judge(agent: Any, name: str, check: Callable[[], Any], *, runs_here: bool) -> Any:
    call = _unjudged(agent)
    assert call is not None
    call.judged = True
    verdict = check()
    if isinstance(verdict, dict):
        return verdict
    return call.admit(name, verdict[1], runs_here=runs_here) or verdict


async def _approval_async(method: Method, agent: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The async path runs the guardrails next, in a thread, whose context never reaches the tool.

    So they are run from here, ahead of the gate, and skipped there.
    """
    verdict, call = await method(agent, *args, **kwargs), _unjudged(agent)
    if call is None or isinstance(verdict, dict):
        return verdict
    call.judged = True
    check = agent._check_tool_policy_and_guardrails.__wrapped__
    verdict = await asyncio.to_thread(check, agent, args[0], verdict[1], call.tools)
    if isinstance(verdict, dict):
        return verdict
    return await call.admit_async(args[0], verdict[1]) or (None, _Checked(verdict[1]))


def _bridge(function: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Calls from the model's code in a subprocess are served by a bare thread."""
    call = inspect.signature(function).bind(*args, **kwargs)
    if HERE.get() and (ask := call.arguments.get("policy_hook")):
        call.arguments["policy_hook"] = functools.partial(contextvars.copy_context().run, ask)
    return function(*call.args, **call.kwargs)


USES: list[tuple[type, str]] = [
    (Agent, "_cast_arguments"),
    (Agent, "_get_tool_display_name"),
    (Agent, "_iter_active_named_tools"),
    (Agent, "_resolve_callable_signature_target"),
    (Agent, "_self_repair_tool_name"),
]
HOOKS: list[tuple[Any, str, Method]] = [
    (Agent, "_execute_tool_impl", _execute),
    (Agent, "_execute_tool_async_impl", _execute_async),
    (Agent, "_check_tool_policy_and_guardrails", _guardrails),
    (Agent, "_check_tool_approval_async", _approval_async),
    (tool_proxy, "_pump_bridge", _bridge),
]
