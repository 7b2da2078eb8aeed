import asyncio
import copy
import json
import os
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

_storage = tempfile.TemporaryDirectory()
os.environ.update(
    CREWAI_DISABLE_TELEMETRY="true",
    CREWAI_DISABLE_VERSION_CHECK="true",
    CREWAI_TRACING_ENABLED="false",
    CREWAI_TESTING="true",
    CREWAI_STORAGE_DIR=_storage.name,
)

from crewai import Agent, BaseLLM, Crew, Process, Task  # noqa: E402
from crewai.flow import HumanFeedbackPending, PendingFeedbackContext  # noqa: E402
from crewai.hooks import InterceptionPoint, before_llm_call, unregister_before_llm_call_hook  # noqa: E402
from crewai.hooks.dispatch import scoped_hooks  # noqa: E402
from crewai.tools import tool  # noqa: E402
from crewai.types.streaming import StreamChunkType  # noqa: E402

import hopguard  # noqa: E402
from hopguard.adapters.crewai import ADAPTER  # noqa: E402
from hopguard.testing.conformance import Driver  # noqa: E402
from hopguard.testing.conformance.world import TOKENS, Call, Say, redacted  # noqa: E402
from tests.frameworks.chunks import chunks_of  # noqa: E402


def as_call(action):
    if isinstance(action, Call):
        return action.tool, json.dumps(action.args)
    arguments = {"coworker": action.receiver, "task": action.task, "context": "None."}
    return "delegate_work_to_coworker", json.dumps(arguments)


def flatten(messages):
    for message in messages:
        said, seen, result = (message.get("content") or "").partition("\nObservation:")
        if message["role"] == "assistant" and seen:  # a tool's result, in the text protocol
            yield from (("assistant", said), ("tool", result))
        else:
            yield message["role"], message.get("content") or ""
        yield from (("picture", name) for name in message.get("files") or ())


def redact(context):
    for message in context.messages:
        if isinstance(message.get("content"), str):
            message["content"] = redacted(message["content"])


@contextmanager
def hooked(hook, *roles):
    """Have a global ``before_llm_call`` hook on these agents, for the block."""

    def on_these(context):
        return hook(context) if context.agent and context.agent.role in roles else None

    if roles:
        before_llm_call(on_these)
    try:
        yield
    finally:
        unregister_before_llm_call_hook(on_these)


class Model(BaseLLM):
    """``respond`` and ``native`` are functions, which a crew's copies share."""

    model: str = "scripted"
    respond: Any = None
    native: Any = None
    waiting: tuple = ()  # the text protocol has one action to a turn, so the rest come after it

    def supports_function_calling(self):
        return self.native()

    def supports_multimodal(self):
        return True

    def get_context_window_size(self):
        return 1_000_000

    def call(self, messages, tools=None, **_):
        actions, self.waiting = self.waiting or self.respond(flatten(messages)), ()
        self._track_token_usage_internal({"prompt_tokens": TOKENS - 10, "completion_tokens": 10})
        if isinstance(actions[0], Say):
            text = actions[0].text
            if not tools:
                text = f"Thought: I know.\nFinal Answer: {text}"
            for chunk in chunks_of(text) if self.stream else ():
                self._emit_stream_chunk_event(chunk)
            return text
        calls = list(map(as_call, actions))
        if not tools:
            self.waiting = tuple(actions[1:])
            return "Thought: I need a tool.\nAction: {}\nAction Input: {}".format(*calls[0])
        return [
            {"id": uuid.uuid4().hex, "function": {"name": name, "arguments": arguments}}
            for name, arguments in calls
        ]


@dataclass
class App:
    world: object
    crew: Crew = None
    native: bool = True
    hooks: dict | None = None
    conversations: dict | None = None

    def model(self, name):
        hosted = self.world.agents[name].hosted
        return Model(
            model="scripted",
            respond=lambda messages: self.world.respond(name, messages),
            native=lambda: self.native,
            additional_params={"tools": [{"type": driver.hosted_tool}]} if hosted else {},
        )

    def agent(self, name, **options):
        spec = self.world.agents[name]
        options = {
            "role": name,
            "tools": [tool(self.world.tools[known]) for known in spec.tools],
            "allow_delegation": bool(spec.passes_to or spec.delegates_to),
            **options,
        }
        return Agent(goal="Help.", backstory="You help.", llm=self.model(name), **options)

    def agents(self):
        return [self.agent(name) for name in self.world.agents]


