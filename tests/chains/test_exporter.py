import gc
import io
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from hopguard import Constraint, Guard, NoRequest
from hopguard.telemetry import ChainExporter
from hopguard.telemetry._chains.chain import Span, Step
from tests.chains.team import provider_for, team


@pytest.fixture
def out(monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    return io.StringIO()


def lines(out):
    return out.getvalue().splitlines()


def test_a_healthy_request(out):
    team(provider_for(ChainExporter(out)))("b read")
    assert lines(out) == [
        "desk: a > b  finished after 1 hop",
        "├── a",
        "│   └── hands to b  hop 1",
        "└── b",
        "    └── calls read",
    ]


@pytest.mark.parametrize(
    ("mode", "text", "headline", "step"),
    [
        ("enforce", "b a b a", "stopped after 3", "hop 4  REFUSED hop_limit  possible ping-pong"),
        ("observe", "b a b a done", "finished after 4", "hop 4  OBSERVED hop_limit"),
        ("enforce", "erase", "finished after 0", "calls erase  REFUSED tool_blocked (C1)"),
        ("observe", "erase", "finished after 0", "calls erase  OBSERVED tool_blocked (C1)"),
        ("enforce", "z", "stopped after 0", "hands to z  hop 1  REFUSED unknown_receiver"),
        ("enforce", "b crash", "failed with ZeroDivisionError", "b  raised ZeroDivisionError"),
    ],
)
def test_what_went_wrong_is_drawn_where_it_happened(out, mode, text, headline, step):
    team(provider_for(ChainExporter(out)), mode=mode)(text)
    assert headline in lines(out)[0]
    assert step in out.getvalue()


def test_only_violations(out):
    ask = team(provider_for(ChainExporter(out, only_violations=True)))
    ask("b done")
    assert not lines(out)
    ask("erase")
    assert "tool_blocked" in out.getvalue()


def test_the_default_is_standard_error(capsys):
    team(provider_for(ChainExporter()))("done")
    stdout, stderr = capsys.readouterr()
    assert not stdout
    assert "desk: a" in stderr


def test_other_spans_link_ours_and_are_not_drawn(out):
    provider = provider_for(ChainExporter(out))
    guard = Guard(name="g", max_hops=1, tracer_provider=provider)
    search = guard.tool(lambda: None, name="search")
    worker = guard.agent(lambda: [search(), search()], name="worker")

    @guard.agent
    def boss():
        theirs = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "boss"}
        with provider.get_tracer("x").start_as_current_span("invoke_agent boss", attributes=theirs):
            worker()

    with guard.request("go"):
        boss()
    assert lines(out)[1:] == [
        "└── boss",
        "    ├── delegates to worker  hop 1",
        "    └── worker",
        "        └── calls search  x2",
    ]


def test_two_guards_open_at_once_get_a_chain_each(out):
    provider = provider_for(ChainExporter(out))
    outer, inner = (Guard(name=n, max_hops=1, tracer_provider=provider) for n in ("outer", "inner"))
    first = outer.agent(lambda: None, name="first")
    second = inner.agent(lambda: first(), name="second")
    with outer.request("go"), inner.request("go"):
        second()
    assert lines(out) == [
        "inner: second  finished after 0 hops",
        "└── second",
        "outer: first  finished after 0 hops",
        "└── first",
    ]


def test_concurrent_requests_in_one_trace_stay_apart(out):
    provider = provider_for(ChainExporter(out))
    ask = team(provider)
    with provider.get_tracer("x").start_as_current_span("batch") as batch:

        def job(text):
            with trace.use_span(batch):
                ask(text)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(job, ["b done", "c done"] * 20))
    drawings = out.getvalue().split("desk: ")[1:]
    assert len(drawings) == 40
    assert set(drawings) == {
        f"a > {x}  finished after 1 hop\n├── a\n│   └── hands to {x}  hop 1\n└── {x}\n"
        for x in "bc"
    }


