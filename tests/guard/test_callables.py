"""The decorators on every kind of callable."""

import asyncio
import copy
import functools
import gc
import inspect
import pickle
import typing
from collections.abc import Iterable

import pytest
from pydantic import TypeAdapter, validate_call

from hopguard import (
    ConfigurationError,
    Guard,
    Handoff,
    HandoffPackage,
    HopLimitExceeded,
    NoRequest,
    ToolBlocked,
    current,
)
from tests.watching import TEXT, relay

KINDS = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
decorators = pytest.mark.parametrize("decorator", ["agent", "tool", "workflow"])
SPAN = {"agent": "invoke_agent", "tool": "execute_tool", "workflow": "invoke_workflow"}


def plain(task: str, n: int = 1) -> str:
    """Docs."""
    return task * n


async def coroutine(task: str, n: int = 1) -> str:
    """Docs."""
    return task * n


def generator(task: str, n: int = 1):
    """Docs."""
    yield task * n


async def async_generator(task: str, n: int = 1):
    """Docs."""
    yield task * n


class Sync:
    def __call__(self, task: str, n: int = 1):
        return task * n


class Async:
    async def __call__(self, task: str, n: int = 1):
        return task * n


FUNCTIONS = [plain, coroutine, generator, async_generator]
CALLABLES = [
    *FUNCTIONS,
    *(functools.partial(fn, n=1) for fn in FUNCTIONS),
    *(functools.wraps(fn)(lambda *a, fn=fn, **k: fn(*a, **k)) for fn in FUNCTIONS),
    Sync(),
    Async(),
    Sync().__call__,
    Async().__call__,
]


def finish(result):
    async def drain():
        return [item async for item in result][-1]

    if inspect.isasyncgen(result):
        return asyncio.run(drain())
    if inspect.isgenerator(result):
        return list(result)[-1]
    return asyncio.run(result) if inspect.iscoroutine(result) else result


@decorators
@pytest.mark.parametrize("fn", CALLABLES)
def test_it_looks_and_works_as_before(decorator, fn, telemetry):
    guard = telemetry.guard()
    guarded = getattr(guard, decorator)(fn)
    assert inspect.signature(guarded) == inspect.signature(fn)
    assert guarded.__doc__ == fn.__doc__
    assert getattr(guarded, "__name__", None) == getattr(fn, "__name__", None)
    assert [is_kind(guarded) for is_kind in KINDS] == [is_kind(fn) for is_kind in KINDS]
    assert not isinstance(guarded, Iterable)
    if isinstance(fn, Async):
        assert inspect.iscoroutinefunction(guarded.__call__)
    with guard.request(TEXT):
        assert finish(guarded("x", n=2)) == finish(guarded.__call__("xx")) == "xx"
    steps = [name for name in telemetry.names if name.startswith(SPAN[decorator])]
    assert (len(steps), telemetry.unfinished) == (1 if decorator == "workflow" else 2, 0)


@pytest.mark.parametrize("fn", CALLABLES)
def test_a_blocked_tool_of_any_kind_raises(fn):
    guard = Guard(max_hops=1, constraints=[{"id": "C1", "forbids": "t*"}])
    guarded = guard.tool(fn, name="tool")
    for call in (guarded, guarded.__call__, copy.deepcopy(guarded), functools.partial(guarded)):
        with guard.request(TEXT), pytest.raises(ToolBlocked):
            finish(call("x"))


@decorators
def test_schema_builders_see_no_difference(decorator):
    guard = Guard(max_hops=1)
    guarded = getattr(guard, decorator)(plain)
    assert TypeAdapter(guarded).json_schema() == TypeAdapter(plain).json_schema()
    with guard.request(TEXT):
        assert validate_call(guarded)("x", "2") == "xx"


@decorators
@pytest.mark.parametrize("fn", [plain, Async()])
def test_annotations_survive_a_look_at_the_class(decorator, fn):
    """From Python 3.12, a check against any runtime protocol takes this look."""
    fn.__annotations__ = hints = {"task": str, **getattr(fn, "__annotations__", {})}
    guarded = getattr(Guard(max_hops=1), decorator)(fn)
    for base in type(guarded).__mro__:
        getattr(base, "__annotations__", None)
    assert guarded.__annotations__ == hints
    guarded.__annotations__ = changed = dict(hints)
    assert guarded.__annotations__ is fn.__annotations__ is changed


