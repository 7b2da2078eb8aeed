"""The gate on tools, and the handoffs that a model asks for.

The gate runs after PraisonAI's hooks, approvals and guardrails, since each of those can rewrite a
call's arguments. No public hook runs that late.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from hopguard import ToolBlocked, Violation
from hopguard.adapters import AgentRun, PatchedCall, Run, ToolRun, result_for
from hopguard.adapters.praisonai.agents import (
    FRAMES,
    PraisonFrame,
    PraisonHalt,
    PraisonTurn,
    turn_of,
)
from hopguard.adapters.praisonai.apps import guard_here, require_guardable
from hopguard.adapters.praisonai.lookup import ResolvedTool
from hopguard.adapters.praisonai.runs import Kwargs, as_turn
from hopguard.adapters.praisonai.spec import ADAPTER, MCP_CALL


class ToolFailed(Exception):
    """For the span of a call whose exception PraisonAI has turned into a result."""


class _GatedArguments(dict[str, Any]):
    """Arguments that have already been past the guardrails and the gate."""


class _ToolAttempt(PraisonFrame):
    """One attempt to run a tool. ``result`` is what the framework gets back."""

    def __init__(self, turn: PraisonTurn, tools: Any = None) -> None:
        super().__init__(turn.run)
        self.turn = turn
        self.tools = tools
        self.judged = False
        self.checking_early = False  # `approval_async` is running the guardrails
        self.result: Any = None
        self.served = False  # the tool is an MCP server's
        self.server_failed = False
        self._blocks = ExitStack()
        self._tool: ToolRun | None = None
        self._receiver: PraisonTurn | None = None

    def turn_of(self, agent: Any) -> PraisonTurn | None:
        return self.turn.turn_of(agent)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Run the attempt.

        Our errors become refusals, since raising would leave it with no result.
        """
        error: BaseException | None = None
        try:
            with self.here(), self._blocks:
                yield
                if correction := _correction_in(self.result, self.run):
                    self.result = _refusal(correction)
        except PraisonHalt as halt:
            self.turn.failure = halt.error
            self.result = _refusal(halt.error)
        except BaseException as raised:
            error = raised
            raise
        finally:
            try:
                self.turn.check()
            except Exception as stop:
                if _error_in(self.result):  # a call that finished keeps its result
                    self.result = _refusal(stop)
            else:
                if failure := _error_in(self.result):
                    error = ToolFailed(failure)
            self._end(error)

    def admit(self, name: str, arguments: Any, *, runs_here: bool) -> Any:
        """Return a refusal, or else put the rest of the attempt inside the tool or the receiver."""
        try:
            target = self._find(name, arguments)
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
            target, running = self._find(name, arguments), self.turn.running
            if target.is_tool:
                self._enter(await running.acall_tool(target.name, arguments, schema=target.schema))
            if target.handoff:
                self._receive(target, await self.run.astart_agent(**self._how(target, arguments)))
        except Exception as error:
            return self._refuse(error)
        return None

    def _find(self, name: str, arguments: Any) -> ResolvedTool:
        self.turn.check()
        self.turn.asked.reached_gate(name, arguments)
        target = ResolvedTool(self.turn.agent, name, self.tools)
        if target.handoff:
            require_guardable(target.handoff.agent, self.run.guard)
        elif target.tool is None and name.startswith("transfer_to_"):
            # Any other unknown name goes to the gate: an MCP server may have tools that it hides.
            self.turn.running.failed_call(name, arguments, receivers=target.receivers())
        self.served = target.served
        if self.served and (session := getattr(target.tool, "session", None)) is not None:
            ADAPTER.patch_class(type(session), MCP_CALL)
        return target

    def _how(self, target: ResolvedTool, arguments: Any) -> Kwargs:
        """Return the arguments of `start_agent` for the receiver.

        It starts now, so that an attempt that the framework refuses counts too.
        """
        return {
            "name": target.handoff.agent.name,
            "under": self._tool or self.turn.running,
            "task": str(arguments.get("task") or ""),
            "said": dict(arguments),
            "picked": True,
            "receivers": target.receivers(),
        }

    def _enter(self, tool: ToolRun) -> None:
        self._tool = tool
        self._blocks.enter_context(tool.inside())

    def _receive(self, target: ResolvedTool, running: AgentRun) -> None:
        self._receiver = PraisonTurn(target.handoff.agent, running, entry=False)
        self._blocks.enter_context(self._receiver.inside())

    def _refuse(self, error: Exception) -> dict[str, Any]:
        corrected = isinstance(error, Violation) and error.outcome == "corrected"
        if not (corrected or isinstance(error, ToolBlocked)):
            self.turn.failure = error
        return _refusal(error)

    def _end(self, error: BaseException | None) -> None:
        if (receiver := self._receiver) is not None:
            # Asking again after a failure is no repeat, but after a refusal it is.
            receiver.running.end(error if receiver.prompt else None)
        if self._tool is not None:
            # An MCP call that broke off comes back as text.
            broke_off = self.served and str(self.result).startswith("Error: ")
            self._tool.failed = bool(_error_in(self.result) or broke_off or self.server_failed)
            self._tool.end(error)


