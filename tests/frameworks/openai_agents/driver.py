import asyncio
import json
from dataclasses import dataclass, field, replace

import agents
from agents import Agent, Runner, SQLiteSession, function_tool, handoff

import hopguard
from hopguard.adapters.openai_agents import ADAPTER
from hopguard.testing.conformance import Driver
from hopguard.testing.conformance.world import Call, Pass, Say, redacted
from tests.frameworks.openai_agents.scripted import ScriptedModel, assistant_message, function_call

agents.set_tracing_disabled(True)


def flatten(instructions, given):
    yield "system", instructions or ""
    for item in given:
        if "role" in item:
            content = item["content"]
            parts = [{"text": content}] if isinstance(content, str) else content
            yield item["role"], "\n".join(part["text"] for part in parts if "text" in part)
            yield from (("picture", "") for part in parts if "image_url" in part)
        elif item["type"].endswith("_output"):
            yield "tool", str(item["output"])
        else:
            yield "assistant", f"{item.get('name')}({item.get('arguments')})"


def items(action):
    def call(name, arguments):
        return function_call(name, json.dumps(arguments))

    if isinstance(action, Say):
        return [assistant_message(action.text)]
    if isinstance(action, Call):
        return [call(action.tool, action.args)]
    if isinstance(action, Pass):
        return [*items(Say(action.task)), call(f"transfer_to_{action.receiver}", {})]
    return [call(action.receiver, {"input": action.task})]


def model(world, name):
    def respond(*call):
        return [item for action in world.respond(name, flatten(*call)) for item in items(action)]

    return ScriptedModel(respond)


class Hooks(agents.RunHooks):
    def __init__(self, world):
        self.world = world

    async def on_llm_start(self, *_):
        self.world.hooked.append("model")

    async def on_tool_start(self, *_):
        self.world.hooked.append("tool")


def redactor(world):
    def call_model_input_filter(data):
        if world.agents[data.agent.name].redacts:
            data.model_data.input = json.loads(redacted(json.dumps(data.model_data.input)))
        return data.model_data

    return call_model_input_filter


def forget(data):
    return data.clone(input_history=(), pre_handoff_items=())


@dataclass
class App:
    world: object
    steps: list
    runner: type = Runner
    options: dict = field(default_factory=dict)
    sessions: dict | None = None
    confirm: tuple = ()


