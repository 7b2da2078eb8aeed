import asyncio
import copy
import json
import os
import re
import uuid
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import pairwise

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

from strands import Agent, hooks, tool
from strands.interrupt import Interrupt, InterruptException
from strands.middleware import InvokeModelStage
from strands.models import Model
from strands.multiagent import GraphBuilder, Swarm

import hopguard
from hopguard.adapters.strands import ADAPTER
from hopguard.testing.conformance import Driver
from hopguard.testing.conformance.world import TOKENS, Call, Delegate, Say, redacted
from tests.frameworks.chunks import chunks_of

PICTURE = {"image": {"format": "png", "source": {"bytes": b"ABC"}}}
OWN_SPAN = (
    "Strands gives the tool that hands off an `execute_tool` span, beside the `handoff` span."
)
NO_CHAT = "A Swarm keeps no conversation from one call to the next."


def flatten(messages, system_prompt):
    yield "system", system_prompt or ""
    for message in messages:
        blocks = message["content"]
        if texts := [block["text"] for block in blocks if "text" in block]:
            yield message["role"], "\n\n".join(texts)
        for block in blocks:
            if use := block.get("toolUse"):
                yield "assistant", f"{use['name']}({json.dumps(use['input'], default=str)})"
            elif result := block.get("toolResult"):
                yield "tool", "\n".join(part.get("text", "") for part in result["content"])
            elif "image" in block:
                yield "picture", ""


class ScriptedModel(Model):
    def __init__(self, world, name, *, in_swarm=False, **config):
        self.world, self.name, self.in_swarm, self.config = world, name, in_swarm, config

    def get_config(self):
        return self.config

    def update_config(self, **config):
        self.config.update(config)

    def structured_output(self, *args, **kwargs):
        raise NotImplementedError

    def call_for(self, action):
        if isinstance(action, Call):
            return action.tool, action.args
        if isinstance(action, Delegate):
            return action.receiver, {"input": action.task}
        if self.in_swarm:
            return "handoff_to_agent", {"agent_name": action.receiver, "message": action.task}
        return f"transfer_to_{action.receiver}", {"input": action.task}

    async def stream(self, messages, tool_specs=None, system_prompt=None, **kwargs):
        self.system_blocks = kwargs.get("system_prompt_content")
        actions = self.world.respond(self.name, flatten(messages, system_prompt))
        yield {"messageStart": {"role": "assistant"}}
        for action in actions:
            if isinstance(action, Say):
                for chunk in chunks_of(action.text):
                    yield {"contentBlockDelta": {"delta": {"text": chunk}}}
            else:
                name, arguments = self.call_for(action)
                start = {"toolUse": {"name": name, "toolUseId": uuid.uuid4().hex}}
                yield {"contentBlockStart": {"start": start}}
                delta = {"toolUse": {"input": json.dumps(arguments)}}
                yield {"contentBlockDelta": {"delta": delta}}
            yield {"contentBlockStop": {}}
        answers = all(isinstance(action, Say) for action in actions)
        yield {"messageStop": {"stopReason": "end_turn" if answers else "tool_use"}}
        usage = {"inputTokens": TOKENS - 10, "outputTokens": 10, "totalTokens": TOKENS}
        yield {"metadata": {"usage": usage, "metrics": {"latencyMs": 1}}}


def edit_texts(messages, change):
    for block in (block for message in messages for block in message["content"]):
        if "text" in block:
            block["text"] = change(block["text"])


def editing(change):
    def middleware(context):
        edit_texts(context.messages, change)
        return context

    return middleware


def without_the_request(text):
    return re.sub(r"User Request: .*?\n\n", "", text, flags=re.DOTALL)


def end_turn_after_a_handoff(event):
    """A Swarm would ask the sender's model once more, and the suite's scripts don't expect that."""
    results = [block["toolResult"] for block in event.message["content"]]
    if any(result["content"][0]["text"].startswith("Handing off to") for result in results):
        event.end_turn = "Handed off."