@decorators
def test_methods_in_either_order(decorator, telemetry):
    guard = telemetry.guard(max_hops=20)
    decorate = getattr(guard, decorator)

    class Desk:
        @decorate
        def method(self, task):
            return self

        @classmethod
        @decorate
        def class_inside(cls, task):
            return cls

        @decorate
        @classmethod
        def class_outside(cls, task):
            return cls

        @staticmethod
        @decorate
        def static_inside(task):
            return None

        @decorate
        @staticmethod
        def static_outside(task):
            return None

    class Sub(Desk):
        pass

    desk = Sub()
    expected = {"method": desk, "class_inside": Sub, "class_outside": Sub}
    names = [*expected, "static_inside", "static_outside"]
    for name in names:
        assert list(inspect.signature(getattr(desk, name)).parameters) == ["task"]
        before = len(telemetry.spans)
        with guard.request(TEXT):
            assert getattr(desk, name)("x") is expected.get(name)
            assert getattr(Sub, name)(*[desk][: name == "method"], task="x") is expected.get(name)
        steps = [] if decorator == "workflow" else [f"{SPAN[decorator]} {name}"] * 2
        assert telemetry.names[before:-1] == steps


def test_a_name_can_come_from_self():
    guard = Guard(max_hops=3, agents=["a", "b", "c"])

    class Worker:
        def __init__(self, name):
            self.name = name

        @guard.agent(name_from="self.name")
        def work(self, task):
            return current().path

        def __call__(self, task):
            return current().path

    with guard.request(TEXT):
        Worker("a").work("")
        guard.agent(Worker("b").__call__, name_from="self.name")("")
        assert guard.agent(Worker("c"), name_from="self.name")("") == ("a", "b", "c")


@pytest.mark.parametrize(
    "annotation",
    [
        HandoffPackage,
        HandoffPackage | None,
        typing.Optional["HandoffPackage"],
        typing.Annotated[HandoffPackage, "x"],
        "hopguard.HandoffPackage | None",
        "Optional[HandoffPackage]",
    ],
)
@pytest.mark.parametrize("mode", ["enforce", "observe"])
def test_a_package_parameter_is_filled_and_hidden(annotation, mode):
    guard = Guard(max_hops=1, mode=mode)

    def work(self, package, task: str, n: int = 1, *rest: int, **more: int):
        return package.request, task, n, rest, more

    work.__annotations__["package"] = annotation
    guarded = guard.agent(work)
    method = type("Desk", (), {"work": guarded})().work
    assert list(inspect.signature(method).parameters) == ["task", "n", "rest", "more"]
    assert "package" not in typing.get_type_hints(guarded)
    with guard.request(TEXT):
        assert method("x", 2, 3, k=4) == (TEXT, "x", 2, (3,), {"k": 4})
        assert method(task="x", package="forged") == (TEXT, "x", 1, (), {})


module_guard = Guard(max_hops=1)


@module_guard.tool
def module_tool():
    pass


def test_a_decorated_function_pickles_by_name():
    assert pickle.loads(pickle.dumps(module_tool)) is module_tool


def test_decorating_twice_counts_once(telemetry):
    guard = telemetry.guard(max_hops=0)
    with guard.request(TEXT):
        guard.agent(guard.agent(plain, name="a"))("x")
        guard.tool(guard.tool(plain, name="t"))("x")
    assert telemetry.names == ["invoke_agent a", "execute_tool t", "invoke_workflow agents"]


@decorators
def test_send_throw_and_close_reach_a_generator(decorator, telemetry):
    guard, log = telemetry.guard(), []

    @getattr(guard, decorator)
    def talk(task):
        try:
            log.append((yield 1))
            try:
                yield 2
            except KeyError:
                yield 3
            return "result"
        finally:
            log.append("closed")

    with guard.request(TEXT):
        steps = talk("x")
        assert [next(steps), steps.send("sent"), steps.throw(KeyError())] == [1, 2, 3]
        with pytest.raises(StopIteration, match="result"):
            next(steps)
        steps = talk("x")
        next(steps), steps.close()
        steps = talk("x")
        with pytest.raises(ValueError):
            next(steps), steps.throw(ValueError())
    assert (log, telemetry.unfinished) == (["sent", "closed", "closed", "closed"], 0)