class OpenAIDriver(Driver):
    adapter = ADAPTER
    styles = ("sync", "async", "stream")
    gaps = {  # noqa: RUF012
        "test_a_tool_that_pauses_its_own_run_is_no_error": (
            "The SDK asks for approval before a tool runs. A tool's body can't pause a run."
        ),
        "test_a_fixed_pipeline_of_five_is_untouched": (
            "The SDK has no fixed steps. A pipeline is the app's own code calling Runner five "
            "times, and in one request each of those calls is a transfer."
        ),
        "test_no_later_step_of_a_pipeline_runs_after_the_last_answer": (
            "A pipeline is the app's own code, and each of its calls is a request of its own."
        ),
    }

    def build(self, world, confirm=()):
        tools = {
            name: function_tool(fn, needs_approval=name in confirm, strict_mode=False)
            for name, fn in world.tools.items()
        }
        built = {
            name: Agent(name, instructions=f"You are {name}.", model=model(world, name))
            for name in world.agents
        }
        for name, spec in world.agents.items():
            built[name].tools = [tools[tool] for tool in spec.tools]
            built[name].tools += [built[n].as_tool(n, f"Ask {n}.") for n in spec.delegates_to]
            if spec.hosted:
                built[name].tools.append(agents.ShellTool(environment={"type": "container_auto"}))
            built[name].handoffs = [
                handoff(built[n], input_filter=forget) if world.agents[n].forgetful else built[n]
                for n in spec.passes_to
            ]
        return list(built.values())

    def team(self, world, *, hooks=False, stored=False, confirm=()):
        options = {"hooks": Hooks(world)} if hooks else {}
        if any(agent.redacts for agent in world.agents.values()):
            options["run_config"] = agents.RunConfig(call_model_input_filter=redactor(world))
        if world.invents_tools:
            options["run_config"] = {"tool_not_found_behavior": "return_error_to_model"}
        steps = self.build(world, confirm)[:1]
        return App(world, steps, Runner, options, {} if stored else None, confirm)

    def run_with_picture(self, app, text, style):
        picture = {"type": "input_image", "image_url": "data:image/png;base64,QUJD"}
        content = [{"type": "input_text", "text": text}, picture]
        return self.run(app, [{"role": "user", "content": content}], style)

    def rebuild(self, app):
        return replace(app, steps=self.build(app.world, app.confirm)[:1], runner=Runner)

    def start(self, app, text, style, conversation):
        result = self.once(app, app.steps[0], text, style, conversation)
        return (result.to_state().to_string(), conversation) if result.interruptions else None

    def resume(self, app, paused, style):
        state = asyncio.run(agents.RunState.from_string(app.steps[0], paused[0]))
        for item in state.get_interruptions():
            state.approve(item)
        return self.start(app, state, style, paused[1])

    def limited(self, world):
        return replace(self.team(world), options={"max_turns": 3})

    def leave(self, app, text, style, when):
        async def read():
            result = app.runner.run_streamed(app.steps[0], text)
            async for _ in result.stream_events():
                if when():
                    result.cancel()

        if style == "stream":
            asyncio.run(read())
        else:
            self.cancel(app.runner.run(app.steps[0], text), when)

    def pipeline(self, world):
        return App(world, self.build(world))

    def instrument(self, app, guard):
        app.runner = hopguard.instrument(app.runner, guard)
        return app

    def once(self, app, agent, given, style, conversation):
        options = dict(app.options)
        if app.sessions is not None:
            options["session"] = app.sessions.setdefault(conversation, SQLiteSession(conversation))

        if style == "sync":
            return app.runner.run_sync(agent, given, **options)
        return asyncio.run(self.arun(app, agent, given, style, options))

    def run(self, app, text, style, conversation=None):
        if len(app.steps) > 1 and style != "sync":
            return asyncio.run(self.arun_steps(app, text, style))
        for agent in app.steps:
            result = self.once(app, agent, text, style, conversation)
            while result.interruptions:
                app.world.hooked.append("paused")
                state = result.to_state()
                for item in result.interruptions:
                    state.approve(item)
                result = self.once(app, agent, state, style, conversation)
            text = result.final_output
        return text

    async def arun(self, app, agent, given, style, options):
        if style == "async":
            return await app.runner.run(agent, given, **options)
        result = app.runner.run_streamed(agent, given, **options)
        async for event in result.stream_events():
            if event.type == "raw_response_event" and event.data.type.endswith("text.delta"):
                app.world.shown.append(event.data.delta)
        return result

    def stored_calls(self, app, conversation):
        stored = asyncio.run(app.sessions[conversation].get_items())
        kinds = ("function_call", "function_call_output")
        return tuple([i["call_id"] for i in stored if i.get("type") == kind] for kind in kinds)

    async def arun_steps(self, app, text, style):
        for agent in app.steps:
            text = (await self.arun(app, agent, text, style, {})).final_output
        return text

    def run_many(self, app, texts, style):
        async def everyone():
            return await asyncio.gather(*(self.arun_steps(app, text, style) for text in texts))

        return super().run_many(app, texts, style) if style == "sync" else asyncio.run(everyone())

    def run_copies(self, app, text, style):
        subclass = type("AppRunner", (app.runner,), {})
        self.run(App(app.world, [app.steps[0].clone()], app.runner), text, style)
        self.run(App(app.world, app.steps, subclass), text, style)
        return 2


driver = OpenAIDriver()
