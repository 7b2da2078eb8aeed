"""From a violation to a webhook, through real Prometheus and Alertmanager."""

import json
import re
import sys
import time
from urllib.parse import parse_qsl, urlsplit

import pytest
from playwright.sync_api import expect

from tests.observability import servers
from tests.pages import run

UNSAMPLED = {"OTEL_TRACES_SAMPLER": "traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0"}


@pytest.fixture(scope="module")
def webhook():
    with servers.inbox() as webhook:
        yield webhook


@pytest.fixture(scope="module")
def stack(tmp_path_factory, webhook):
    url, _ = webhook
    state = tmp_path_factory.mktemp("stack")
    with servers.stack(state, f"--page-url={url}/page", f"--ticket-url={url}/ticket") as stack:
        servers.eventually(lambda: stack.promql("up"))
        yield stack


@pytest.fixture
def received(webhook):
    """The alerts that reached the webhook for a service, each with the path it came to."""

    def received(service):
        return [
            {**alert, "path": path}
            for path, body in webhook[1]
            for alert in json.loads(body)["alerts"]
            if alert["labels"]["service_name"] == service
        ]

    return received


def test_one_violation_in_a_new_process_pages_within_15_seconds(stack, received):
    with servers.app({**stack.variables, **UNSAMPLED}, service_name="first") as ask:
        assert ask("loop")["rule"] == "hop_limit"
        began = time.monotonic()
        (alert,) = servers.eventually(lambda: received("first"), seconds=15)
        print(f"paged after {time.monotonic() - began:.1f} s")
    assert alert["path"] == "/page"
    assert alert["labels"] == {
        "alertname": "HopguardHopLimitExceeded",
        "severity": "critical",
        "job": "hopguard",
        "service_name": "first",
        "guard": "support",
        "sender": "triage",
        "receiver": "billing",
        "rule": "hop_limit",
        "mode": "enforce",
        "outcome": "stopped",
    }
    assert alert["annotations"]["summary"] == "hop_limit in guard support: triage -> billing"
    assert "first" not in (servers.get(f"{stack.jaeger}/api/services")["data"] or [])


def test_healthy_traffic_pages_nobody(tmp_path):
    with (
        servers.inbox() as (url, posts),
        servers.stack(tmp_path, f"--page-url={url}", f"--ticket-url={url}") as stack,
        servers.app(stack.variables, service_name="healthy") as ask,
    ):
        assert {ask("healthy")["rule"] for _ in range(30)} == {None}
        servers.eventually(lambda: stack.promql("hopguard_handoffs_total == 30"))
        # Three scrapes, so the rules have run twice on this app's metrics.
        scraped = "count_over_time(hopguard_handoffs_total[5m]) >= 3"
        servers.eventually(lambda: stack.promql(scraped))
        assert stack.promql("count_over_time(ALERTS[5m])") == []
        assert posts == []


def test_each_kind_of_violation_raises_its_alert(stack, received):
    with servers.app(stack.variables, service_name="kinds") as ask:
        for line in ("tamper", "wipe", "lost", "outside", "observe a loop"):
            ask(line)
        servers.eventually(lambda: len(received("kinds")) >= 5)
    seen = {
        (alert["labels"]["alertname"], alert["path"]): alert["annotations"]["summary"]
        for alert in received("kinds")
    }
    assert seen == {
        ("HopguardTampering", "/page"): "request_altered in guard support: triage -> billing",
        ("HopguardToolBlocked", "/page"): (
            "tool_blocked in guard support: billing calls erase, against constraint C1"
        ),
        (
            "HopguardUnknownReceiver",
            "/page",
        ): "unknown_receiver in guard support: triage -> unknown",
        ("HopguardOtherViolation", "/page"): "no_request in guard support: none",
        ("HopguardHopLimitExceeded", "/ticket"): (
            "hop_limit in guard support: triage -> billing (observed, not stopped)"
        ),
    }


