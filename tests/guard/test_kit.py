"""The adapter kit's own decisions, on a framework small enough to read."""

import asyncio
import copy
import functools
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from importlib import metadata

import pydantic
import pytest

from hopguard import ConfigurationError, Guard, UnknownReceiver
from hopguard.adapters import (
    Adapter,
    Frames,
    HostedTool,
    Patch,
    Recent,
    Run,
    arelay,
    copy_marks,
    made_by,
    mark,
    marks_of,
    relay,
)
from tests.pages import run as run_command
from tests.watching import TEXT


@pytest.fixture
def toy(monkeypatch):
    class Model:
        def say(self, text, loud=False, **more):
            return text, loud, more

    module = types.ModuleType("toy_parts")
    module.Model = Model
    monkeypatch.setitem(sys.modules, "toy_parts", module)
    return Model


def declare(*patches, **options):
    options = {"distribution": "toy", "tested": ">=1.2,<2", **options}
    return Adapter(
        accepts=made_by("toy"), attach=lambda app, guard: app, patches=patches, **options
    )


def shout(call, frame):
    return call.proceed(text=call["text"].upper() + frame)


SAY = Patch("toy_parts:Model.say", shout, reads=("text",), why="A test.")


def test_a_wrapper_runs_only_in_a_frame_and_passes_on_what_it_does_not_know(toy):
    adapter = declare(SAY)
    adapter.install()
    assert toy().say("a", new=1) == ("a", False, {"new": 1})
    with Frames(adapter).at("!"):
        assert toy().say("a", True, new=1) == toy().say(new=1, loud=True, text="a")
        assert toy().say("a", new=1) == ("A!", False, {"new": 1})
        with pytest.raises(TypeError, match="text"):
            toy().say()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"needs": ["toy_parts:Model._cast"]}, r"has no Model\._cast.*toy>=1.2,<2"),
        ({"needs": ["toy_gone:cast"]}, "has no toy_gone:cast"),
        ({"needs": ["toy_parts:Gone.x"], "companions": {"toy-parts": ">=3"}}, "toy-parts>=3"),
    ],
)
def test_a_missing_name_is_blamed_on_its_own_package_and_nothing_is_patched(toy, options, message):
    before = vars(toy)["say"]
    with pytest.raises(ConfigurationError, match=message):
        declare(SAY, **options).install()
    assert vars(toy)["say"] is before


def test_a_renamed_parameter_or_a_failed_import_is_refused_and_an_optional_target_is_not(toy):
    with pytest.raises(ConfigurationError, match=r"Model\.say\(prompt=\.\.\.\)"):
        declare(Patch(SAY.target, shout, reads=("prompt",), why="")).install()
    with pytest.raises(ConfigurationError, match=r"toy_gone.*toy>=1.2,<2"):
        declare(Patch(SAY.target, "toy_gone:shout", why="")).install()
    declare(Patch("toy_parts:Model.sing", shout, optional=True, why="")).install()
    assert not hasattr(toy, "sing")


def test_an_argument_that_another_wrapper_hides_is_never_guessed(toy):
    say = toy.say
    toy.say = lambda *args, **kwargs: say(*args, **kwargs)
    adapter = declare(SAY)
    adapter.install()
    with Frames(adapter).at("!"):
        assert toy().say(text="a")[0] == "A!"
        with pytest.raises(ConfigurationError, match=r"functools\.wraps"):
            toy().say("a")


def test_undoing_leaves_another_librarys_wrapper_and_a_second_install_adds_none(toy):
    adapter = declare(SAY)
    adapter.install()
    toy.say = theirs = functools.wraps(ours := toy.say)(lambda *args: ours(*args))
    adapter.uninstall()
    adapter.install()
    with Frames(adapter).at("!"):
        assert (vars(toy)["say"], toy().say("a")[0]) == (theirs, "A!")


@pytest.mark.parametrize(("version", "warnings"), [("1.2", 0), ("1.9.9rc1", 0), ("2.0", 1)])
def test_only_a_version_past_the_range_is_warned_of(monkeypatch, caplog, version, warnings):
    monkeypatch.setattr(metadata, "version", lambda name: version)
    declare().install()
    assert len(caplog.records) == warnings


def test_another_package_registers_an_adapter_through_an_entry_point(tmp_path):
    (tmp_path / "toy.py").write_text(
        "from hopguard.adapters import Adapter, made_by\n"
        "class Team: ...\n"
        "ADAPTER = Adapter(distribution='toy', accepts=made_by('toy'), attach=lambda a, g: 'ok')\n"
    )
    (info := tmp_path / "toy-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: toy\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[hopguard.adapters]\ntoy = toy:ADAPTER\n")
    code = "import hopguard as h, toy; print(h.instrument(toy.Team(), h.Guard(max_hops=1)))"
    assert run_command([sys.executable, "-c", code], tmp_path) == "ok\n"


def test_a_wrong_option_is_named():
    with pytest.raises(ConfigurationError, match="colour"):
        declare().instrument(object(), Guard(max_hops=1), colour="red")


class Crew(pydantic.BaseModel):
    size: int = 1


