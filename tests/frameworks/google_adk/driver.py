"""ADK uploads no telemetry unless an exporter is set up, so there is nothing to switch off."""

import asyncio
import copy
import uuid
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from google.adk.agents import LlmAgent, RunConfig, SequentialAgent
from google.adk.agents.run_config import StreamingMode
from google.adk.apps import App
from google.adk.models import BaseLlm, LlmResponse
from google.adk.plugins import BasePlugin
from google.adk.runners import Runner
from google.adk.sessions import InMemorySessionService
from google.adk.tools import AgentTool, BaseTool, FunctionTool
from google.genai import types

import hopguard
from hopguard.adapters.google_adk import ADAPTER
from hopguard.testing.conformance import Driver
from hopguard.testing.conformance.world import TOKENS, Call, Pass, Say, redacted
from tests.frameworks.chunks import chunks_of

PICTURE = types.Part.from_bytes(data=b"ABC", mime_type="image/png")
USAGE = types.GenerateContentResponseUsageMetadata(
    prompt_token_count=TOKENS - 10, candidates_token_count=10, total_token_count=TOKENS
)


def flatten(request):
    system = request.config.system_instruction or ""
    yield "system", system if isinstance(system, str) else "".join(p.text for p in system.parts)
    for content in request.contents:
        if texts := [part.text for part in content.parts if part.text]:
            yield "user" if content.role == "user" else "assistant", "\n".join(texts)
        for part in content.parts:
            if part.function_response:
                yield "tool", str(part.function_response.response)
            elif part.function_call:
                yield "assistant", f"{part.function_call.name}({part.function_call.args})"
            elif part.inline_data:
                yield "picture", ""


def parts(action):
    def call(name, arguments):
        return types.Part.from_function_call(name=name, args=arguments)

    if isinstance(action, Say):
        return [types.Part(text=action.text)]
    if isinstance(action, Call):
        return [call(action.tool, action.args)]
    if isinstance(action, Pass):
        return [
            *parts(Say(action.task)),
            call("transfer_to_agent", {"agent_name": action.receiver}),
        ]
    return [call(action.receiver, {"request": action.task})]


class Scripted(BaseLlm):
    """Its ``model`` is the agent's name."""

    respond: Any

    async def generate_content_async(self, llm_request, stream=False):
        await asyncio.sleep(0)
        turn = [p for a in self.respond(self.model, flatten(llm_request)) for p in parts(a)]
        for part in turn if stream else ():
            for text in chunks_of(part.text) if part.text else [part.text]:
                chunk = part.model_copy(update={"text": text}, deep=True)
                yield LlmResponse(content=types.ModelContent([chunk]), partial=True)
        yield LlmResponse(content=types.ModelContent(turn), usage_metadata=USAGE)


class Hooks(BasePlugin):
    def __init__(self, world):
        super().__init__("hooks")
        self.note = lambda what: world.hooked.append(what)

    async def before_model_callback(self, **_):
        self.note("model")

    async def before_tool_callback(self, **_):
        self.note("tool")


def tell_the_model(tool, args, tool_context, error):
    return {"failed": str(error)}


def forget(callback_context, llm_request):
    """ADK's own filters all keep the current turn, so apps that want less trim it like this."""
    llm_request.contents = [
        content
        for content in llm_request.contents
        if content.role == "model" or content.parts[0].function_response
    ]


def redact(callback_context, llm_request):
    for content in llm_request.contents:
        for part in content.parts:
            part.text = part.text and redacted(part.text)


class Offers(BaseTool):
    """Puts a tool in the request, as ADK's own tools for the provider do."""

    def __init__(self, tool):
        super().__init__(name="offers", description="")
        self.tool = tool

    async def process_llm_request(self, *, tool_context, llm_request):
        llm_request.config.tools = [*(llm_request.config.tools or ()), self.tool]


def agent_of(world, name, confirm=(), **options):
    spec = world.agents[name]
    tools = [FunctionTool(world.tools[t], require_confirmation=t in confirm) for t in spec.tools]
    if spec.hosted:
        tools.append(Offers(types.Tool(file_search={"file_search_store_names": ["files"]})))
    usual = {
        "model": Scripted(model=name, respond=lambda *call: world.respond(*call)),
        "instruction": f"Do the work of {name}.",
        "tools": tools,
        "before_model_callback": [redact] * spec.redacts + [forget] * spec.forgetful,
    }
    return LlmAgent(name=name, **{**usual, **options})


def runner_of(root, **options):
    app = root if isinstance(root, App) else App(name="shop", root_agent=root, **options)
    return Runner(app=app, session_service=InMemorySessionService(), auto_create_session=True)


def message(text):
    return types.UserContent(text)


def options_of(style, conversation, **config):
    mode = StreamingMode.SSE if style == "stream" else StreamingMode.NONE
    return {
        "user_id": "user",
        "session_id": conversation or uuid.uuid4().hex,
        "run_config": RunConfig(streaming_mode=mode, **config),
    }