def agent_for(world, name, /, *, in_swarm=False, **options):
    spec = world.agents[name]
    config = {"params": {"tools": [{"type": "x_search"}]}} if spec.hosted else {}
    agent = Agent(
        ScriptedModel(world, name, in_swarm=in_swarm, **config),
        **{
            "name": name,
            "system_prompt": f"You are {name}.",
            "tools": [tool(world.tools[t]) for t in spec.tools],
            "callback_handler": None,
            **options,
        },
    )
    if spec.forgetful:
        agent.add_middleware(InvokeModelStage.Input, editing(without_the_request))
    if spec.redacts:
        agent.add_middleware(InvokeModelStage.Input, editing(redacted))
    return agent


def graph_of(nodes, *edges, entry=None):
    builder = GraphBuilder()
    for name, node in nodes.items():
        builder.add_node(node, name)
    for edge in edges:
        builder.add_edge(*edge)
    builder.set_max_node_executions(50)
    if entry:
        builder.set_entry_point(entry)
    return builder.build()


def answer_in(result):
    if hasattr(result, "results"):
        order = getattr(result, "node_history", None) or getattr(result, "execution_order", None)
        return answer_in(result.results[order[-1].node_id].result) if order else ""
    return str(result).strip()


def approvals(result):
    return [
        {"interruptResponse": {"interruptId": one.id, "response": "yes"}}
        for one in result.interrupts
    ]


async def streamed(events, shown):
    async for event in events:
        inner = event["event"] if event.get("type") == "multiagent_node_stream" else event
        if isinstance(inner.get("data"), str):
            shown.append(inner["data"])
    return event["result"]


def run_once(app, prompt, style, shown=None, **options):
    if style == "sync":
        return app(prompt, **options)
    if style == "async":
        return asyncio.run(app.invoke_async(prompt, **options))
    return asyncio.run(
        streamed(app.stream_async(prompt, **options), [] if shown is None else shown)
    )


@dataclass
class App:
    """A Strands agent holds one conversation, so each conversation has its own ``root``."""

    world: object
    make: object
    store: dict = field(default_factory=dict)  # each conversation's state, as JSON
    guard: object = None
    options: dict = field(default_factory=dict)

    def __post_init__(self):
        self.root = self.make()

    def new_root(self):
        root = self.make()
        return hopguard.instrument(root, self.guard) if self.guard else root

    def serve(self, prompt, style, conversation):
        if conversation is None:
            return run_once(self.root, prompt, style, self.world.shown, **self.options)
        root, saved = self.new_root(), self.store.get(conversation)
        if saved and isinstance(root, Agent):
            root.load_snapshot(saved)
        elif saved and not isinstance(prompt, str):
            root.deserialize_state(json.loads(saved))
        try:
            return run_once(root, prompt, style, self.world.shown)
        finally:
            self.store[conversation] = (
                root.take_snapshot(preset="session")
                if isinstance(root, Agent)
                else json.dumps(root.serialize_state())
            )


