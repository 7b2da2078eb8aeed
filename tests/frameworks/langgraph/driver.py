import asyncio
import copy
import functools
import json
import os
import uuid
from contextlib import aclosing, closing
from dataclasses import dataclass, replace
from typing import Any

os.environ["LANGSMITH_TRACING"] = os.environ["LANGSMITH_TRACING_V2"] = "false"

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, HumanInTheLoopMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.tools import BaseTool, StructuredTool, ToolException, tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt
from langgraph_supervisor import create_supervisor
from langgraph_swarm import create_handoff_tool, create_swarm

import hopguard
from hopguard.adapters.langgraph import ADAPTER
from hopguard.testing.conformance import Driver
from hopguard.testing.conformance.world import TOKENS, Call, Delegate, Pass, Say, redacted
from tests.frameworks.chunks import chunks_of

ROLES = {"human": "user", "ai": "assistant", "AIMessageChunk": "assistant"}
USAGE = {"input_tokens": TOKENS - 10, "output_tokens": 10, "total_tokens": TOKENS}

PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,QUJD"}}


def flatten(message):
    parts = [message.content] if isinstance(message.content, str) else message.content
    texts = (part if isinstance(part, str) else part.get("text") for part in parts)
    yield ROLES.get(message.type, message.type), "\n".join(filter(None, texts))
    yield from (("picture", "") for part in parts if part == PICTURE)


class Model(BaseChatModel):
    """Answers as the world's script for one agent says."""

    world: Any
    agent: str
    supervises: bool = False

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **_):
        return self.bind(
            tools=[convert_to_openai_tool(t) if isinstance(t, BaseTool) else t for t in tools]
        )

    def _reply(self, messages):
        seen = [entry for message in messages for entry in flatten(message)]
        text, calls = "", []
        for action in self.world.respond(self.agent, seen):
            if isinstance(action, Say):
                text = action.text
            elif isinstance(action, Call):
                calls.append((action.tool, action.args))
            elif isinstance(action, Pass) or self.supervises:
                text = action.task
                calls.append((f"transfer_to_{action.receiver}", {}))
            elif isinstance(action, Delegate):
                calls.append((action.receiver, {"task": action.task}))
        return text, [{"name": n, "args": args, "id": uuid.uuid4().hex} for n, args in calls]

    def _generate(self, messages, stop=None, run_manager=None, **_):
        text, calls = self._reply(messages)
        reply = AIMessage(text, tool_calls=calls, usage_metadata=USAGE)
        return ChatResult(generations=[ChatGeneration(message=reply)])

    def _stream(self, messages, stop=None, run_manager=None, **_):
        text, calls = self._reply(messages)
        parts = [{**c, "args": json.dumps(c["args"]), "index": i} for i, c in enumerate(calls)]
        *first, last = text[:4], *chunks_of(text[4:])
        for chunk in first:
            yield ChatGenerationChunk(message=AIMessageChunk(chunk))
        yield ChatGenerationChunk(message=AIMessageChunk(last, tool_call_chunks=parts))
        yield ChatGenerationChunk(message=AIMessageChunk("", usage_metadata=USAGE))


class Hooks(AgentMiddleware):
    def __init__(self, world):
        self.world = world

    def before_model(self, state, runtime):
        self.world.hooked.append("model")

    def wrap_tool_call(self, request, handler):
        self.world.hooked.append("tool")
        return handler(request)

    async def awrap_tool_call(self, request, handler):
        return await self.wrap_tool_call(request, handler)


class Forget(AgentMiddleware):
    def wrap_model_call(self, request, handler):
        kept = [m for m in request.messages if not isinstance(m, HumanMessage)]
        return handler(request.override(messages=kept))

    async def awrap_model_call(self, request, handler):
        return await self.wrap_model_call(request, handler)


class Redact(AgentMiddleware):
    """Makes new messages, so that no ID shows which was which."""

    def wrap_model_call(self, request, handler):
        return handler(request.override(messages=scrubbed(request.messages)))

    async def awrap_model_call(self, request, handler):
        return await self.wrap_model_call(request, handler)


def scrubbed(messages):
    return [HumanMessage(redacted(m.text)) if m.type == "human" else m for m in messages]


def ask(text):
    return {"messages": [{"role": "user", "content": text}]}


def as_tool(agent):
    def call(task: str) -> str:
        return agent.invoke(ask(task))["messages"][-1].text

    async def acall(task: str) -> str:
        return (await agent.ainvoke(ask(task)))["messages"][-1].text

    return StructuredTool.from_function(call, acall, agent.name, f"Ask {agent.name}.")


def forgiving(function):
    """A tool whose error goes back to the model as text."""

    @functools.wraps(function)
    def call(*args, **kwargs):
        try:
            return function(*args, **kwargs)
        except ValueError as error:
            raise ToolException(str(error)) from error

    return tool(call).model_copy(update={"handle_tool_error": True})


def build_agent(world, name, *, hooks=False, confirm=(), extra=(), middleware=(), **options):
    spec, middleware = world.agents[name], [*middleware]
    tools = [*(forgiving(world.tools[n]) for n in spec.tools), *extra]
    tools += [create_handoff_tool(agent_name=n) for n in spec.passes_to]
    tools += [as_tool(build_agent(world, n, confirm=confirm)) for n in spec.delegates_to]
    if spec.hosted:
        tools.append({"type": "shell", "environment": {"type": "container_auto"}})
    if hooks:
        middleware.append(Hooks(world))
    if spec.redacts:
        middleware.append(Redact())
    if spec.forgetful:
        middleware.append(Forget())
    if confirm:
        middleware.append(HumanInTheLoopMiddleware(dict.fromkeys(confirm, True)))
    model = Model(world=world, agent=name)
    options.setdefault("system_prompt", f"You are {name}.")
    return create_agent(model, tools, name=name, middleware=middleware, **options)


