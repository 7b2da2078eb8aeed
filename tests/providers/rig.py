"""The providers, and the three ways in which a list passes through the guard."""

from contextlib import contextmanager
from itertools import groupby
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage

from hopguard import Guard
from hopguard.adapters import Run, formats
from tests.providers import judges, writers
from tests.providers.conversations import User

GUARDS = {"id": "G1", "description": "<the guard's rule>"}
REQUESTS = {"id": "R1", "description": "<the request's rule>"}
ROUTES = ["separate", "merged", "adapter"]


class Provider(NamedTuple):
    writer: Any
    judge: Any
    format: Any
    instructions: str | None = None  # for an API that takes them apart from the list

    def write(self, events):
        if self.writer is writers.bedrock:  # it takes no two user messages in a row
            runs = [list(run) for _, run in groupby(events, type)]
            events = [e for run in runs for e in (run[-1:] if isinstance(run[0], User) else run)]
            while events and not isinstance(events[0], User):
                del events[0]
        return [message for event in events for message in self.writer(event)]


APART = "<instructions>"
PROVIDERS = {
    "chat": Provider(writers.openai_chat, judges.mistral, formats.OPENAI_CHAT),
    "chat-objects": Provider(writers.openai_chat_objects, judges.openai_chat, formats.OPENAI_CHAT),
    "responses": Provider(
        writers.openai_responses, judges.openai_responses, formats.OPENAI_RESPONSES, APART
    ),
    "responses-objects": Provider(
        writers.openai_responses_objects, judges.openai_responses, formats.OPENAI_RESPONSES
    ),
    "anthropic": Provider(writers.anthropic, judges.anthropic, formats.ANTHROPIC, APART),
    "anthropic-objects": Provider(writers.anthropic_objects, judges.anthropic, formats.ANTHROPIC),
    "gemini": Provider(writers.gemini, judges.gemini, formats.GEMINI),
    "gemini-objects": Provider(writers.gemini_objects, judges.gemini, formats.GEMINI, APART),
    "bedrock": Provider(writers.bedrock, judges.bedrock, formats.BEDROCK, APART),
    "langchain-chat": Provider(writers.langchain, judges.langchain_chat, formats.LANGCHAIN),
    "langchain-anthropic": Provider(
        writers.langchain_anthropic, judges.langchain_anthropic, formats.LANGCHAIN
    ),
    "langchain-responses": Provider(
        writers.langchain_responses, judges.langchain_responses, formats.LANGCHAIN
    ),
}


class Sent(NamedTuple):
    messages: list
    instructions: str | None = None

    def on_the_wire(self):
        """LangChain gives each new message a random ID, which no provider is sent."""
        return [
            message.model_copy(update={"id": None}) if isinstance(message, BaseMessage) else message
            for message in self.messages
        ]

    def starts(self, later):
        same = later.on_the_wire()[: len(self.messages)] == self.on_the_wire()
        return same and later.instructions == self.instructions


@contextmanager
def receiver(provider, route, turns, *, rules=(GUARDS,), history=None, picture=False, first=False):
    """Yield a function that takes what an agent is given, and returns what its model is sent."""
    *earlier, text = turns
    guard = Guard(
        max_hops=9,
        constraints=[rule for rule in rules if rule is GUARDS],
        layout="merged" if route == "merged" else "separate",
        earlier_turns=len(earlier),
        attachments=True,
    )
    own = [rule for rule in rules if rule is not GUARDS]
    asked = provider.write([User(text, picture)])
    options = {"history": history} if history else {}
    with guard.request(text, earlier=earlier, constraints=own):
        run = Run(guard, text)
        run.open()
        try:
            run.notice(asked, provider.format)
            if route == "adapter":
                guard.declare("receiver", **options)
                sender = None if first else run.start_agent("sender")
                agent = run.start_agent("receiver", after=sender)
                yield lambda messages, instructions=provider.instructions: Sent(
                    *agent.before_model(messages, provider.format, instructions=instructions)
                )
                return
        finally:
            run.close()
        if not first:
            guard.agent(lambda: None, name="sender")()
        agent = guard.agent(lambda messages: list(messages), name="receiver", **options)
        yield lambda messages, instructions=None: Sent(agent(messages))


def role(message):
    message = judges.plain(message)
    label = message.get("role") or message.get("type")
    return {"human": "user", "ai": "assistant", "model": "assistant"}.get(label, label)


def strings(value):
    if isinstance(value, (dict, list, tuple)):
        items = value.values() if isinstance(value, dict) else value
        return [text for item in items for text in strings(item)]
    return [value] if isinstance(value, str) else []


def text_of(messages):
    return "\n".join(strings(judges.plain(list(messages))))


def has_picture(message):
    return any(form in str(judges.plain(message)) for form in (writers.PNG, "PNG"))


def still_read(messages):
    """The provider reads nothing before a compaction."""
    marks = [n for n, message in enumerate(messages) if "compaction" in text_of([message])]
    return messages[max(marks, default=0) :]
