import asyncio
import copy
import json
import os
import uuid
from dataclasses import dataclass, field

os.environ["AGENT_FRAMEWORK_USER_AGENT_DISABLED"] = "true"
os.environ["AGENT_FRAMEWORK_FEATURE_MASK_DISABLED"] = "true"

import agent_framework as af
from agent_framework.exceptions import UserInputRequiredException
from agent_framework.observability import ChatTelemetryLayer
from agent_framework_orchestrations import (
    HandoffAgentUserRequest,
    HandoffBuilder,
    SequentialBuilder,
)

import hopguard
from hopguard.adapters.agent_framework import ADAPTER
from hopguard.testing.conformance import Driver
from hopguard.testing.conformance.world import TOKENS, Call, Pass, Say, redacted
from tests.frameworks.chunks import chunks_of

USAGE = {"input_token_count": TOKENS - 10, "output_token_count": 10}


def flatten(messages, options):
    yield "system", options.get("instructions") or ""
    for message in messages:
        for content in message.contents:
            if content.type == "function_call":
                yield "assistant", f"{content.name}({content.arguments})"
            elif content.type == "function_result":
                yield "tool", str(content.result)
            elif content.type == "data":
                yield "picture", ""
            else:
                yield message.role, content.text or ""


def contents(action):
    def call(name, arguments):
        return af.Content.from_function_call(
            uuid.uuid4().hex, name, arguments=json.dumps(arguments)
        )

    if isinstance(action, Say):
        return [af.Content.from_text(action.text)]
    if isinstance(action, Call):
        return [call(action.tool, action.args)]
    if isinstance(action, Pass):
        return [af.Content.from_text(action.task), call(f"handoff_to_{action.receiver}", {})]
    return [call(action.receiver, {"task": action.task})]


def in_chunks(parts):
    for part in parts:
        if part.type == "text":
            yield from map(af.Content.from_text, chunks_of(part.text))
        else:
            yield part


class Model(
    af.FunctionInvocationLayer, af.ChatMiddlewareLayer, ChatTelemetryLayer, af.BaseChatClient
):
    def __init__(self, world, name):
        super().__init__()
        self.respond = lambda seen: world.respond(name, seen)

    def reply(self, messages, options):
        actions = self.respond(flatten(messages, options))
        return [content for action in actions for content in contents(action)], None

    def _inner_get_response(self, *, messages, stream, options, **kwargs):
        async def whole():
            await asyncio.sleep(0)
            parts, conversation = self.reply(messages, options)
            message = af.Message("assistant", parts)
            return af.ChatResponse(
                messages=[message], conversation_id=conversation, usage_details=dict(USAGE)
            )

        async def pieces():
            await asyncio.sleep(0)
            parts, conversation = self.reply(messages, options)
            for part in [*in_chunks(parts), af.Content.from_usage(dict(USAGE))]:
                yield af.ChatResponseUpdate(
                    role="assistant", contents=[part], conversation_id=conversation
                )

        return self._build_response_stream(pieces()) if stream else whole()


async def forget(messages):
    """A compaction strategy that leaves out the user's messages."""
    for message in messages:
        if message.role == "user":
            message.additional_properties[af.EXCLUDED_KEY] = True
    return True


def own_hooks(world):
    @af.chat_middleware
    async def on_model(context, call_next):
        world.hooked.append("model")
        await call_next()

    @af.function_middleware
    async def on_tool(context, call_next):
        world.hooked.append("tool")
        await call_next()

    return [on_model, on_tool]


async def redact(context, call_next):
    messages = copy.deepcopy(list(context.messages))
    for content in (c for message in messages for c in message.contents if c.type == "text"):
        content.text = redacted(content.text)
    context.messages = messages
    await call_next()


@af.chat_middleware
async def redact_chat(context, call_next):
    await redact(context, call_next)


@af.agent_middleware
async def redact_input(context, call_next):
    await redact(context, call_next)


def with_picture(text, **fields):
    return af.Message("user", [text, af.Content.from_data(b"ABC", "image/png")], **fields)


def agents(world, *, hooks=False, confirm=(), model=Model, redactor=redact_chat):
    tools = {
        name: af.tool(fn, approval_mode="always_require" if name in confirm else "never_require")
        for name, fn in world.tools.items()
    }

    def build(name):
        spec = world.agents[name]
        delegates = [build(n).as_tool() for n in spec.delegates_to]
        hosted = [{"url_context": {}}] if spec.hosted else []  # in Gemini's format, with no type
        middleware = [*(own_hooks(world) if hooks else ()), *([redactor] if spec.redacts else ())]
        return af.Agent(
            model(world, name),
            name=name,
            instructions=f"You are {name}.",
            tools=[*map(tools.get, spec.tools), *delegates, *hosted],
            middleware=middleware or None,
            compaction_strategy=forget if spec.forgetful else None,
            require_per_service_call_history_persistence=True,
        )

    return {name: build(name) for name in world.agents}


def team_builder(world, built, **options):
    entry = built[world.entry.name]
    if not world.entry.passes_to:
        return af.WorkflowBuilder(start_executor=entry, **options)
    builder = HandoffBuilder(participants=list(built.values()), **options).with_start_agent(entry)
    for name, spec in world.agents.items():
        if spec.passes_to:
            builder.add_handoff(built[name], [built[n] for n in spec.passes_to])
    return builder


async def events_of(workflow, style, *args, **kwargs):
    if style == "async":
        return list(await workflow.run(*args, **kwargs))
    return [event async for event in workflow.run(*args, stream=True, **kwargs)]