def test_loops_and_budgets_page_unless_they_end_well(stack, received):
    with servers.app(stack.variables, service_name="endings") as ask:
        traces = {line: ask(line)["trace_id"] for line in ("stuck", "stuck politely", "spend")}
        ask("observe it spend")
        servers.eventually(lambda: len({a["fingerprint"] for a in received("endings")}) >= 5)
    seen = {
        (alert["labels"]["alertname"], alert["path"], alert["annotations"]["summary"])
        for alert in received("endings")
    }
    loop = "tool_loop in guard support: billing calls search"
    budget = "budget in guard support: billing"
    assert seen == {
        ("HopguardToolLoop", "/page", loop),
        ("HopguardToolLoop", "/ticket", f"{loop} (corrected, not stopped)"),
        ("HopguardToolLoop", "/ticket", f"{loop} (stopped, with a fallback)"),
        ("HopguardBudgetExceeded", "/page", budget),
        ("HopguardBudgetExceeded", "/ticket", f"{budget} (observed, not stopped)"),
    }
    for line, tags in {
        "stuck": {"hopguard.violation": "tool_loop", "hopguard.outcome": "stopped"},
        "stuck politely": {"hopguard.last_answer": "true"},
        "spend": {"hopguard.violation": "budget", "hopguard.tool_calls": "5"},
    }.items():
        (found,) = servers.eventually(lambda tags=tags: stack.search("endings", tags))
        assert found["traceID"].zfill(32) == traces[line]

    # Two requests broke this rule. The page links only to the one that ended in an error.
    link = next(
        alert["annotations"]["jaeger_url"]
        for alert in received("endings")
        if (alert["labels"]["alertname"], alert["path"]) == ("HopguardToolLoop", "/page")
    )
    query = dict(parse_qsl(urlsplit(link).query))
    (found,) = servers.get(f"{stack.jaeger}/api/traces", **query)["data"]
    assert found["traceID"].zfill(32) == traces["stuck"]

    def report():
        command = [sys.executable, "-m", "hopguard", "report", stack.jaeger, "--service=endings"]
        (found,) = json.loads(run([*command, "--json"], servers.ROOT))["guards"]
        return found["requests"] == 4 and found

    found = servers.eventually(report)
    assert found["outcomes"] == {"stopped": 2, "last_answer": 1, "finished": 1}
    assert [(c["limit"], c["max"]["tool_calls"]) for c in found["costs"]] == [
        ("budget", 9),
        ("tool_loop", 2),
    ]


def test_the_alerts_link_leads_to_the_ping_pong(stack, received):
    service, guard = "shop & café", 'tier "1" #support'
    options = {"service_name": service, "guard": guard, "service_per_agent": True}
    with servers.app(stack.variables, **options) as ask:
        ask("healthy")
        trace_id = ask("loop")["trace_id"]
        (alert,) = servers.eventually(lambda: received(service))
    servers.eventually(lambda: stack.search(service, {"hopguard.violation": "hop_limit"}))

    with servers.browser_page(viewport={"width": 1200, "height": 900}) as page:
        page.goto(alert["annotations"]["jaeger_url"])
        results = page.locator(".ResultItemTitle")
        expect(results).to_have_count(1, timeout=30_000)
        results.locator("h3").click()
        expect(page).to_have_url(re.compile(trace_id.lstrip("0")))
        expect(page.locator(".endpoint-name", has_text="billing -> triage")).to_have_count(2)


def test_every_dashboard_query_has_data(stack):
    dashboard = json.loads((servers.COLLECTORS / "grafana/dashboards/hopguard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    with servers.app(stack.variables, service_name="dashboard", guard="panels") as ask:

        def has_data(query):
            for line in ("loop", "stuck", "spend"):
                ask(line)
            query = re.sub(r"\$__(rate_interval|range)", "1m", query).replace("$guard", "panels")
            return any(float(row["value"][1]) > 0 for row in stack.promql(query))

        assert queries
        for query in queries:
            servers.eventually(lambda query=query: has_data(query))


def test_the_trend_rule_reads_the_real_histogram(stack):
    rules = servers.get(f"{stack.prometheus}/api/v1/rules")["data"]["groups"]
    (query,) = [
        rule["query"]
        for group in rules
        for rule in group["rules"]
        if rule["name"] == "hopguard:requests_near_limit:ratio15m"
    ]
    with servers.app(stack.variables, service_name="trend", guard="trend") as ask:

        def share():
            ask("healthy")
            ask("loop")
            rows = stack.promql(query)
            return [float(row["value"][1]) for row in rows if row["metric"]["guard"] == "trend"]

        assert servers.eventually(share) == [pytest.approx(0.5, abs=0.1)]
