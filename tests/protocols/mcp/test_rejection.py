"""Bad envelopes and bad replies, and what Jaeger and the alerts show."""

import time

import pytest
from cryptography.fernet import Fernet
from opentelemetry.exporter.zipkin.json import ZipkinExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from hopguard import EnvelopeRejected, HopLimitExceeded
from tests.observability import servers
from tests.protocols.mcp.serving import (
    WORDS,
    connect,
    make_guard,
    news_of,
    pair_of,
    say,
    text_of,
    triage_of,
)

pytestmark = pytest.mark.anyio
OTHER_KEY = Fernet.generate_key()


def token(**options):
    with make_guard(**options).request(WORDS) as request:
        return request.snapshot()


def altered(text):
    return text[:99] + ("A" if text[99] != "A" else "B") + text[100:]


def bad_envelopes():
    long_ago = time.time() - 400
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time", lambda: long_ago)
        expired = token()
    return [
        (altered(token()), "altered"),
        (expired, "older than max_age"),
        (token(keys=[OTHER_KEY]), "another key"),
        ("hg9" + token()[3:], "newer format"),
        *((value, "cut short") for value in (token()[:-40], "", 7, {"a": [1]})),
    ]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_bad_envelope_runs_nothing(url, mode):
    bad = bad_envelopes()
    async with news_of(url) as news, connect(url, mode=mode) as client:
        for envelope, why in bad:
            result = await client.call_tool("refund", {}, meta={"hopguard-envelope": envelope})
            assert result.is_error and why in text_of(result)
        good = await client.call_tool("lookup", {"order": 7}, meta={"hopguard-envelope": token()})
    assert text_of(good) == "Found."
    assert news == {"ran": ["lookup"], "violations": ["envelope_rejected"] * len(bad)}


async def test_a_rejection_trips_the_callers_request(url):
    guard = make_guard(keys=[OTHER_KEY])
    async with connect(url, guard) as client:
        with pytest.raises(EnvelopeRejected, match="MCP server rejected"), guard.request(WORDS):
            await say(client, "refund")


@pytest.mark.parametrize("change", ["altered", "replayed", "no text"])
async def test_a_bad_reply_trips_the_callers_request(pair, change):
    guard, replies = make_guard(), []

    async def spoil(message, call_next):
        result = await call_next(message)
        if reply := result.get("_meta", {}).get("hopguard-reply"):
            replies.append(reply)
            spoilt = {"altered": altered(reply), "replayed": replies[0], "no text": [7]}[change]
            result["_meta"]["hopguard-reply"] = spoilt if len(replies) > 1 else reply
        return result

    client = connect(pair["sdk"], guard)
    client.middleware.append(spoil)
    async with client:
        with guard.request(WORDS):
            assert await say(client, "refund") == "Refunded 5."
        with pytest.raises(EnvelopeRejected, match="The reply"), guard.request(WORDS):
            await say(client, "refund")


async def test_nothing_that_a_user_wrote_is_on_the_wire(url):
    guard, wire = make_guard(), []

    async def tap(message, call_next):
        wire.extend([message.params, result := await call_next(message)])
        return result

    client = connect(url, guard)
    client.middleware.append(tap)
    rule = {"id": "C1", "forbids": "refund", "description": WORDS}
    async with client, guard.request(WORDS, constraints=[rule]):
        assert WORDS in await say(client, "refund")
    assert "hopguard-envelope" in str(wire) and "constraint C1" in str(wire)
    assert WORDS not in str(wire)


def whole_trace(stack, workflows):
    """Return the looping request's trace, once all of its spans hang from one root."""
    found = stack.search("desk", {}) or []
    spans = found[0]["spans"] if found else []
    ids = {span["spanID"] for span in spans}
    roots = [s for s in spans if not any(r["spanID"] in ids for r in s["references"])]
    names = [span["operationName"] for span in spans]
    return len(roots) == 1 and names.count("invoke_workflow shop") == workflows and found


async def test_one_trace_in_jaeger_and_a_tampering_alert(tmp_path):
    with (
        servers.inbox() as (webhook, posts),
        servers.stack(tmp_path, f"--page-url={webhook}") as stack,
    ):
        traced = {**stack.variables, "OTEL_BSP_SCHEDULE_DELAY": "200"}
        tracers = TracerProvider(resource=Resource({"service.name": "desk"}))
        exporter = ZipkinExporter(endpoint=traced["OTEL_EXPORTER_ZIPKIN_ENDPOINT"])
        tracers.add_span_processor(SimpleSpanProcessor(exporter))
        guard = make_guard(tracer_provider=tracers)
        with pair_of((traced, {**traced, "OTEL_METRICS_EXPORTER": "none"}), traced=True) as urls:
            async with connect(urls["sdk"], guard) as client:
                with pytest.raises(HopLimitExceeded), guard.request(WORDS):
                    await triage_of(guard)(lambda: say(client, "ask", task="bounce"))
                for envelope, _ in (bad := bad_envelopes()):
                    await client.call_tool("refund", {}, meta={"hopguard-envelope": envelope})

            (trace,) = servers.eventually(lambda: whole_trace(stack, workflows=5))
            services = {process["serviceName"] for process in trace["processes"].values()}
            spans = sorted(trace["spans"], key=lambda span: span["startTime"])
            names = [span["operationName"] for span in spans]
            assert services == {"desk", "billing", "shipping"}
            assert [name for name in names if name.startswith("handoff")] == [
                "handoff triage -> billing",
                "handoff billing -> shipping",
                "handoff shipping -> billing",
                "handoff billing -> shipping",
            ]
            assert names.count("execute_tool ask") == 4
            assert "ALL my orders" not in str(trace)

            counted = f'hopguard_violations_total{{rule="envelope_rejected"}} == {len(bad)}'
            servers.eventually(lambda: stack.promql(counted))
            servers.eventually(lambda: any(b"HopguardTampering" in body for _, body in posts))