def task(description="{request}", agent=None, **options):
    return Task(description=description, expected_output="An answer.", agent=agent, **options)


def show(chunk, shown):
    if chunk.chunk_type is StreamChunkType.TEXT:
        shown.append(chunk.content)


async def read_stream(starting, shown):
    stream = await starting
    async for chunk in stream:
        show(chunk, shown)
    return stream.result


# "text" is `kickoff` with a model that has no native tool calling.
STYLES = ("sync", "async", "stream", "text")
GAPS = {
    case: reason
    for reason, cases in {
        "A Crew has no pause for a tool's approval: its hooks and `human_input` wait in place.": (
            "test_a_pause_for_approval_is_no_hop",
            "test_an_app_that_is_rebuilt_during_a_pause_keeps_the_requests_constraints",
            "test_a_pause_that_was_renewed_outlasts_an_older_one",
            "test_corrections_are_counted_across_a_pause",
            "test_what_ran_and_what_was_spent_cross_a_pause",
            "test_a_pause_is_traced_as_one_and_as_no_error",
            "test_a_request_that_holds_a_pause_and_its_resume_is_finished",
            "test_a_tool_that_pauses_its_own_run_is_no_error",
            "test_another_guard_with_the_same_store_carries_the_request_on",
            "test_another_guard_with_no_store_warns_once",
        ),
        # test_outcomes.py checks what is traced in place of these two.
        "CrewAI gives a coworker's error to the agent that delegated, which goes on.": tuple(
            f"test_a_models_error_is_on_the_workflow_span[{style}-billing]" for style in STYLES
        ),
        "At `max_iter`, CrewAI forces an answer and raises nothing.": (
            "test_the_frameworks_own_limit_is_on_the_workflow_span",
        ),
        "The text protocol has one action to a model turn.": (
            "test_refusals_in_one_turn_spend_one_correction[text]",
            "test_calls_side_by_side_never_overspend_and_are_told_to_answer[text]",
        ),
        # These count how often a tool's body ran. test_endings.py checks the rest of each.
        "In the text protocol, CrewAI skips a call that repeats the last one.": (
            "test_a_call_is_not_repeated_for_ever_if_it[text-works]",
            "test_a_tool_loop_is_corrected[text]",
            "test_a_loop_of_delegations_is_told_to_answer[text]",
            "test_only_the_outermost_run_gives_the_last_answer[text]",
            "test_observing_corrects_nothing_and_gives_no_last_answer[text]",
        ),
        "In the text protocol, CrewAI runs a failing tool several times for one call.": (
            "test_a_call_is_not_repeated_for_ever_if_it[text-fails]",
        ),
    }.items()
    for case in cases
}


