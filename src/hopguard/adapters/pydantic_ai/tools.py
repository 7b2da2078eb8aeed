"""The gate on tools and on output functions."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from opentelemetry import trace
from pydantic import BaseModel
from pydantic_ai import ApprovalRequired, CallDeferred, ModelRetry, RunContext
from pydantic_ai.exceptions import SkipToolExecution, ToolFailed, ToolRetryError
from pydantic_ai.output import OutputContext
from pydantic_ai.toolsets import ToolsetTool, WrapperToolset

from hopguard import ConfigurationError, Violation
from hopguard.adapters import PatchedCall, ToolRun, declare_control_flow, result_for
from hopguard.adapters.pydantic_ai.agents import GuardFrames, PydanticRunState
from hopguard.adapters.pydantic_ai.team import receivers

declare_control_flow(ApprovalRequired, CallDeferred)

_CONTROL_FLOW = (ApprovalRequired, CallDeferred, ModelRetry, SkipToolExecution, ToolRetryError)
_UNTYPED = ("any", "dict[str,any]")  # the validators of MCP tools and of `Tool.from_schema`


def their_span(attribute: str, value: str | None) -> trace.Span | None:
    """Return the current span, if Pydantic AI's instrumentation has opened it for this step."""
    span = trace.get_current_span()
    attributes = getattr(span, "attributes", None) or {}
    return span if value and attributes.get(attribute) == value else None


@dataclasses.dataclass
class GatedToolset(WrapperToolset[Any]):
    """Gates each tool call. A tool hook would see the arguments before later hooks change them."""

    state: PydanticRunState

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        span = their_span("gen_ai.tool.call.id", ctx.tool_call_id)
        schema = _schema(tool, tool_args)
        with refusal_as_result(self.state):
            call = await self.state.agent.acall_tool(name, tool_args, schema=schema, span=span)
            self.state.gated.add(key := (ctx.tool_call_id, name))
            try:
                with _running(self.state, call, tool_args):
                    return await super().call_tool(name, tool_args, ctx, tool)
            except CallDeferred:
                self.state.deferred.add(key)
                raise


@contextmanager
def refusal_as_result(state: PydanticRunState) -> Iterator[None]:
    try:
        yield
    except Violation as error:
        if not state.refuses(error):
            raise
        raise ToolFailed(result_for(error)) from error  # unlike ModelRetry, it uses up no retry


def _schema(tool: ToolsetTool[Any], arguments: dict[str, Any]) -> Mapping[str, Any] | None:
    """Return the tool's schema, or ``None`` if the validated arguments have different names.

    That happens with an alias, and with a lone model parameter, whose fields the schema lists as
    arguments. The schema's defaults would then show a rule's condition values that the tool doesn't
    get.
    """
    schema = tool.tool_def.parameters_json_schema
    typed = getattr(tool.args_validator, "title", "any") not in _UNTYPED
    return None if typed and not arguments.keys() <= schema.get("properties", {}).keys() else schema


@contextmanager
def _running(state: PydanticRunState, call: ToolRun, arguments: Any) -> Iterator[None]:
    with call, state.at("call", arguments):
        try:
            yield
        except _CONTROL_FLOW as signal:
            call.failed = not isinstance(signal, SkipToolExecution)  # a skip comes with a result
            call.paused |= isinstance(signal, ApprovalRequired)
            call.end()  # its span shows no error
            raise


async def process_output(
    state: PydanticRunState,
    context: OutputContext,
    output: Any,
    handler: Callable[[Any], Awaitable[Any]],
    *,
    partial: bool,
) -> Any:
    """Run an output function, gated as a tool unless its name says it hands off to an agent."""
    name = _function_name(state, context) if context.has_function else None
    if name is None or receivers([name], state.run.guard):
        if name is not None:
            state.ending.check()
        with state.at("call", output, picked=name is not None):
            return await handler(output)
    span = their_span("gen_ai.tool.call.id", getattr(context.tool_call, "tool_call_id", None))
    call = await state.agent.acall_tool(name, _arguments(context, output), span=span)
    # A stream calls the function again for each chunk, and then with the whole output.
    call.paused = partial
    with _running(state, call, output):
        return await handler(output)


async def run_choice(choice: PatchedCall, frames: GuardFrames) -> Any:
    """Gate a `Choice`'s function as an output function. Rules may also name it by its key."""
    action = choice["action"]
    function = action.func if isinstance(action, functools.partial) else action
    with ExitStack() as calls:
        for state, _, picked, _ in (frame for frame in frames.values() if frame.kind == "call"):
            key = (picked,) if isinstance(picked, str) else ()
            own = getattr(function, "__name__", type(function).__name__)
            name = key[0] if key and own == "<lambda>" else own
            if not receivers([name], state.run.guard):
                call = await state.agent.acall_tool(name, _bound_arguments(action), aliases=key)
                calls.enter_context(_running(state, call, picked))
        return await choice.proceed()


def _bound_arguments(action: Callable[[], Any]) -> dict[str, Any]:
    """Return an action's defaults and `partial` arguments. It is called with no others."""
    partial = functools.partial(action)  # a partial of a partial is flat
    try:
        bound = inspect.signature(partial.func).bind(*partial.args, **partial.keywords)
    except ValueError:  # a function written in C
        return partial.keywords
    bound.apply_defaults()
    return {**bound.arguments, **partial.keywords}


def _function_name(state: PydanticRunState, context: OutputContext) -> str | None:
    if context.tool_def and not context.tool_def.name.startswith("final_result"):
        return context.tool_def.name
    if context.function_name is None and context.object_def is not None:
        # With a union under NativeOutput or PromptedOutput, no hook is told which member was
        # picked.
        for option in context.object_def.json_schema["properties"]["result"]["anyOf"]:
            _refuse_if_restricted(state, option["properties"]["kind"]["const"])
    return context.function_name


def _refuse_if_restricted(state: PydanticRunState, name: str) -> None:
    try:
        state.agent.cannot_gate(name)
    except ConfigurationError:
        raise ConfigurationError(
            f"A rule restricts the output {name!r} of {state.agent.name!r}, but hopguard can't "
            "tell the members of a NativeOutput or PromptedOutput apart. Use ToolOutput for it."
        ) from None


def _arguments(context: OutputContext, output: Any) -> Any:
    """Return an output function's arguments by name. Hooks get a lone argument with no name."""
    if isinstance(output, BaseModel) or dataclasses.is_dataclass(output):
        return dict(output) if isinstance(output, BaseModel) else vars(output)
    names = list(context.object_def.json_schema.get("properties", ())) if context.object_def else []
    if isinstance(output, Mapping) and (len(names) != 1 or list(output) == names):
        return output
    return {names[0] if names else "text": output}