def test_behind_a_batch_processor(out):
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(ChainExporter(out), max_export_batch_size=2))
    team(provider)("b c done")
    provider.shutdown()
    assert len(lines(out)) == 6


def test_a_call_outside_any_request_is_drawn_at_once(out):
    guard = Guard(name="g", max_hops=1, tracer_provider=provider_for(ChainExporter(out)))
    with pytest.raises(NoRequest):
        guard.tool(lambda: None, name="pay")()
    assert lines(out) == ["g: no request  stopped", "└── calls pay  REFUSED no_request"]


def test_a_request_that_never_ended_is_drawn_at_shutdown(out):
    provider = provider_for(ChainExporter(out))
    guard = Guard(name="g", max_hops=1, tracer_provider=provider)
    with guard.request("go"):
        guard.agent(lambda: None, name="a")()
        provider.shutdown()
        assert lines(out) == ["g: a  incomplete", "└── a"]


def test_names_are_text(out, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    name = "[red]x[/]:smile:\x1b]0;title\x07\x9b2J\u202e"
    team(provider_for(ChainExporter(out)), name="two\nlines")(name)
    assert r"[red]x[/]:smile:\x1b]0;title\x07\x9b2J\u202e" in out.getvalue()
    assert r"two\nlines" in out.getvalue()
    assert "\x1b]" not in out.getvalue()


def test_deep_delegation_still_fits(out):
    guard = Guard(name="g", max_hops=40, tracer_provider=provider_for(ChainExporter(out)))

    @guard.agent
    def again(left):
        return again(left - 1) if left else None

    with guard.request("go"):
        again(40)
    assert "delegates to again  hop 40" in out.getvalue()


def test_a_file_that_is_not_unicode_gets_ascii(out):
    file = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    team(provider_for(ChainExporter(file)), name="café")("done")
    assert file.buffer.getvalue().splitlines() == [rb"caf\xe9: a  finished after 0 hops", b"`-- a"]


def held():
    gc.collect()
    return sum(type(thing) is Span for thing in gc.get_objects())


def test_memory_is_bounded_and_a_loss_is_admitted(out):
    before = held()
    provider = provider_for(ChainExporter(out, max_spans=20))
    guard = Guard(name="g", max_hops=1, tracer_provider=provider)
    tool = guard.tool(lambda: None, name="t")
    with guard.request("go"):
        for _ in range(200):
            tool()
            provider.get_tracer("x").start_span("http").end()
        assert held() - before <= 40
    assert lines(out)[0].startswith("Dropped 180 spans")
    assert lines(out)[-1] == "└── calls t  x20"


def test_other_traffic_does_not_push_out_a_slow_request(out):
    provider = provider_for(ChainExporter(out, max_spans=5))
    guard = Guard(max_hops=1, constraints=[Constraint(id="C")], tracer_provider=provider)
    with guard.request("go"):
        guard.agent(lambda: None, name="early")()
        for _ in range(50):
            provider.get_tracer("x").start_span("http").end()
    assert lines(out)[1:] == ["└── early"]


def test_a_broken_pipe_does_not_end_the_app():
    reader, writer = os.pipe()
    os.close(reader)
    with io.TextIOWrapper(io.FileIO(writer, "w")) as file:
        assert team(provider_for(ChainExporter(file)))("b done").hops == 1


def test_rich_is_loaded_only_to_print():
    code = "import sys, hopguard; hopguard.Guard(max_hops=1); assert 'rich' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("mode", ["enforce", "observe"])
def test_an_agent_from_which_the_words_are_withheld(out, mode):
    team(provider_for(ChainExporter(out)), mode=mode, verbatim="withhold")("b done")
    assert lines(out)[-1] == "└── b  request withheld"


def test_steps_that_differ_only_in_what_enforcing_would_add_are_equal():
    assert Step("agent", "a", would_add=1) == Step("agent", "a", would_add=2, would_add_words=True)