def _error_in(result: Any) -> Any:
    return result.get("error") if isinstance(result, dict) else None


def _correction_in(result: Any, run: Run) -> Violation | None:
    """Find a step that was refused inside the tool's own code, such as its call of an agent.

    PraisonAI keeps only the exception's text. It would retry the tool, and then end the run.
    """
    if not (error := _error_in(result)):
        return None
    return next((found for found in run.corrections if str(error).endswith(str(found))), None)


def _refusal(error: Exception) -> dict[str, Any]:
    """Return a refusal in the form that PraisonAI neither retries nor counts as a tool failure."""
    text = result_for(error) if isinstance(error, Violation) else str(error)
    return {"error": text, "permission_denied": True}


def _unjudged(agent: Any) -> _ToolAttempt | None:
    here = FRAMES.get()
    if not isinstance(here, _ToolAttempt) or here.judged or here.turn.agent is not agent:
        return None
    return here


def execute(call: PatchedCall) -> Any:
    return _attempt(call.instance, call.proceed)


def _attempt(agent: Any, body: Callable[[], Any]) -> Any:
    if guard_here(agent) is None:
        return body()
    if (turn := turn_of(agent)) is None:  # the app itself called `execute_tool`
        return as_turn(agent, "", _attempt, lambda: _attempt(agent, body))
    attempt = _ToolAttempt(turn)
    with attempt.running():
        attempt.result = body()
    return attempt.result


async def execute_async(call: PatchedCall) -> Any:
    agent = call.instance
    if guard_here(agent) is None:
        return await call.proceed()
    if (turn := turn_of(agent)) is None:
        return await as_turn(agent, "", execute_async, lambda: execute_async(call))
    attempt = _ToolAttempt(turn, call["tools_override"])
    with attempt.running():
        attempt.result = await call.proceed()
    return attempt.result


def guardrails(call: PatchedCall) -> Any:
    """The last check before a tool runs. It returns a refusal, or ``(None, arguments)``."""
    agent, here = call.instance, FRAMES.get()
    if guard_here(agent) is None:
        return call.proceed()
    if isinstance(here, _ToolAttempt) and here.checking_early:
        here.checking_early = False
        return call.proceed()
    if isinstance(arguments := call["arguments"], _GatedArguments):
        return None, dict(arguments)
    if _unjudged(agent) is not None:
        return _judge(agent, call, runs_here=True)
    # Code that the model wrote runs this check, and then calls the tool by itself. In a cloned
    # agent, it runs the original agent's check.
    caller = here.turn.agent if isinstance(here, _ToolAttempt) else agent
    return _attempt(caller, lambda: _judge(caller, call, runs_here=False))


def _judge(agent: Any, check: PatchedCall, *, runs_here: bool) -> Any:
    attempt = _unjudged(agent)
    assert attempt is not None
    attempt.judged = True
    verdict = check.proceed()
    if isinstance(verdict, dict):
        return verdict
    return attempt.admit(check["function_name"], verdict[1], runs_here=runs_here) or verdict


async def approval_async(call: PatchedCall, _: PraisonFrame) -> Any:
    """Run the guardrails and then the gate from here, for an async call.

    PraisonAI would run the guardrails next, in a thread whose context never reaches the tool. They
    are skipped there.
    """
    agent, name = call.instance, call["function_name"]
    verdict, attempt = await call.proceed(), _unjudged(agent)
    if attempt is None or isinstance(verdict, dict):
        return verdict
    attempt.judged = attempt.checking_early = True
    check = agent._check_tool_policy_and_guardrails
    try:
        verdict = await asyncio.to_thread(check, name, verdict[1], tools=attempt.tools)
    finally:
        attempt.checking_early = False
    if isinstance(verdict, dict):
        return verdict
    return await attempt.admit_async(name, verdict[1]) or (None, _GatedArguments(verdict[1]))


async def mcp_call(call: PatchedCall, frame: PraisonFrame) -> Any:
    result = await call.proceed()
    if isinstance(frame, _ToolAttempt) and frame.served and getattr(result, "isError", False):
        frame.server_failed = True
    return result


def bridge(call: PatchedCall, _: PraisonFrame) -> Any:
    """Carry our context to the bare thread that serves calls from the model's subprocess."""
    if (ask := call["policy_hook"]) is None:
        return call.proceed()
    return call.proceed(policy_hook=functools.partial(contextvars.copy_context().run, ask))
