"""An agent's rules hold for the tools that it asks for, and for the streams that it returns."""

import asyncio
import functools
import io
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from hopguard import Guard, ToolBlocked
from tests.guard.styles import tools
from tests.watching import TEXT, relay


@dataclass(slots=True)
class Pick:
    tool: str


SHAPES = {
    "chat": lambda name: {"tool_calls": [{"function": {"name": name}}]},
    "object": lambda name: SimpleNamespace(content=[SimpleNamespace(type="tool_use", name=name)]),
    "record": lambda name: ("Let me see.", [Pick(name)]),
}


class Chunks:
    model = "small"

    def __init__(self, items):
        self._items = items

    def __iter__(self):
        return self

    def __next__(self):
        return next(self._items)

    def __enter__(self):
        return self

    def __exit__(self, *_): ...

    def close(self):
        self._items.close()


class AsyncChunks:
    def __init__(self, items):
        self._items = items

    def __aiter__(self):
        return self._items


def traced(function):
    """Like another tracer's decorator, it gives its own object for a generator."""

    @functools.wraps(function)
    def wrapper(*args):
        items = function(*args)
        return AsyncChunks(items) if hasattr(items, "asend") else Chunks(items)

    return wrapper


def read(stream):
    async def collect():
        return [item async for item in stream]

    return asyncio.run(collect()) if hasattr(stream, "__aiter__") else list(stream)


@pytest.fixture
def guard():
    return Guard(max_hops=3)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_apps_loop_runs_only_the_picks_that_the_agent_may_call(guard, shape, caplog):
    ran, look, refund = tools(guard, "look", "refund")
    faq, billing = relay(guard, "faq", tools=["look"]), relay(guard, "billing")
    with guard.request(TEXT):
        faq(then=[SHAPES[shape]("look"), SHAPES[shape]("refund")])
        look()
        with pytest.raises(ToolBlocked, match="'faq' may not"):
            refund()
        billing(then=SHAPES[shape]("refund"))
        refund()
    assert ran == ["look", "refund"] and "did not apply" not in caplog.text


def test_a_pick_may_be_the_tool_itself(guard):
    refund = guard.tool(lambda: "refunded", name="refund")
    with guard.request(TEXT), pytest.raises(ToolBlocked):
        relay(guard, "faq", tools=[])(then=[refund])[0]()


@pytest.mark.parametrize("picked", ["refund", "look"])
def test_an_agent_may_call_what_its_delegate_may_not(guard, picked, caplog):
    ran, refund = tools(guard, "refund")
    faq = relay(guard, "faq", tools=[])
    with guard.request(TEXT):
        relay(guard, "boss")(then=lambda: (faq(then=Pick(picked)), refund()))
    assert (ran, "did not apply" in caplog.text) == (["refund"], picked == "refund")


def test_a_tool_that_no_agent_is_seen_to_pick_runs_with_one_warning(guard, caplog):
    ran, refund = tools(guard, "refund")
    with guard.request(TEXT):
        relay(guard, "sorter", tools=[])(then={"intent": "refund"})
        refund(), refund()
    assert len(ran) == 2
    assert caplog.text.count("'refund' ran after 'sorter' had returned") == 1


@pytest.mark.parametrize("name", ["look", "refund"])
@pytest.mark.parametrize("kind", ["object", "async", "map", "awaited"])
def test_a_lazy_stream_keeps_its_agents_tools(guard, kind, name):
    ran, tool = tools(guard, name)

    async def later():
        yield tool()

    async def awaited(task):
        return later()

    make = {
        "object": lambda task: Chunks(tool() for _ in "a"),
        "async": lambda task: AsyncChunks(later()),
        "map": lambda task: map(tool, "a"),
        "awaited": awaited,
    }
    faq = guard.agent(make[kind], name="faq", tools=["look"])
    with guard.request(TEXT) as request:
        stream = asyncio.run(faq(TEXT)) if kind == "awaited" else faq(TEXT)
        try:
            read(stream)
        except ToolBlocked as error:
            assert error.sender == "faq"
    assert (ran, len(request.violations)) == ((["look"], 0) if name == "look" else ([], 1))


def test_such_a_stream_is_still_the_apps_object(guard):
    faq, file = relay(guard, "faq", tools=[]), io.StringIO("a\nb\n")
    with guard.request(TEXT):
        with faq(then=Chunks(c for c in "ab")) as stream:
            assert (isinstance(stream, Chunks), stream.model, next(stream)) == (True, "small", "a")
        stream.close()
        assert list(stream) == []
        assert next(faq(then=file)) == "a\n"
        assert relay(guard, "free")(then=file) is file
    assert file.read() == "b\n"


@pytest.mark.parametrize("is_async", [False, True])
def test_a_traced_generator_holds_its_request_open_until_it_is_read(telemetry, is_async):
    guard = telemetry.guard()
    triage = relay(guard, "triage")

    def stream(task):
        yield triage(task, "A chunk.")

    async def async_stream(task):
        yield triage(task, "A chunk.")

    chunks = guard.workflow(traced(async_stream if is_async else stream))(TEXT)
    assert not telemetry.spans
    assert read(chunks) == ["A chunk."]
    assert telemetry.names == ["invoke_agent triage", "invoke_workflow agents"]


def test_closing_a_traced_generator_runs_its_clean_up_in_the_request(telemetry):
    guard = telemetry.guard()
    ran, tidy = tools(guard, "tidy")

    @guard.workflow
    @traced
    def stream(task):
        try:
            yield "a"
        finally:
            tidy()

    stream(TEXT).close()
    next(chunks := stream(TEXT))
    chunks.close()
    assert (ran, telemetry.unfinished) == (["tidy"], 0)