def requests_in(events):
    return [event for event in events if event.type == "request_info"]


def said_in(events):
    """Return each message's text. A response's own ``text`` runs all of its messages together."""
    outputs = [event.data for event in events if event.type == "output"]
    return [one.text for data in outputs for one in getattr(data, "messages", [data]) if one.text]


def stored_contents(workflow):
    """Each agent's history, and what is held for its next run, as a checkpoint has them."""
    messages = []
    for executor in workflow.executors.values():
        if isinstance(executor, af.AgentExecutor):
            saved = asyncio.run(executor.on_checkpoint_save())
            state = af.AgentSession.from_dict(saved["agent_session"]).state
            history = state.get(af.InMemoryHistoryProvider.DEFAULT_SOURCE_ID, {})
            messages += [*history.get("messages", ()), *saved["cache"]]
    return [content for message in messages for content in message.contents]


@dataclass
class App:
    """A workflow holds one conversation and runs once at a time, so each user gets their own."""

    world: object
    build: object
    guards: list = field(default_factory=list)
    workflows: dict = field(default_factory=dict)
    asking: dict = field(default_factory=dict)

    def new_workflow(self):
        workflow = self.build()
        for guard in self.guards:
            workflow = hopguard.instrument(workflow, guard)
        return workflow


class AgentFrameworkDriver(Driver):
    adapter = ADAPTER
    hosted_tool = "url_context"
    styles = ("async", "stream")
    gaps = {  # noqa: RUF012
        "test_a_tool_that_pauses_its_own_run_is_no_error": (
            "The framework marks its own tool span as an error, with or without a guard."
        ),
    }

    def team(self, world, *, hooks=False, stored=False, confirm=()):
        built = agents(world, hooks=hooks, confirm=confirm)
        store = {"checkpoint_storage": af.InMemoryCheckpointStorage()} if stored else {}
        return App(world, lambda: team_builder(world, built, **store).build())

    def rebuild(self, app):
        return App(app.world, app.build)

    def start(self, app, text, style, conversation):
        return self.until_paused(app, style, message=text)

    def resume(self, app, paused, style):
        checkpoint, asked = paused
        responses = {asked.request_id: asked.data.to_function_approval_response(True)}
        return self.until_paused(app, style, responses=responses, checkpoint_id=checkpoint)

    def until_paused(self, app, style, **given):
        workflow = app.new_workflow()
        for asked in requests_in(asyncio.run(events_of(workflow, style, **given))):
            if not isinstance(asked.data, HandoffAgentUserRequest):
                return workflow.get_last_checkpoint_id(), asked
        return None

    def ask_a_person(self):
        consent = af.Content.from_oauth_consent_request("https://example.com/consent")
        raise UserInputRequiredException([consent])

    def limited(self, world):
        def build():
            workflow = team.build()
            workflow.max_iterations = workflow._runner._max_iterations = 4
            return workflow

        team = self.team(world)
        return App(world, build)

    def leave(self, app, text, style, when):
        async def read():
            async for _ in app.new_workflow().run(text, stream=True):
                if when():
                    break

        if style == "stream":
            asyncio.run(read())
        else:
            self.cancel(self.arun(app, text, style, None), when)

    def pipeline(self, world):
        return App(world, SequentialBuilder(participants=list(agents(world).values())).build)

    def instrument(self, app, guard):
        hopguard.instrument(app.build(), guard)  # a version is refused here, and not in a run
        app.guards.append(guard)
        return app

    def run(self, app, text, style, conversation=None):
        return asyncio.run(self.arun(app, text, style, conversation))

    def run_with_picture(self, app, text, style):
        return self.run(app, with_picture(text), style)

    async def arun(self, app, text, style, conversation):
        if conversation not in app.workflows:
            app.workflows[conversation] = app.new_workflow()
        workflow, given = app.workflows[conversation], {"message": text}
        if asked := app.asking.pop(conversation, None):
            given = {"responses": {asked: HandoffAgentUserRequest.create_response(text)}}
        while given:
            events, given = await events_of(workflow, style, **given), None
            if style == "stream":
                app.world.shown += said_in(events)
            for request in requests_in(events):
                if isinstance(request.data, HandoffAgentUserRequest):
                    app.asking[conversation] = request.request_id
                else:
                    app.world.hooked.append("paused")
                    approval = request.data.to_function_approval_response(True)
                    given = {"responses": {request.request_id: approval}}
        return said_in(events)[-1]

    def stored_calls(self, app, conversation):
        stored = stored_contents(app.workflows[conversation])
        kinds = ("function_call", "function_result")
        return tuple([c.call_id for c in stored if c.type == kind] for kind in kinds)

    def run_many(self, app, texts, style):
        async def everyone():
            return await asyncio.gather(*(self.arun(app, text, style, text) for text in texts))

        return asyncio.run(everyone())

    def run_copies(self, app, text, style):
        async def each():
            await events_of(copy.copy(app.new_workflow()), style, text)
            await events_of(copy.deepcopy(app.new_workflow()), style, text)
            inner = af.WorkflowExecutor(app.new_workflow(), "inner", propagate_request=True)
            await events_of(af.WorkflowBuilder(start_executor=inner).build(), style, text)
            answer = app.new_workflow().as_agent("desk").run(text, stream=style == "stream")
            await (answer.get_final_response() if style == "stream" else answer)

        asyncio.run(each())
        return 4


driver = AgentFrameworkDriver()
