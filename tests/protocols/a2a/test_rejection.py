"""Bad envelopes and bad replies, and what Jaeger and the alerts show."""

import time

import pytest
from a2a.client import ClientCallInterceptor
from a2a.types import GetTaskRequest, TaskState

from hopguard import EnvelopeRejected
from tests.observability import servers
from tests.protocols.a2a.calling import BINDINGS, STYLES, WORDS, ask, connect
from tests.protocols.a2a.serving import log, pair_of
from tests.remote.team import OTHER_KEY, make_guard

pytestmark = pytest.mark.anyio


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
        ("hg3" + token()[3:], "newer format"),
        *((value, "cut short") for value in (token()[:-40], "", None, 7, {"a": [1]})),
    ]


@pytest.mark.parametrize("binding", BINDINGS)
@pytest.mark.parametrize("style", STYLES)
async def test_a_bad_envelope_runs_nothing(billing, tag, style, binding):
    before, bad = len(log(billing, "violations")), bad_envelopes()
    async with connect(f"{billing}/agent", None, style, binding) as client:
        for envelope, why in bad:
            answer = await ask(client, tag=tag, metadata={"hopguard-envelope": envelope})
            assert answer.state == TaskState.TASK_STATE_REJECTED
            assert why in answer.text
        assert log(billing, tag) == []
        answer = await ask(client, metadata={"hopguard-envelope": token()})
    assert answer.facts["request"] == WORDS
    assert log(billing, "violations")[before:] == ["envelope_rejected"] * len(bad)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("path", ["agent", "keyless"])
async def test_a_rejected_envelope_trips_its_sender(billing, tag, style, path):
    guard = make_guard(keys=[OTHER_KEY])
    async with connect(f"{billing}/{path}", guard, style) as client:
        with pytest.raises(EnvelopeRejected, match="another key"), guard.request(WORDS):
            await ask(client, tag=tag)
    assert log(billing, tag) == []


@pytest.mark.parametrize("style", STYLES)
async def test_a_bad_envelope_leaves_a_paused_task_as_it_was(billing, tag, style):
    guard, stranger, url = make_guard(), make_guard(keys=[OTHER_KEY]), f"{billing}/agent"
    async with connect(url, guard) as client, connect(url, stranger, style) as wrong:
        with guard.request(WORDS):
            task = (await ask(client, "pause")).task
            before = await client.get_task(GetTaskRequest(id=task))
            with pytest.raises(EnvelopeRejected), stranger.request(WORDS):
                await ask(wrong, task=task, tag=tag)
            assert await client.get_task(GetTaskRequest(id=task)) == before
            assert (await ask(client, task=task)).state == TaskState.TASK_STATE_COMPLETED
    assert log(billing, tag) == []


async def test_require_envelope(billing, tag):
    guard = make_guard()
    async with connect(f"{billing}/strict", guard) as client:
        refused = await ask(client, tag=tag)
        with guard.request(WORDS):
            await ask(client, tag=tag)
    assert refused.state == TaskState.TASK_STATE_REJECTED
    assert "require_envelope=True" in refused.text
    assert log(billing, tag) == ["ran"]


async def test_an_observing_service_records_a_bad_envelope_and_runs(billing):
    before = len(log(billing, "violations"))
    async with connect(f"{billing}/observing") as client:
        answer = await ask(client, metadata={"hopguard-envelope": altered(token())})
    assert answer.facts["request"] == "a refund"
    assert log(billing, "violations")[before:] == ["envelope_rejected"]


async def test_an_observing_service_changes_no_message(billing):
    guard = make_guard(constraints=[{"id": "C1", "forbids": "erase"}])
    async with connect(f"{billing}/observing", guard) as client:
        with guard.request(WORDS):
            answer = await ask(client, "erase")
    assert (answer.facts["input"], answer.facts["request"]) == ("a refund", WORDS)


async def test_an_altered_reply_trips_the_request(billing):
    class Alters(ClientCallInterceptor):
        async def before(self, args):
            pass

        async def after(self, args):
            metadata = args.result.task.metadata
            metadata["hopguard-reply"] = altered(metadata["hopguard-reply"])

    guard = make_guard()
    async with connect(f"{billing}/agent", guard) as client:
        await client.add_interceptor(Alters())
        with pytest.raises(EnvelopeRejected, match="reply"), guard.request(WORDS):
            await ask(client)


async def test_one_trace_in_jaeger_and_a_tampering_alert(tmp_path):
    with (
        servers.inbox() as (webhook, posts),
        servers.stack(tmp_path, f"--page-url={webhook}") as stack,
    ):
        traced = {**stack.variables, "OTEL_BSP_SCHEDULE_DELAY": "200"}
        envs = traced, {**traced, "OTEL_METRICS_EXPORTER": "none"}
        with pair_of("service", envs, traced=True) as (url, _):
            async with connect(f"{url}/short") as client:
                await ask(client, "bounce", text=WORDS, style="streamed", binding="JSONRPC")
                for envelope, _ in bad_envelopes():
                    await ask(client, metadata={"hopguard-envelope": envelope})

            def whole_traces():
                found = stack.search("shipping", {"hopguard.violation": "hop_limit"}) or []
                spans = found[0]["spans"] if found else []
                ids = {span["spanID"] for span in spans}
                roots = [s for s in spans if not any(r["spanID"] in ids for r in s["references"])]
                names = [span["operationName"] for span in spans]
                return len(roots) == 1 and names.count("invoke_workflow shop") == 5 and found

            (trace,) = servers.eventually(whole_traces)
            services = {process["serviceName"] for process in trace["processes"].values()}
            names = [span["operationName"] for span in trace["spans"]]
            assert services == {"billing", "shipping"}
            assert names.count("handoff billing -> shipping") == 2
            assert names.count("handoff shipping -> billing") == 2
            assert "ALL my orders" not in str(trace)

            count = len(bad_envelopes())
            counted = f'hopguard_violations_total{{rule="envelope_rejected"}} == {count}'
            servers.eventually(lambda: stack.promql(counted))
            servers.eventually(lambda: any(b"HopguardTampering" in body for _, body in posts))