class CrewAIDriver(Driver):
    adapter = ADAPTER
    hosted_tool = "image_generation"
    styles = STYLES
    blocking = ("sync", "text")
    stores_tool_calls = False  # the app keeps the conversation, and gives it to the crew as text
    passes_by = "delegation"
    receivers_can_pass = False
    gaps = GAPS

    def team(self, world, *, hooks=False, stored=False, confirm=()):
        app = App(world, conversations={} if stored else None)
        agents = app.agents()
        app.crew = Crew(agents=agents, tasks=[task(agent=agents[0])])
        if hooks:
            app.hooks = {
                InterceptionPoint.PRE_MODEL_CALL: [lambda _: world.hooked.append("model")],
                InterceptionPoint.PRE_TOOL_CALL: [lambda _: world.hooked.append("tool")],
            }
        return app

    def pipeline(self, world):
        app = App(world)
        agents = app.agents()
        tasks = [task(f"Do {a.role}." if n else "{request}", a) for n, a in enumerate(agents)]
        app.crew = Crew(agents=agents, tasks=tasks)
        return app

    def supervisor(self, world):
        app = App(world)
        boss, *workers = app.agents()
        app.crew = Crew(
            agents=workers, manager_agent=boss, process=Process.hierarchical, tasks=[task()]
        )
        return app

    def limited(self, world):
        app = self.team(world)
        app.crew.agents[0].max_iter = 3
        return app

    def instrument(self, app, guard):
        app.crew = hopguard.instrument(app.crew, guard)
        return app

    def run(self, app, text, style, conversation=None):
        inputs = {"request": text}
        history = [] if app.conversations is None else app.conversations.get(conversation, [])
        if history:
            inputs["crew_chat_messages"] = json.dumps(history)
        redacting = hooked(redact, *(a.name for a in app.world.agents.values() if a.redacts))
        with redacting, scoped_hooks(app.hooks) if app.hooks else nullcontext():
            answer = self.kick_off(app, app.crew, inputs, style)
        if app.conversations is not None:
            turn = [{"role": "user", "content": text}, {"role": "assistant", "content": answer}]
            app.conversations[conversation] = history + turn
        return answer

    def run_with_picture(self, app, text, style):
        """Put it where a task's ``input_files`` go. Those need the package crewai-files."""

        def attach(context):
            context.messages[1]["files"] = {"receipt": b"picture"}

        with hooked(attach, app.world.entry.name):
            return self.run(app, text, style)

    def start(self, app, text, style, conversation):
        """The crew runs to its end, so there is never a pause to resume."""
        self.run(app, text, style, conversation)

    def ask_a_person(self):
        raise HumanFeedbackPending(PendingFeedbackContext("f1", "Support", "serve", None, "OK?"))

    def leave(self, app, text, style, when):
        crew, inputs = app.crew, {"request": text}
        crew.stream = style == "stream"
        if style == "async":
            self.cancel(crew.akickoff(inputs), when)
        else:
            with closing(crew.kickoff(inputs)) as stream:
                next(chunk for chunk in stream if when())

    def stored_calls(self, app, conversation):
        """What lasts between kickoffs is in the agents' own message lists."""
        executors = filter(None, (agent.agent_executor for agent in app.crew.agents))
        messages = [message for executor in executors for message in executor.messages]
        calls = [call["id"] for message in messages for call in message.get("tool_calls") or ()]
        return calls, [m["tool_call_id"] for m in messages if m["role"] == "tool"]

    def rebuild(self, app):
        rebuilt = self.team(app.world)
        rebuilt.hooks, rebuilt.conversations = app.hooks, app.conversations
        return rebuilt

    def kick_off(self, app, crew, inputs, style):
        app.native, crew.stream = style != "text", style.endswith("stream")
        if style == "async":
            return asyncio.run(crew.akickoff(inputs)).raw
        if style == "thread":
            return asyncio.run(crew.kickoff_async(inputs)).raw
        if style == "async-stream":
            return asyncio.run(read_stream(crew.akickoff(inputs), app.world.shown)).raw
        if style == "thread-stream":
            return asyncio.run(read_stream(crew.kickoff_async(inputs), app.world.shown)).raw
        output = crew.kickoff(inputs)
        if style == "stream":
            for chunk in output:
                show(chunk, app.world.shown)
            return output.result.raw
        return output.raw

    def run_many(self, app, texts, style):
        """A Crew keeps its inputs on itself, so CrewAI serves each user with a copy."""
        inputs = [{"request": text} for text in texts]
        if style == "async":
            return [output.raw for output in asyncio.run(app.crew.akickoff_for_each(inputs))]
        with ThreadPoolExecutor(len(texts)) as pool:
            return list(pool.map(lambda i: self.kick_off(app, app.crew.copy(), i, style), inputs))

    def run_copies(self, app, text, style):
        crew, inputs = app.crew, {"request": text}
        for twin in (crew.copy().copy(), copy.copy(crew), crew.model_copy()):
            self.kick_off(app, twin, inputs, style)
        crew.stream = style == "stream"
        if style == "async":
            asyncio.run(crew.akickoff_for_each([inputs]))
            asyncio.run(crew.kickoff_for_each_async([inputs]))
        else:
            for output in crew.kickoff_for_each([inputs, inputs]):
                list(output)
        return 5


driver = CrewAIDriver()