@dataclass
class App:
    world: object
    graph: object
    confirm: tuple = ()


STREAMING = {"stream_mode": ["messages", "values"], "subgraphs": True}
APPROVE = Command(resume={"decisions": [{"type": "approve"}]})


class LangGraphDriver(Driver):
    adapter = ADAPTER
    hosted_tool = "shell"
    styles = ("sync", "async", "stream", "astream")
    streams = ("stream", "astream")

    def team(self, world, *, hooks=False, stored=False, confirm=()):
        delegates = {name for spec in world.agents.values() for name in spec.delegates_to}
        agents = [
            build_agent(world, name, hooks=hooks, confirm=confirm)
            for name in world.agents
            if name not in delegates
        ]
        swarm = create_swarm(agents, default_active_agent=world.entry.name)
        return App(world, swarm.compile(InMemorySaver() if stored or confirm else None), confirm)

    def rebuild(self, app):
        builder = self.team(app.world, confirm=app.confirm).graph.builder
        return replace(app, graph=builder.compile(app.graph.checkpointer))

    def start(self, app, text, style, conversation):
        return self.until_paused(
            app, ask(text), style, {"configurable": {"thread_id": conversation}}
        )

    def resume(self, app, paused, style):
        return self.until_paused(app, APPROVE, style, paused)

    def until_paused(self, app, given, style, config):
        return config if "__interrupt__" in self.once(app.graph, given, style, config) else None

    def ask_a_person(self):
        interrupt("May I?")

    def limited(self, world):
        return App(world, self.team(world).graph.with_config(recursion_limit=4))

    def leave(self, app, text, style, when):
        options = {"stream_mode": "messages", "subgraphs": True}

        async def read():
            async with aclosing(app.graph.astream(ask(text), **options)) as chunks:
                async for _ in chunks:
                    if when():
                        break

        if style == "async":
            self.cancel(app.graph.ainvoke(ask(text)), when)
        elif style == "astream":
            asyncio.run(read())
        else:
            with closing(app.graph.stream(ask(text), **options)) as chunks:
                next(chunk for chunk in chunks if when())

    def pipeline(self, world):
        builder = StateGraph(MessagesState)
        builder.add_sequence([(name, build_agent(world, name)) for name in world.agents])
        return App(world, builder.add_edge(START, world.entry.name).compile())

    def supervisor(self, world):
        boss = world.entry
        workers = [build_agent(world, name) for name in boss.delegates_to]
        model = Model(world=world, agent=boss.name, supervises=True)
        return App(
            world, create_supervisor(workers, model=model, supervisor_name=boss.name).compile()
        )

    def instrument(self, app, guard):
        return replace(app, graph=hopguard.instrument(app.graph, guard))

    def run(self, app, text, style, conversation=None):
        config = {"configurable": {"thread_id": conversation or uuid.uuid4().hex}}
        state = self.once(app.graph, ask(text), style, config, app.world.shown)
        while "__interrupt__" in state:
            app.world.hooked.append("paused")
            state = self.once(app.graph, APPROVE, style, config, app.world.shown)
        return state["messages"][-1].text

    def stored_calls(self, app, conversation):
        state = app.graph.get_state({"configurable": {"thread_id": conversation}})
        return calls_and_results(state.values["messages"])

    def run_with_picture(self, app, text, style):
        return self.run(app, [{"type": "text", "text": text}, PICTURE], style)

    def once(self, graph, given, style, config=None, shown=None):
        if style == "sync":
            return graph.invoke(given, config)
        if style == "stream":
            return last_state(graph.stream(given, config, **STREAMING), shown)
        return asyncio.run(self.aonce(graph, given, style, config, shown))

    async def aonce(self, graph, given, style, config=None, shown=None):
        if style == "async":
            return await graph.ainvoke(given, config)
        stream = graph.astream(given, config, **STREAMING)
        return last_state([chunk async for chunk in stream], shown)

    def run_many(self, app, texts, style):
        async def everyone():
            return await asyncio.gather(*(self.aonce(app.graph, ask(t), style) for t in texts))

        if style in ("sync", "stream"):
            return super().run_many(app, texts, style)
        return [state["messages"][-1].text for state in asyncio.run(everyone())]

    def run_copies(self, app, text, style):
        graph = app.graph
        copies = [graph.with_config(tags=["x"]), graph.copy(), copy.copy(graph), graph.with_retry()]
        for made in copies:
            self.once(made, ask(text), style)
        if style in ("sync", "stream"):
            graph.batch([ask(text), ask(text)])
        else:
            asyncio.run(graph.abatch([ask(text), ask(text)]))
        return len(copies) + 2


def calls_and_results(messages):
    calls = [call["id"] for m in messages for call in getattr(m, "tool_calls", ())]
    return calls, [m.tool_call_id for m in messages if m.type == "tool"]


def last_state(chunks, shown=None):
    chunks = list(chunks)
    if shown is not None:
        said = (value[0] for _, mode, value in chunks if mode == "messages")
        shown += [message.text for message in said if isinstance(message, AIMessage)]
    return [value for subgraph, mode, value in chunks if mode == "values" and not subgraph][-1]


driver = LangGraphDriver()