def approvals(events):
    calls = [call for event in events for call in event.get_function_calls()]
    return [
        types.Part(function_response={"id": c.id, "name": c.name, "response": {"confirmed": True}})
        for c in calls
        if c.name == "adk_request_confirmation"
    ]


def text_in(event):
    return "".join(part.text or "" for part in event.content.parts) if event.content else ""


def answer(events):
    said = [e for e in events if e.content and e.content.role == "model" and not e.partial]
    return text_in(said[-1]) if said else ""


def stored(app, conversation):
    where = {"app_name": "shop", "user_id": "user", "session_id": conversation}
    return asyncio.run(app.runner.session_service.get_session(**where))


@dataclass
class Served:
    world: object
    runner: Runner
    confirm: tuple = ()
    max_llm_calls: int = 500


class GoogleADKDriver(Driver):
    adapter = ADAPTER
    hosted_tool = "file_search"
    styles = ("sync", "async", "stream")
    gaps = {  # noqa: RUF012
        "test_a_tool_that_pauses_its_own_run_is_no_error": (
            "A tool asks for confirmation through its context, and then returns as usual."
        ),
    }

    def team(self, world, *, hooks=False, stored=False, confirm=()):
        def build(name):
            placed.add(name)
            spec = world.agents[name]
            # An agent reaches its parent without being told to.
            children = [build(child) for child in spec.passes_to if child not in placed]
            agent = agent_of(world, name, confirm, sub_agents=children)
            agent.on_tool_error_callback = tell_the_model
            agent.tools += [AgentTool(build(worker)) for worker in spec.delegates_to]
            return agent

        placed = set()
        plugins = [Hooks(world)] if hooks else []
        return Served(world, runner_of(build(world.entry.name), plugins=plugins), confirm)

    def rebuild(self, app):
        rebuilt = self.team(app.world, confirm=app.confirm)
        rebuilt.runner.session_service = app.runner.session_service
        return rebuilt

    def start(self, app, text, style, conversation):
        async def read():
            return [event async for event in app.runner.run_async(**options)]

        options = {"new_message": message(text), **options_of(style, conversation)}
        events = app.runner.run(**options) if style == "sync" else asyncio.run(read())
        approved = approvals(events)
        return (approved, conversation) if approved else None

    def resume(self, app, paused, style):
        return self.start(app, paused[0], style, paused[1])

    def limited(self, world):
        return replace(self.team(world), max_llm_calls=3)

    def leave(self, app, text, style, when):
        async def read():
            options = options_of(style, None)
            async with aclosing(app.runner.run_async(new_message=message(text), **options)) as run:
                async for _ in run:
                    if when():
                        break

        if style == "stream":
            asyncio.run(read())
        else:
            self.cancel(self.arun(app, text), when)

    def pipeline(self, world):
        steps = [agent_of(world, name) for name in world.agents]
        return Served(world, runner_of(SequentialAgent(name="pipeline", sub_agents=steps)))

    def instrument(self, app, guard):
        return replace(app, runner=hopguard.instrument(app.runner, guard))

    def run(self, app, text, style, conversation=None):
        if style != "sync":
            return asyncio.run(self.arun(app, text, style, conversation))
        where = options_of(style, conversation, max_llm_calls=app.max_llm_calls)
        events = list(app.runner.run(new_message=message(text), **where))
        while approved := approvals(events):
            app.world.hooked.append("paused")
            events = list(app.runner.run(new_message=message(approved), **where))
        return answer(events)

    async def arun(self, app, text, style="async", conversation=None):
        options = options_of(style, conversation, max_llm_calls=app.max_llm_calls)
        events = [e async for e in app.runner.run_async(new_message=message(text), **options)]
        while approved := approvals(events):
            app.world.hooked.append("paused")
            resumed = app.runner.run_async(new_message=message(approved), **options)
            events = [event async for event in resumed]
        app.world.shown += [text_in(event) for event in events if event.partial]
        return answer(events)

    def stored_calls(self, app, conversation):
        events = stored(app, conversation).events
        calls = [call.id for event in events for call in event.get_function_calls()]
        return calls, [result.id for event in events for result in event.get_function_responses()]

    def run_with_picture(self, app, text, style):
        return self.run(app, [text, PICTURE], style)

    def run_many(self, app, texts, style):
        async def everyone():
            return await asyncio.gather(*(self.arun(app, text, style) for text in texts))

        return super().run_many(app, texts, style) if style == "sync" else asyncio.run(everyone())

    def run_copies(self, app, text, style):
        shallow = copy.copy(app.runner)
        shallow.agent = app.runner.agent.clone()
        for runner in (shallow, copy.deepcopy(app.runner)):
            self.run(Served(app.world, runner), text, style)
        asyncio.run(app.runner.run_debug(text, quiet=True))
        return 3


driver = GoogleADKDriver()
