import asyncio
import copy
import inspect
import json
import os
import uuid
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

os.environ["PYDANTIC_AI_NO_VERSION_CHECK"] = os.environ["PYDANTIC_AI_NO_BANNER"] = "1"

from pydantic_ai import (
    Agent,
    AgentRunResultEvent,
    ApprovalRequired,
    BinaryContent,
    DeferredToolRequests,
    Tool,
    ToolOutput,
    capture_run_messages,
)
from pydantic_ai.agent import WrapperAgent
from pydantic_ai.capabilities import Hooks, NativeTool, ProcessHistory
from pydantic_ai.messages import (
    ModelMessagesTypeAdapter,
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.native_tools import XSearchTool
from pydantic_ai.usage import RequestUsage, RunUsage, UsageLimits

import hopguard
from hopguard.adapters.pydantic_ai import ADAPTER
from hopguard.testing.conformance import Driver
from hopguard.testing.conformance.world import TOKENS, Call, Pass, Say, redacted
from tests.frameworks.chunks import chunks_of

PICTURE = BinaryContent(b"ABC", media_type="image/png")
ROLES = {"system-prompt": "system", "user-prompt": "user", "text": "assistant"}


def flatten(messages, info):
    yield "system", info.instructions or ""
    for message in messages:
        for part in message.parts:
            if isinstance(part, ToolCallPart):
                yield "assistant", f"{part.tool_name}({part.args_as_json_str()})"
            elif isinstance(part, UserPromptPart) and not isinstance(part.content, str):
                yield "user", "\n".join(item for item in part.content if isinstance(item, str))
                yield from (("picture", "") for i in part.content if isinstance(i, BinaryContent))
            else:
                yield ROLES.get(part.part_kind, "tool"), str(getattr(part, "content", ""))


def part_for(action):
    if isinstance(action, Say):
        return TextPart(action.text)
    if isinstance(action, Call):
        name, args = action.tool, action.args
    else:
        name = f"hand_off_to_{action.receiver}" if isinstance(action, Pass) else action.receiver
        args = {"task": action.task}
    return ToolCallPart(name, json.dumps(args), uuid.uuid4().hex)


def usage():
    return RequestUsage(input_tokens=TOKENS - 10, output_tokens=10)


class ScriptedModel(FunctionModel):
    """Reports its usage at the end of a stream, as providers do, in place of an estimate."""

    @asynccontextmanager
    async def request_stream(self, *args, **kwargs):
        async with super().request_stream(*args, **kwargs) as stream:
            events = stream._get_event_iterator

            async def then_usage():
                async for event in events():
                    yield event
                stream._usage = usage()

            stream._get_event_iterator = then_usage
            yield stream


def model(world, name):
    async def respond(messages, info):
        actions = world.respond(name, flatten(messages, info))
        return ModelResponse([part_for(action) for action in actions], usage=usage())

    async def stream(messages, info):
        for index, part in enumerate((await respond(messages, info)).parts):
            if isinstance(part, TextPart):
                for chunk in chunks_of(part.content):
                    yield chunk
            else:
                yield {
                    index: DeltaToolCall(part.tool_name, part.args, tool_call_id=part.tool_call_id)
                }

    return ScriptedModel(respond, stream_function=stream)


def redact(messages):
    stored = ModelMessagesTypeAdapter.dump_json(messages).decode()
    return ModelMessagesTypeAdapter.validate_json(redacted(stored))


def hooks_for(world):
    def on_model(ctx, request_context):
        world.hooked.append("model")
        return request_context

    def on_tool(ctx, *, call, tool_def, args):
        world.hooked.append("tool")
        return args

    return Hooks(before_model_request=on_model, before_tool_execute=on_tool)


def error_as_text(ctx, *, error, **_):
    if not isinstance(error, ValueError):
        raise error
    return str(error)


def text_in(event):
    if isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
        return event.part.content
    is_delta = isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta)
    return event.delta.content_delta if is_delta else ""


async def arun(agent, text, style="async", shown=None, **options):
    """Run once, and return the output and the history. A stream adds its text to ``shown``."""
    shown = [] if shown is None else shown
    if style == "async":
        result = await agent.run(text, **options)
    elif style == "stream":
        async with agent.run_stream(text, **options) as stream:
            output = await stream.get_output()
            shown.append(stream.response.text or "")
            return output, stream.all_messages()
    elif style == "events":
        async with agent.run_stream_events(text, **options) as events:
            events = [event async for event in events]
        shown += map(text_in, events)
        (result,) = [e.result for e in events if isinstance(e, AgentRunResultEvent)]
    else:
        async with agent.iter(text, **options) as run:
            async for _ in run:
                pass
        result = run.result
    return result.output, result.all_messages()


def run_once(agent, text, style, shown=None, **options):
    if style == "sync":
        result = agent.run_sync(text, **options)
        return result.output, result.all_messages()
    if style == "stream_sync":
        with agent.run_stream_sync(text, **options) as stream:
            return stream.get_output(), stream.all_messages()
    return asyncio.run(arun(agent, text, style, shown, **options))


def approve(requests, history):
    results = requests.build_results(approve_all=True)
    return {"message_history": history, "deferred_tool_results": results}


@dataclass
class App:
    world: object
    agents: list
    steps: list
    histories: dict | None = None
    confirm: tuple = ()
    # While it is a list, a receiver that pauses leaves its name and history there, for the app.
    waiting: list | None = None
    options: dict = field(default_factory=dict)  # for the first run of each agent