@decorators
def test_send_throw_and_close_reach_an_async_generator(decorator, telemetry, caplog):
    guard, log = telemetry.guard(), []

    @getattr(guard, decorator)
    async def talk(task):
        try:
            log.append((yield 1))
            try:
                yield 2
            except KeyError:
                yield 3
        finally:
            await asyncio.sleep(0)
            log.append("closed")

    async def main():
        async with guard.request(TEXT):
            steps = talk("x")
            got = [await anext(steps), await steps.asend("sent"), await steps.athrow(KeyError())]
            await steps.aclose()
            abandoned = talk("x")
            await anext(abandoned)
            return got, abandoned  # the event loop closes it as it shuts down

    assert asyncio.run(main())[0] == [1, 2, 3]
    assert (log, telemetry.unfinished, caplog.text) == (["sent", "closed", "closed"], 0, "")


def test_a_generator_may_yield_or_return_its_handoff():
    guard = Guard(max_hops=2)

    @guard.agent
    def a(task):
        yield "thinking"
        return Handoff("b", "returned")

    @guard.agent
    async def b(task):
        yield current().reason
        yield Handoff("a")

    with pytest.raises(HopLimitExceeded) as caught, guard.request(TEXT) as request:
        assert list(a("")) == ["thinking"]
        assert finish(b("")) == Handoff("a")
        assert request.hops == 2
        list(a(""))
    assert caught.value.path == tuple("abab")


def test_a_receiver_may_start_while_the_generator_that_yielded_to_it_is_open():
    guard = Guard(max_hops=2)
    b, c = relay(guard, "b"), relay(guard, "c")

    @guard.agent
    def a(task):
        yield Handoff("b")

    with guard.request(TEXT):
        for _ in a(""):
            b()
            assert c(then=current).path == tuple("abc")


@decorators
def test_cancellation_passes_through_and_ends_spans(decorator, telemetry):
    guard = telemetry.guard()

    @getattr(guard, decorator)
    async def wait(task):
        await asyncio.Event().wait()

    async def main():
        async with guard.request(TEXT) as request:
            task = asyncio.ensure_future(wait("x"))
            await asyncio.sleep(0)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
        return request

    assert asyncio.run(main()).violations == ()
    assert telemetry.unfinished == 0 and all(span.status.is_ok for span in telemetry.spans)


@decorators
def test_an_interrupt_passes_through_even_a_tripped_request(decorator, telemetry):
    guard = telemetry.guard(max_hops=0)

    @getattr(guard, decorator)
    def work(task):
        with pytest.raises(KeyError):
            relay(guard, "a")(then=Handoff("nobody")) if decorator != "agent" else {}[0]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), guard.request(TEXT):
        work("x")
    assert telemetry.unfinished == 0 and current() is None


@pytest.mark.parametrize("fn", [fn for fn in CALLABLES[:12] if fn.__doc__ and fn is not plain])
@pytest.mark.filterwarnings("error")
def test_a_result_that_is_closed_unused_leaves_nothing_open(fn, telemetry):
    guard = telemetry.guard()
    with guard.request(TEXT):
        result = guard.agent(fn)("x")
    if inspect.isasyncgen(result):
        asyncio.run(_aclose(result))
    elif not isinstance(result, str):
        result.close()
    if not inspect.isgenerator(result):
        del result
        gc.collect()
    assert telemetry.unfinished == 0 and "invoke_workflow agents" in telemetry.names


async def _aclose(steps):
    await steps.aclose()


def test_what_a_plain_function_returns_is_guarded_until_it_finishes():
    guard = Guard(max_hops=1)

    async def later():
        return Handoff("ghost", reason=current().receiver)

    with pytest.raises(KeyError, match="Reason given: 'a'"), guard.request(TEXT):
        asyncio.run(guard.agent(lambda task: later(), name="a")(""))