class StrandsDriver(Driver):
    """Agents that pass are a Swarm, and a pipeline is a Graph."""

    adapter = ADAPTER
    hosted_tool = "x_search"
    styles = ("sync", "async", "stream")
    uses_swarm = True
    gaps = {  # noqa: RUF012
        "test_the_spans_are_the_same_and_show_each_step_once": OWN_SPAN,
        "test_copies_stay_guarded": "A copy of a Swarm can't hand off, with or without a guard.",
        "test_a_later_turn_of_a_stored_conversation_keeps_the_earlier_one": NO_CHAT,
        "test_a_request_that_stands_alone_brings_no_earlier_turn_unless_asked": NO_CHAT,
        "test_nothing_piles_up_in_a_stored_conversation": NO_CHAT,
        "test_the_next_turn_works_after": NO_CHAT,
    }

    def build(self, world, has_hooks=False, confirm=(), **limits):
        in_swarm = self.uses_swarm and any(spec.passes_to for spec in world.agents.values())
        agents = {name: agent_for(world, name, in_swarm=in_swarm) for name in world.agents}

        def ask(event):
            if event.tool_use["name"] in confirm:
                event.interrupt("approval")

        for name, agent in agents.items():
            spec = world.agents[name]
            tools = [agents[other].as_tool() for other in spec.delegates_to]
            if in_swarm:
                agent.add_hook(end_turn_after_a_handoff, hooks.AfterToolsEvent)
            elif spec is world.entry:
                tools += [
                    agents[other].as_tool(name=f"transfer_to_{other}") for other in spec.passes_to
                ]
            agent.tool_registry.process_tools(tools)
            agent.add_hook(ask, hooks.BeforeToolCallEvent)
            if has_hooks:
                agent.add_hook(lambda _: world.hooked.append("model"), hooks.BeforeModelCallEvent)
                agent.add_hook(lambda _: world.hooked.append("tool"), hooks.BeforeToolCallEvent)
        return Swarm(list(agents.values()), **limits) if in_swarm else agents[world.entry.name]

    def team(self, world, *, hooks=False, stored=False, confirm=()):
        return App(world, lambda: self.build(world, hooks, confirm))

    def limited(self, world):
        return App(world, lambda: self.build(world, max_handoffs=3))

    def pipeline(self, world):
        def make():
            agents = {name: agent_for(world, name) for name in world.agents}
            return graph_of(agents, *pairwise(agents))

        return App(world, make)

    def instrument(self, app, guard):
        hopguard.instrument(app.root, guard)
        app.guard = guard
        return app

    def rebuild(self, app):
        return App(app.world, app.make, app.store)

    def run(self, app, text, style, conversation=None):
        result = app.serve(text, style, conversation)
        while result.interrupts:
            app.world.hooked.append("paused")
            result = app.serve(approvals(result), style, conversation)
        return answer_in(result)

    def run_with_picture(self, app, text, style):
        return self.run(app, [{"text": text}, PICTURE], style)

    def start(self, app, text, style, conversation):
        result = app.serve(text, style, conversation)
        return (conversation, approvals(result)) if result.interrupts else None

    def resume(self, app, paused, style):
        conversation, answers = paused
        return self.start(app, answers, style, conversation)

    def ask_a_person(self):
        raise InterruptException(Interrupt("v1:tool_call:asks", "approval"))

    def leave(self, app, text, style, when):
        async def drop():
            async with aclosing(app.root.stream_async(text)) as events:
                async for _ in events:
                    if when():
                        break

        if style == "stream":
            asyncio.run(drop())
        else:
            self.cancel(app.root.invoke_async(text), when)

    def stored_calls(self, app, conversation):
        messages = app.store[conversation].data["messages"]
        blocks = [block for message in messages for block in message["content"]]
        return tuple(
            [block[kind]["toolUseId"] for block in blocks if kind in block]
            for kind in ("toolUse", "toolResult")
        )

    def run_many(self, app, texts, style):
        def serve(root, text):
            if style == "stream":
                return streamed(root.stream_async(text), [])
            return root.invoke_async(text) if style == "async" else asyncio.to_thread(root, text)

        async def everyone():
            return await asyncio.gather(*(serve(app.new_root(), text) for text in texts))

        return [answer_in(result) for result in asyncio.run(everyone())]

    def run_copies(self, app, text, style):
        run_once(copy.copy(app.root), text, style)
        return 1


class AgentsAsTools(StrandsDriver):
    """A pass is a call of ``as_tool()``. Its receiver can't call an agent that is running."""

    uses_swarm = False
    passes_by = "delegation"
    receivers_can_pass = False
    gaps = {  # noqa: RUF012
        "test_the_spans_are_the_same_and_show_each_step_once": OWN_SPAN,
        "test_an_agent_may_call_only_its_own_tools": (
            "An agent that is used as a tool is a tool, so its caller's `tools=` must list it."
        ),
        **{
            f"test_a_models_error_is_on_the_workflow_span[{style}-billing]": (
                "The caller's model gets a delegate's error, and goes on."
            )
            for style in StrandsDriver.styles
        },
    }

    def limited(self, world):
        app = self.team(world)
        app.options = {"limits": {"turns": 1}}
        return app


driver = StrandsDriver()
