"""`hopguard report` on a real Jaeger."""

import json
import urllib.request
from contextlib import suppress
from urllib.error import HTTPError

import pytest
from opentelemetry.exporter.zipkin.json import ZipkinExporter
from opentelemetry.sdk.resources import Resource

from hopguard import Guard
from hopguard.telemetry._services import ServicePerAgentExporter
from tests.chains.team import provider_for, team
from tests.observability import servers

REQUESTS = ["b done", "b c erase", "b a b a"]


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with servers.stack(tmp_path_factory.mktemp("stack")) as stack:
        servers.eventually(lambda: serves_v3(stack))
        yield stack


def serves_v3(stack):
    """Jaeger 1 relays this API to itself over gRPC, and takes a second to connect."""
    with suppress(HTTPError):
        return servers.get(f"{stack.jaeger}/api/v3/services") is not None


@pytest.fixture(scope="module")
def ids(stack):
    """Sends the requests from two apps, and returns the trace IDs of the last."""
    for service, wrap in (("split", ServicePerAgentExporter), ("a & b", lambda same: same)):
        zipkin = ZipkinExporter(endpoint=stack.variables["OTEL_EXPORTER_ZIPKIN_ENDPOINT"])
        provider = provider_for(wrap(zipkin), resource=Resource({"service.name": service}))
        ask = team(provider)
        ids = [ask(text).trace_id for text in REQUESTS]
        for _ in range(5):
            provider.get_tracer("web").start_span("GET /health").end()
        servers.eventually(lambda name=service: stored(stack, name) == 4 + 7 + 9 + 5)
    return ids


def stored(stack, service):
    return sum(len(trace["spans"]) for trace in stack.search(service, {}))


@pytest.mark.parametrize("service", ["a & b", "split"])
def test_one_service(stack, ids, report, service):
    found = report(stack.jaeger, "--service", service, "--limit", 4)
    assert [chain["path"] for chain in found["chains"]] == [
        "a > b",
        "a > b > c",
        "a > b > a > b > a",
    ]
    assert [violation["rule"] for violation in found["violations"]] == ["hop_limit", "tool_blocked"]
    assert found["advice"]["max_hops"] == 2


def test_every_service(stack, ids, report):
    found = report(stack.jaeger)
    assert found["requests"] == 6
    assert set(ids) < {chain["trace_id"] for chain in found["chains"]}


def test_urls_copied_from_the_browser(stack, ids, report):
    assert report(f"{stack.jaeger}/trace/{ids[2]}")["outcomes"] == {"stopped": 1}
    assert report(f"{stack.jaeger}/search?limit=20&service=split")["requests"] == 3


def test_its_downloaded_json_agrees(stack, ids, report, tmp_path):
    with urllib.request.urlopen(f"{stack.jaeger}/api/traces?service=split") as response:
        (tmp_path / "download.json").write_bytes(response.read())
    assert report(tmp_path / "download.json") == report(stack.jaeger, "--service", "split")


def test_reaching_the_limit_is_said(stack, ids, command):
    arguments = "report", stack.jaeger, "--service", "split", "--limit", 2
    assert "raise --limit" in command(*arguments).out
    assert json.loads(command(*arguments, "--json").out)["notes"]


def test_what_it_does_not_have(stack, ids, refusal):
    assert "has no service 'spilt'" in refusal("report", stack.jaeger, "--service", "spilt")
    assert "trace not found" in refusal("report", f"{stack.jaeger}/trace/abc")


def test_what_enforcing_would_add(stack, ids, report):
    """This comes last, since it adds a request to those that the other tests count."""
    zipkin = ZipkinExporter(endpoint=stack.variables["OTEL_EXPORTER_ZIPKIN_ENDPOINT"])
    provider = provider_for(zipkin, resource=Resource({"service.name": "observed"}))
    guard = Guard(max_hops=1, mode="observe", tracer_provider=provider)
    search = guard.agent(lambda task: "found", name="search")
    guard.run(guard.agent(lambda task: search("hotels"), name="planner"), "Book Oslo for two.")
    servers.eventually(lambda: stored(stack, "observed") == 4)
    found = report(stack.jaeger, "--service", "observed")["would_add"]
    assert [(one["agent"], one["added"], one["with_words"]) for one in found] == [
        ("search", 1, 1),
        ("planner", 0, 0),
    ]
