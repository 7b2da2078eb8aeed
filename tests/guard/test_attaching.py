"""The parts of `hopguard.adapters` with which every adapter attaches. They need no framework."""

import asyncio
import contextvars
import copy
import inspect
import pickle
import types

import pytest
from opentelemetry import context, trace
from opentelemetry.sdk.trace import TracerProvider

from hopguard import ConfigurationError, Guard
from hopguard.adapters import (
    Run,
    cannot_guard,
    holding,
    hosted_tool_names,
    patch,
    require,
    require_same_guard,
)
from hopguard.telemetry import AgentSpanProcessor


class Toy:
    def plain(self, text):
        return text


def shout(original, /, *args, **kwargs):
    return original(*args, **kwargs).upper() + "!"


def test_each_kind_of_function_is_wrapped_once():
    class Kinds(Toy):
        by_class = classmethod(lambda cls, text: text)
        static = staticmethod(lambda text: text)

    module = types.ModuleType("toy")
    module.function = lambda original: original
    hooks = [(Kinds, name, shout) for name in ("plain", "by_class", "static")]
    for _ in range(2):
        patch("toy", [*hooks, (module, "function", shout)])
    toy = Kinds()
    said = [toy.plain("a"), toy.by_class("a"), toy.static("a"), module.function(original="a")]
    assert (said, Toy().plain("a")) == (["A!"] * 4, "a")


def test_a_coroutines_wrapper_runs_at_the_call():
    class Slow:
        async def run(self, text):
            return text

    calls = []
    patch("toy", [(Slow, "run", lambda original, *args: calls.append(args[1]) or original(*args))])
    pending = Slow().run("a")
    assert calls == ["a"] == [asyncio.run(pending)]
    assert inspect.iscoroutinefunction(Slow().run)
    assert list(inspect.signature(Slow().run).parameters) == ["text"]


class Kept:
    def say(self):
        return "a"


def test_a_wrapped_method_can_be_copied_and_pickled():
    patch("toy", [(Kept, "say", shout)])
    for duplicate in (copy.copy, copy.deepcopy, lambda fn: pickle.loads(pickle.dumps(fn))):
        assert duplicate(Kept().say)() == duplicate(Kept.say)(Kept()) == "A!"


def test_nothing_is_wrapped_if_one_name_is_missing():
    with pytest.raises(ConfigurationError, match=r"version of toy has no Toy\.gone"):
        patch("toy", [(Toy, "plain", shout), (Toy, "gone", shout)])
    assert Toy().plain("a") == "a"


def test_a_missing_parameter_is_named():
    require("toy", Toy(), "plain", parameters=["text"])
    with pytest.raises(ConfigurationError, match=r"has no Toy\.plain\(prompt="):
        require("toy", Toy(), "plain", parameters=["text", "prompt"])


def test_only_another_guard_is_refused():
    first, second = Guard(name="first", max_hops=1), Guard(name="second", max_hops=1)
    require_same_guard("It", None, first)
    require_same_guard("It", first, first)
    with pytest.raises(ConfigurationError, match=r"It is already under .*'first'.*the same guard"):
        require_same_guard("It", first, second)


def test_what_cannot_be_guarded_is_refused_or_warned_of(caplog):
    with pytest.raises(ConfigurationError, match="It is live"):
        cannot_guard(Guard(max_hops=1), "It is live.")
    cannot_guard(Guard(max_hops=1, mode="observe"), "It is live.")
    assert "unguarded: It is live." in caplog.text


def test_a_block_that_ends_in_another_context_leaves_that_one_alone():
    user = contextvars.ContextVar("user", default=None)

    def stream():
        with holding(user, "first"):
            yield user.get()

    dropped = stream()
    assert contextvars.copy_context().run(next, dropped) == "first"
    with holding(user, "second"):
        dropped.close()
        assert user.get() == "second"
    assert user.get() is None


@pytest.mark.parametrize(
    ("spec", "names"),
    [
        ({"type": "web_search"}, ["web_search"]),
        ({"type": "web_search_20250305", "name": "web_search"}, ["web_search"]),
        ({"type": "function", "function": {"name": "drop"}}, ["drop"]),
        ({"type": "mcp", "allowed_tools": ["a", "b"]}, ["a", "b"]),
        ({"type": "mcp", "allowed_tools": {"tool_names": ["a"]}}, ["a"]),
        ({"type": "mcp", "allowed_tools": {"read_only": True}}, ["mcp"]),
        ({}, []),
    ],
)
def test_the_names_of_a_hosted_tool(spec, names):
    assert hosted_tool_names(spec) == names


def test_inside_keeps_the_frameworks_trace_context():
    provider = TracerProvider()
    provider.add_span_processor(AgentSpanProcessor())
    tracer, key = provider.get_tracer("toy"), context.create_key("toy")
    run = Run(Guard(max_hops=1, tracer_provider=provider), "Hello.")
    run.open()
    outer = run.start_agent("outer")
    inner = run.start_agent("inner", under=outer)
    with outer.inside(), tracer.start_as_current_span("theirs") as theirs:
        token = context.attach(context.set_value(key, "kept"))
        with inner.inside():
            assert context.get_value(key) == "kept"
            assert trace.get_current_span().name == "invoke_agent inner"
            assert tracer.start_span("model").attributes["gen_ai.agent.name"] == "inner"
        with run.inside(span=theirs):
            assert trace.get_current_span() is theirs
        context.detach(token)
    run.close()