@pytest.mark.parametrize("make", [Crew, types.SimpleNamespace])
def test_a_mark_goes_along_with_copies_and_takes_one_guard_unless_shared(make):
    app, built, first, second = make(), make(), Guard(max_hops=1), Guard(max_hops=1)
    mark(app, first)
    copy_marks(app, built)
    for duplicate in (copy.copy(app), copy.deepcopy(app), built):
        assert [found.guard for found in marks_of(duplicate)] == [first]
    with pytest.raises(ConfigurationError, match="already under"):
        mark(app, second)
    mark(app, second, shared=True)
    assert [len(marks_of(one)) for one in (app, built, make())] == [2, 1, 0]


def test_a_frame_follows_the_request_into_a_pool_and_does_not_stay_there():
    frames = Frames(declare())
    with ThreadPoolExecutor(1) as pool:
        with Guard(max_hops=1).request(TEXT), frames.at("ours"):
            assert pool.submit(frames.get).result() == "ours"
        assert pool.submit(frames.get).result() is None


def logged(log, name):
    @contextmanager
    def block():
        log.append(f"<{name}")
        try:
            yield
        except BaseException as error:
            log.append(type(error).__name__)
            raise
        finally:
            log.append(f"{name}>")

    return block


def test_a_relay_keeps_its_reader_outside_each_step_and_its_end_is_no_error():
    log = []
    for item in relay([1], step=logged(log, "s"), whole=logged(log, "w")(), each=log.append):
        log.append(f"read {item}")
    assert log == ["<w", "<s", "s>", 1, "read 1", "<s", "s>", "<s", "s>", "w>"]


def test_an_async_relay_closes_its_source_when_the_reader_stops():
    log = []

    async def source():
        try:
            yield 1
        finally:
            log.append("closed")

    @asynccontextmanager
    async def whole():
        with logged(log, "w")():
            yield

    async def read_one():
        stream = arelay(source, step=logged(log, "s"), whole=whole())
        assert await anext(stream) == 1
        await stream.aclose()

    asyncio.run(read_one())
    assert log == ["<w", "<s", "s>", "<s", "closed", "s>", "GeneratorExit", "w>"]


def with_agent(guard, then):
    run = Run(guard, TEXT)
    return run.call(lambda: then(run.start_agent("a")))


def refuses(tool, **options):
    guard = Guard(max_hops=1, constraints=options.pop("constraints", ()))
    guard.declare("a", **options)
    try:
        with_agent(guard, lambda agent: agent.check_tools([tool]))
    except ConfigurationError:
        return True
    return False


@pytest.mark.parametrize(
    ("name", "tool"),
    [
        ("teleport", {"type": "teleport"}),
        ("teleport", HostedTool("teleport")),
        ("shell", {"type": "shell", "environment": {"type": "container_auto"}}),
        ("web_search", {"type": "web_search_preview"}),
        ("web_fetch", {"type": "web_fetch_20250910", "name": "web_fetch"}),
        ("google_search", {"googleSearch": {}, "function_declarations": []}),
        ("nova_grounding", {"systemTool": {"name": "nova_grounding"}}),
        ("drop", {"type": "mcp", "allowed_tools": ["drop"]}),
        ("shop", {"type": "namespace", "tools": [{"type": "mcp", "server_label": "shop"}]}),
    ],
)
def test_any_tool_that_is_not_known_to_be_local_is_hosted(name, tool):
    assert refuses(tool, constraints=[{"id": "C", "forbids": name}])
    assert refuses(tool, tools=["read"])
    assert not refuses(tool, tools=[name], constraints=[{"id": "C", "forbids": "pay"}])


@pytest.mark.parametrize(
    "tool",
    [
        {"type": "function", "function": {"name": "pay"}},
        {"name": "pay", "input_schema": {}},
        {"toolSpec": {"name": "pay"}},
        {"functionDeclarations": [{"name": "pay"}]},
        {"type": "bash_20250124", "name": "bash"},
        {"type": "shell", "environment": {"type": "local"}},
    ],
)
def test_a_rule_on_a_local_tool_is_left_to_the_gate(tool):
    assert not refuses(tool, tools=[], constraints=[{"id": "C", "forbids": "*"}])


def test_a_search_among_tools_need_not_be_listed_but_cannot_be_forbidden():
    assert not refuses({"type": "tool_search"}, tools=["read"])
    assert refuses({"type": "tool_search"}, constraints=[{"id": "C", "forbids": "tool_*"}])


def test_only_a_transfer_to_nobody_is_a_violation():
    def report(call, receivers=("Billing Desk",)):
        with_agent(Guard(max_hops=1), lambda a: a.failed_call(call, {}, receivers=receivers))

    for healthy in ("transfer_to_billing_desk", "made_up"):
        report(healthy)
    report("transfer_to_savings", receivers=None)  # it exists, and only its arguments are wrong
    report("transfer_to_checking", receivers=())
    with pytest.raises(UnknownReceiver, match="'shipping'"):
        report("transfer_to_shipping")


def test_a_renewed_key_outlasts_an_older_one():
    recent = Recent(2)
    for key in "abac":
        recent.put(key, key)
    assert [recent.get(key) for key in "abc"] == ["a", None, "c"]


def test_looking_for_an_adapter_imports_no_framework(tmp_path):
    code = (
        "import sys; from hopguard.adapters._kit.registry import adapters; n = len([*adapters()]);"
        "print(n, {'celery', 'httpx', 'agents', 'langgraph', 'crewai'} & set(sys.modules))"
    )
    assert run_command([sys.executable, "-c", code], tmp_path) == "13 set()\n"
