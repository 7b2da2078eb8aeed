"""What real Jaeger stores and shows."""

import json
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.observability import servers
from tests.observability.app import SECRET

BOUNCES = ["handoff triage -> billing", "handoff billing -> triage"] * 2
HANDOFFS = [*BOUNCES, "handoff triage -> billing"]


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with servers.stack(tmp_path_factory.mktemp("stack")) as stack:
        yield stack


@pytest.fixture(scope="module")
def ids(stack):
    """The trace IDs of a healthy request and a looping one, by service."""
    ids = {}
    for service, per_agent in (("plain", False), ("split", True)):
        with servers.app(stack.variables, service_name=service, service_per_agent=per_agent) as ask:
            ids[service] = {line: ask(line)["trace_id"] for line in ("healthy", "loop")}
        servers.eventually(lambda s=service: sizes(stack.search(s, {})) == [6, 16])
    return ids


def sizes(traces):
    return sorted(len(trace["spans"]) for trace in traces)


def spans(stack, trace_id):
    """(name, agent, service) of each span, in the order they started."""
    (trace,) = servers.get(f"{stack.jaeger}/api/traces/{trace_id}")["data"]
    return [
        (
            span["operationName"],
            {tag["key"]: tag["value"] for tag in span["tags"]}.get("gen_ai.agent.name"),
            trace["processes"][span["processID"]]["serviceName"],
        )
        for span in sorted(trace["spans"], key=lambda span: span["startTime"])
    ]


@pytest.mark.parametrize("service", ["plain", "split"])
def test_the_chain_is_in_order_with_the_right_agent_on_every_span(stack, ids, service):
    expected = [("invoke_workflow support", None)]
    for agent, handoff in zip(["triage", "billing"] * 3, HANDOFFS, strict=False):
        expected += [(f"invoke_agent {agent}", agent), ("chat", agent), (handoff, agent)]
    assert [span[:2] for span in spans(stack, ids[service]["loop"])] == expected


@pytest.mark.parametrize("service", ["plain", "split"])
@pytest.mark.parametrize(
    "tags",
    [
        {"hopguard.ping_pong": "true"},
        {"hopguard.violation": "hop_limit"},
        {"hopguard.path": " > ".join(["triage", "billing"] * 3)},
    ],
)
def test_a_tag_search_finds_the_loop_and_not_the_healthy_request(stack, ids, service, tags):
    found = [int(trace["traceID"], 16) for trace in stack.search(service, tags)]
    assert found == [int(ids[service]["loop"], 16)]


def test_an_app_is_one_service_unless_it_asks(stack, ids):
    assert {service for *_, service in spans(stack, ids["plain"]["loop"])} == {"plain"}


def test_a_handoff_is_in_its_receivers_service_unless_refused(stack, ids):
    chain = spans(stack, ids["split"]["loop"])
    handoffs = [service for name, _, service in chain if name.startswith("handoff")]
    assert handoffs == ["split.billing", "split.triage"] * 2 + ["split.triage"]
    for name, agent, service in chain:
        if not name.startswith("handoff"):
            assert service == (f"split.{agent}" if agent else "split")


def test_jaeger_draws_the_agents_graph(stack, ids):
    edges = servers.get(f"{stack.jaeger}/api/dependencies")["data"]
    calls = {(edge["parent"], edge["child"]): edge["callCount"] for edge in edges}
    assert calls["split.triage", "split.billing"] == 3
    assert calls["split.billing", "split.triage"] == 2


@pytest.mark.parametrize("mode", ["enforce", "observe"])
def test_every_rule_of_a_request_is_found_under_the_apps_service(stack, mode):
    with servers.app(stack.variables, service_name=mode, service_per_agent=True) as ask:
        ask(f"{mode}: wipe and loop")
        ask("outside")
    for rule in ("tool_blocked", "hop_limit", "no_request"):
        tags = {"hopguard.violation": rule, "gen_ai.workflow.name": "support"}
        assert len(servers.eventually(lambda tags=tags: stack.search(mode, tags))) == 1


def test_the_users_words_never_reach_jaeger(stack, ids):
    stored = json.dumps(stack.search("plain", {}))
    assert "hop_limit" in stored
    assert SECRET not in stored


def test_the_trace_page_shows_the_handoffs_by_name(stack, ids):
    with servers.browser_page(viewport={"width": 1200, "height": 900}) as page:
        page.goto(f"{stack.jaeger}/trace/{ids['split']['loop']}")
        expect(page.locator(".endpoint-name", has_text="handoff")).to_have_text(
            HANDOFFS, timeout=30_000
        )
        refused = page.locator(".span-name", has_text="handoff").last
        expect(refused.locator(".SpanBarRow--errorIcon")).to_be_visible()


@pytest.mark.parametrize("service", ["plain", "split"])
def test_report_reads_the_chains_back(stack, ids, service):
    command = [sys.executable, "-m", "hopguard", "report", stack.jaeger, "--json"]
    out = subprocess.check_output([*command, "--service", service])
    (guard,) = json.loads(out)["guards"]
    assert (guard["guard"], guard["requests"], guard["healthy"]) == ("support", 2, 1)
    edges = {(edge["sender"], edge["receiver"]): edge["count"] for edge in guard["edges"]}
    assert edges == {("triage", "billing"): 3, ("billing", "triage"): 2}
    assert [violation["rule"] for violation in guard["violations"]] == ["hop_limit"]
    assert guard["advice"]["max_hops"] == 1