def test_a_coroutine_called_outside_a_request_does_not_join_the_one_that_awaits_it():
    guard = Guard(max_hops=1)
    call = guard.agent(coroutine)("x")
    with guard.request(TEXT), pytest.raises(NoRequest):
        asyncio.run(call)


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda g: g.agent("billing"), "name='billing'"),
        (lambda g: g.tool(object()), "below the framework's"),
        (lambda g: g.tool(type("Tool", (Sync,), {"args_schema": {}})()), "below the framework's"),
        (lambda g: g.tool(lambda: None), "lambda"),
        (lambda g: g.tool(plain, name=""), "a name"),
        (lambda g: g.agent(plain, prompt="question"), "task, n"),
        (lambda g: g.agent(plain, name_from="task"), "agents="),
        (lambda g: g.agent(plain, name="a", name_from="task"), "not both"),
        (lambda g: g.agent(plain, verbatim="yes"), "'restore'"),
        (lambda g: g.agent(plain, hand_to=["x"]), "not an agent option"),
        (lambda g: g.agent(plain, tools="get_*"), "a list"),
        (lambda g: g.agent(plain, tools=[""]), "a list of names"),
        (lambda g: g.agent(plain, tools=[plain]), "a list of names"),
        (lambda g: g.workflow(lambda question: None), "prompt="),
        (lambda g: g.workflow(plain)(17), "not int"),
        (lambda g: g.request(None), "str"),
        (lambda g: g.request("x", earlier="before"), "list"),
        (lambda g: g.request("x", earlier=[{}]), "str"),
        (lambda g: g.request("x", constraints={"id": "C1"}), "list"),
        (lambda g: g.request("x", constraints=["C1"]), "not str"),
        (lambda g: g.request("x", constraints=[{"id": "C1", "forbid": "x"}]), "'C1': forbid"),
        (lambda g: g.request("x", constraints=[{"id": "C1", "forbids": "a, b"}]), "one tool"),
        (lambda g: g.request("x", constraints=[{"id": "C1", "forbids": "a "}]), "one tool"),
        (lambda g: g.request("x", constraints=[{"id": "C1", "forbids": ""}]), "one tool"),
        (lambda g: g.request("x", constraints=[{"id": " "}]), "empty"),
        (lambda g: g.request("x", constraints=[{"id": "C", "unless_approved": True}]), "a tool"),
        (lambda g: g.request("x", constraints=[{"id": "C"}, {"id": "C", "forbids": "x"}]), "Two"),
        (lambda g: Guard(max_hops=-1), "max_hops"),
        (lambda g: Guard(max_hops=True), "max_hops"),
        (lambda g: Guard(max_hops=1, max_total_hops=-1), "max_total_hops"),
        (lambda g: Guard(max_hops=1, max_repeats=0), "max_repeats"),
        (lambda g: Guard(max_hops=1, mode="watch"), "mode"),
        (lambda g: Guard(max_hops=1, verbatim="on"), "verbatim"),
        (lambda g: Guard(max_hops=1, name=""), "name"),
        (lambda g: Guard(max_hops=1, agents="billing"), "a list"),
        (lambda g: Guard(max_hops=1, before_handoff=coroutine), "nothing awaits"),
        (lambda g: Guard(max_hops=1, approval_timeout=0), "seconds"),
    ],
)
def test_misuse_is_reported_early(misuse, words):
    with pytest.raises(ConfigurationError) as caught:
        misuse(Guard(max_hops=1))
    assert words in str(caught.value)


def test_the_stated_limits_on_a_request():
    guard = Guard(max_hops=1, constraints=[{"id": "own"}])
    many = [{"id": f"C{n}"} for n in range(10_001)]
    with guard.request("x" * 1_000_000, constraints=many[:9_999]) as request:
        assert (len(request.text), len(request.constraints)) == (1_000_000, 10_000)
        with pytest.raises(ValueError, match="10,000"):
            request.add_constraint(many[-1])
    with pytest.raises(ValueError, match="1,000,000"):
        guard.request("x" * 1_000_001)
    with pytest.raises(ValueError, match="10,000"):
        guard.request("x", constraints=many)