class PydanticAIDriver(Driver):
    adapter = ADAPTER
    hosted_tool = "x_search"
    styles = ("sync", "async", "stream", "stream_sync", "events", "iter")
    blocking = ("sync", "stream_sync")
    streams = ("stream", "events")
    passes_by = "delegation"
    own_spans = False
    gaps = {  # noqa: RUF012
        "test_a_fixed_pipeline_of_five_is_untouched": (
            "Pydantic AI has no fixed steps. A pipeline is the app's own code running five "
            "agents, and in one request each of those runs is a transfer."
        ),
        "test_no_later_step_of_a_pipeline_runs_after_the_last_answer": (
            "A pipeline is the app's own code, and each of its runs is a request of its own."
        ),
    }

    def build(self, app, hooks=False):
        world, confirm, built = app.world, app.confirm, {}

        def asking(name):
            async def ask(task: str) -> str:
                output, history = await arun(built[name], task, **app.options)
                while isinstance(output, DeferredToolRequests):
                    if app.waiting is not None:
                        app.waiting.append((name, history))
                        break
                    world.hooked.append("paused")
                    output, history = await arun(built[name], None, **approve(output, history))
                return output

            return ask

        for name, spec in world.agents.items():
            tools = [
                Tool(world.tools[t], name=t, requires_approval=t in confirm) for t in spec.tools
            ]
            passes = [ToolOutput(asking(n), name=f"hand_off_to_{n}") for n in spec.passes_to]
            hosted = [NativeTool(XSearchTool())] if spec.hosted else []
            redacts = [ProcessHistory(redact)] if spec.redacts else []
            may_fail = "verify_identity" in spec.tools
            fails = [Hooks(tool_execute_error=error_as_text)] if may_fail else []
            built[name] = Agent(
                model(world, name),
                name=name,
                instructions=f"You are {name}.",
                tools=[*tools, *(Tool(asking(n), name=n) for n in spec.delegates_to)],
                output_type=[str, DeferredToolRequests, *passes],
                capabilities=[*([hooks_for(world)] if hooks else []), *hosted, *redacts, *fails],
                retries=10 if world.invents_tools else None,
            )
            built[name].instrument = self.own_spans
        return list(built.values())

    def team(self, world, *, hooks=False, stored=False, confirm=()):
        app = App(world, [], [], {} if stored else None, confirm)
        app.agents = self.build(app, hooks)
        app.steps = app.agents[:1]
        return app

    def limited(self, world):
        app = self.team(world)
        app.options = {"usage": RunUsage(), "usage_limits": UsageLimits(request_limit=3)}
        return app

    def ask_a_person(self):
        raise ApprovalRequired

    def leave(self, app, text, style, when):
        self.cancel(arun(app.steps[0], text, style), when)

    def pipeline(self, world):
        app = self.team(world)
        app.steps = app.agents
        return app

    def rebuild(self, app):
        rebuilt = self.team(app.world, confirm=app.confirm)
        rebuilt.histories = app.histories
        return rebuilt

    def start(self, app, text, style, conversation):
        return self.until_pause(app, app.steps[0], text, style)

    def resume(self, app, paused, style):
        name, stored, requests = paused
        agent = next(agent for agent in app.agents if agent.name == name)
        history = ModelMessagesTypeAdapter.validate_json(stored)
        return self.until_pause(app, agent, None, style, **approve(requests, history))

    def until_pause(self, app, agent, text, style, **options):
        app.waiting = []
        output, history = run_once(agent, text, style, **options)
        if not isinstance(output, DeferredToolRequests):
            return None
        name, history = app.waiting[0] if app.waiting else (agent.name, history)
        return name, ModelMessagesTypeAdapter.dump_json(history), output

    def instrument(self, app, guard):
        hopguard.instrument(app.agents, guard)
        return app

    def run(self, app, text, style, conversation=None):
        histories = {} if app.histories is None else app.histories
        shown = app.world.shown
        for agent in app.steps:
            with capture_run_messages() as captured:
                try:
                    options = {**app.options, "message_history": histories.get(conversation)}
                    text, history = run_once(agent, text, style, shown, **options)
                except hopguard.Violation:
                    histories[conversation] = captured
                    raise
            while isinstance(text, DeferredToolRequests):
                app.world.hooked.append("paused")
                text, history = run_once(agent, None, style, shown, **approve(text, history))
        histories[conversation] = history
        return text

    def stored_calls(self, app, conversation):
        parts = [part for message in app.histories[conversation] for part in message.parts]
        calls = [part.tool_call_id for part in parts if isinstance(part, ToolCallPart)]
        return calls, [part.tool_call_id for part in parts if isinstance(part, ToolReturnPart)]

    def run_with_picture(self, app, text, style):
        return self.run(app, [text, PICTURE], style)

    def run_many(self, app, texts, style):
        async def everyone():
            results = await asyncio.gather(*(arun(app.steps[0], text, style) for text in texts))
            return [output for output, _ in results]

        threaded = style in ("sync", "stream_sync")
        return super().run_many(app, texts, style) if threaded else asyncio.run(everyone())

    def run_copies(self, app, text, style):
        entry = app.steps[0]
        run_once(copy.copy(entry), text, style)
        run_once(WrapperAgent(entry), text, style)
        drops = "capabilities" in inspect.signature(entry.override).parameters  # since 2.74
        with entry.override(**({"capabilities": []} if drops else {"deps": None})):
            run_once(entry, text, style)
        return 3


class Instrumented(PydanticAIDriver):
    """With Pydantic AI's own OpenTelemetry spans switched on."""

    styles = ("async", "stream")
    own_spans = True
    gaps = {  # noqa: RUF012
        **PydanticAIDriver.gaps,
        "test_the_spans_are_the_same_and_show_each_step_once": (
            "Pydantic AI gives the output function that hands off an execute_tool span, which "
            "stands beside the handoff span."
        ),
    }


driver = PydanticAIDriver()
