"""`hopguard report` under spans="handoffs", and on runs that failed without saying so."""

import asyncio
from contextlib import suppress

import pytest
from opentelemetry.exporter.otlp.json.file.trace_exporter import FileSpanExporter

from hopguard import Budget, Guard
from hopguard.telemetry._control_flow import declare_control_flow
from tests.chains.shop import fan_out, shop
from tests.chains.team import provider_for, team


@pytest.fixture
def trace(tmp_path):
    def run(app, spans):
        provider = provider_for(FileSpanExporter(tmp_path / spans))
        app(provider, spans=spans)
        provider.shutdown()
        return tmp_path / spans

    return run


def desk(mode):
    def app(provider, **options):
        ask = team(provider, mode=mode, **options)
        for text in ("read", "b erase", "b c done", "b a b a b done", "b crash"):
            ask(text)

    return app


def store(mode):
    def app(provider, **options):
        limits = {"max_tool_repeats": 2, "max_hops": 2, "budget": Budget(tool_calls=4)}
        guard, ask = shop(provider, mode=mode, corrections=1, **limits, **options)
        for text in ("1 2", "1 1 1 1", "1 2 3 4 5", ">back", "?nobody ?helper"):
            ask(text)
        fan_out(guard, as_agent=False)

    return app


def shared(found):
    for item in (*found["chains"], *found["violations"]):
        item.update(trace_id=None, start_unix_nano=None)
    return found | dict.fromkeys(["would_add", "would_add_unknown", "handoffs_only", "tools"])


@pytest.mark.parametrize("mode", ["enforce", "observe"])
@pytest.mark.parametrize("app", [desk, store])
def test_the_figures_are_those_of_a_full_trace(trace, report, app, mode):
    few, full = (report(trace(app(mode), spans)) for spans in ("handoffs", "all"))
    assert (few["handoffs_only"], full["handoffs_only"]) == (full["requests"], 0)
    assert shared(few) == shared(full)


def test_what_enforcing_would_add_is_unknown_and_not_zero(trace, report, command):
    few, full = (trace(store("observe"), spans) for spans in ("handoffs", "all"))
    found = report(few)
    assert (found["would_add"], found["would_add_unknown"]) == (None, found["requests"])
    assert report(few, full)["would_add"] == report(full)["would_add"]
    out = " ".join(command("report", few).out.split())
    assert "it is not known what enforcing would add" in out
    assert "to no agent's prompt" not in out and "older hopguard" not in out


def test_the_drawing_names_who_acted(trace, command):
    out = command("report", trace(desk("enforce"), "handoffs")).out
    assert "desk: a > b  finished after 1 hop  handoffs only" in out
    assert "── a hands to b  hop 1\n└── b calls erase  REFUSED tool_blocked (C1)" in out


@pytest.mark.parametrize("retried", [False, True])
def test_a_request_whose_last_agent_failed_is_not_healthy(trace, report, retried):
    def app(provider, spans):
        guard = Guard(max_hops=3, tracer_provider=provider)
        agent = guard.agent(lambda number: 1 / number, name="a")
        with guard.request("Divide."):
            with suppress(ZeroDivisionError):
                agent(0)
            if retried:
                agent(1)

    assert report(trace(app, "all"))["healthy"] == retried


def test_an_error_counts_though_the_status_was_reset(trace, report):
    path = trace(lambda provider, spans: team(provider)("b crash"), "all")
    assert '"code":2' in path.read_text()
    path.write_text(path.read_text().replace('"code":2', '"code":1'))
    assert (report(path)["outcomes"], report(path)["healthy"]) == ({"failed": 1}, 0)


class AsksAPerson(Exception):
    pass


declare_control_flow(AsksAPerson)


@pytest.mark.parametrize("spans", ["all", "handoffs"])
@pytest.mark.parametrize(
    ("ending", "outcome", "healthy"),
    [(asyncio.CancelledError, "cancelled", 0), (AsksAPerson, "paused", 1)],
)
def test_a_request_that_did_not_reach_its_end(trace, report, spans, ending, outcome, healthy):
    def app(provider, spans):
        guard = Guard(max_hops=3, spans=spans, tracer_provider=provider)

        @guard.agent
        def a():
            raise ending

        with suppress(ending), guard.request("Go."):
            a()

    found = report(trace(app, spans))
    assert (found["outcomes"], found["healthy"]) == ({outcome: 1}, healthy)
