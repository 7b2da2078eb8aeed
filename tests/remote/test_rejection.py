"""Bad envelopes, changing keys, hosts that are not listed, and a store that is down."""

import time

import httpx
import httpx2
import pytest
import redis

import hopguard
from hopguard import ConfigurationError, EnvelopeRejected
from tests.observability import servers
from tests.remote import processes
from tests.remote.team import KEY, LONG_WORDS, OTHER_KEY, WORDS, make_guard


def token(text="card 4242", **options):
    with make_guard(**options).request(text) as request:
        return request.snapshot()


def bad_envelopes():
    good, long_ago = token(), time.time() - 400
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time", lambda: long_ago)
        expired = token()
    return {
        "altered": (good[:99] + ("A" if good[99] != "A" else "B") + good[100:], "altered"),
        "cut short": (good[:-40], "cut short"),
        "empty": ("", "cut short"),
        "expired": (expired, "older than max_age"),
        "oversized": (token("card 4242" * 2000), "longer than"),
        "another key": (token(keys=[OTHER_KEY]), "another key"),
        "newer": ("hg3" + good[3:], "newer format"),
    }


def post(url, envelope=None):
    headers = {} if envelope is None else {"hopguard-envelope": envelope}
    return httpx.post(f"{url}/agents/witness", json="go", headers=headers, trust_env=False)


def calls(url):
    return httpx.get(f"{url}/calls", trust_env=False).json()


@pytest.mark.parametrize("fault", bad_envelopes())
def test_a_bad_envelope_runs_nothing_and_says_why(pair, fault):
    envelope, cause = bad_envelopes()[fault]
    before = calls(pair[0])
    response = post(pair[0], envelope)
    assert (response.status_code, response.json()["error"]) == (400, "envelope_rejected")
    assert cause in response.json()["detail"]
    assert "card" not in response.text
    assert calls(pair[0]) == before
    assert post(pair[0], token()).json()["request"] == "card 4242"


def test_a_rejected_envelope_trips_the_caller(pair, caller):
    team = caller(pair[0], keys=[OTHER_KEY])
    with (
        pytest.raises(EnvelopeRejected, match=r"127\.0\.0\.1 rejected.*another key"),
        team.guard.request(WORDS),
        pytest.raises(EnvelopeRejected),
    ):
        team.reach("witness")


def test_rotating_keys_drops_no_request(caller):
    """Each step of the rotation is rolled out while the one before still runs, both ways."""
    steps = [[KEY], [KEY, OTHER_KEY], [OTHER_KEY, KEY], [OTHER_KEY]]
    with processes.services(*({"guard": {"keys": keys}} for keys in steps)) as urls:
        for here, keys in enumerate(steps):
            for url in urls[max(here - 1, 0) : here + 2]:
                team = caller(url, keys=keys)
                with team.guard.request(WORDS) as request:
                    assert team.reach("witness")["request"] == WORDS
                assert request.path == ("witness",)
        assert post(urls[-1], token()).status_code == 400


@pytest.mark.parametrize("library", [httpx, httpx2])
def test_a_host_that_is_not_listed_sees_no_envelope(pair, caller, library):
    team = caller(pair[0], library=library)
    other = f"{pair[1]}/own-request/witness"
    with team.guard.request(WORDS) as request:
        ways = [
            team.client.post(other, json="mine"),
            team.client.post(other, json="mine", headers={"hopguard-envelope": request.snapshot()}),
            team.client.post("/redirect", params={"to": other}, json="mine", follow_redirects=True),
        ]
        moved = team.client.post("/redirect", params={"to": other}, json="mine").next_request
        assert [response.json()["request"] for response in ways] == ["mine"] * 3
        assert "hopguard-envelope" not in moved.headers
        there_and_back = f"{pair[1]}/redirect?to={pair[0]}/agents/witness"
        back = team.client.post(there_and_back, json="mine", follow_redirects=True)
        assert back.json()["request"] == WORDS


@pytest.mark.parametrize(
    ("host", "url", "listed"),
    [
        ("billing", "http://billing:8000/a", True),
        (" Billing:80", "http://BILLING/a", True),
        ("https://billing/", "https://billing/a", True),
        ("[::1]:8000", "http://[::1]:8000", True),
        ("bücher.test", "http://bücher.test", True),
        ("https://billing", "http://billing/a", False),
        ("https://billing", "https://billing:8443/a", False),
        ("billing:8000", "http://billing:8001/a", False),
        ("billing.test", "http://billing.test.example", False),
        ("billing.test", "http://a.billing.test", False),
        ("billing.test", "http://billing.test@model.test", False),
    ],
)
def test_which_urls_a_host_covers(host, url, listed):
    guard = make_guard()
    mock = httpx.MockTransport(lambda sent: httpx.Response(200, json=list(sent.headers)))
    client = hopguard.instrument(httpx.Client(transport=mock), guard, hosts=[host])
    with guard.request(WORDS):
        assert ("hopguard-envelope" in client.get(url).json()) is listed
    assert "hopguard-envelope" not in client.get(url).json()


@pytest.mark.parametrize("hosts", ["billing", [], ["*"], ["a/b"], ["a:b"], ["a,b"], [None]])
def test_hosts_must_be_a_list_of_names(hosts):
    with pytest.raises(ConfigurationError, match="`hosts`"):
        hopguard.instrument(httpx.Client(), make_guard(), hosts=hosts)


def test_a_reply_to_another_call_is_rejected(pair):
    guard = make_guard()
    reply = {"hopguard-reply": post(pair[0], token()).headers["hopguard-reply"]}
    mock = httpx.MockTransport(lambda _: httpx.Response(200, headers=reply))
    client = hopguard.instrument(httpx.Client(transport=mock), guard, hosts=["billing"])
    with pytest.raises(EnvelopeRejected, match="The reply"), guard.request(WORDS):
        client.get("http://billing")


def test_with_no_store_a_long_request_fails_at_the_sender(pair, caller):
    team, before = caller(pair[0]), calls(pair[0])
    with team.guard.request(LONG_WORDS), pytest.raises(ConfigurationError, match=r"Guard\(store="):
        team.reach("witness")
    assert calls(pair[0]) == before


def test_with_redis_down_the_call_fails_and_nothing_runs(redis_url, caller):
    with processes.redis_server() as doomed:
        store = redis.Redis.from_url(doomed)
        assert store.ping()
    with processes.services({"store": doomed}) as (url,):
        team = caller(url, store=store)
        with team.guard.request(LONG_WORDS), pytest.raises(ConnectionError, match="Redis is up"):
            team.reach("witness")
        team = caller(url, store=redis.Redis.from_url(redis_url))
        with team.guard.request(LONG_WORDS):
            response = team.client.post("/agents/witness", json="go")
        assert (response.status_code, response.json()["error"]) == (503, "store_unavailable")
        assert calls(url) == 0
        with team.guard.request(WORDS):
            assert team.reach("witness")["request"] == WORDS


@pytest.mark.parametrize(("swapped", "cause"), [(True, "altered"), (False, "no longer holds")])
def test_a_stored_envelope_is_sealed_expires_and_cannot_be_swapped(
    pair, caller, redis_url, swapped, cause
):
    store = redis.Redis.from_url(redis_url)
    team = caller(pair[0], store=store)
    before = set(store.keys("hopguard:*"))

    def meddle(request):
        (key,) = set(store.keys("hopguard:*")) - before
        assert store.get(key).startswith(b"hg1.")
        assert 0 < store.ttl(key) <= 600
        store.set(key, token(), ex=60) if swapped else store.delete(key)

    team.client.event_hooks["request"].append(meddle)
    with pytest.raises(EnvelopeRejected, match=cause), team.guard.request(LONG_WORDS):
        team.reach("witness")


def test_one_trace_in_jaeger_and_a_tampering_alert(tmp_path):
    with (
        servers.inbox() as (webhook, posts),
        servers.stack(tmp_path, f"--page-url={webhook}") as stack,
    ):
        traced = {**stack.variables, "OTEL_BSP_SCHEDULE_DELAY": "200"}
        first = {"traced_as": "a", "guard": {"max_hops": 4}, "env": traced}
        second = {"traced_as": "b", "env": {**traced, "OTEL_METRICS_EXPORTER": "none"}}
        with processes.services(first, second) as (url, _):
            bounced = httpx.post(f"{url}/own-request/triage", json=WORDS, trust_env=False)
            assert bounced.status_code == 500

            def whole_traces():
                found = stack.search("b", {"hopguard.violation": "hop_limit"}) or []
                names = [[span["operationName"] for span in t["spans"]] for t in found]
                return found if names and names[0].count("invoke_workflow shop") == 6 else None

            (trace,) = servers.eventually(whole_traces)
            assert {process["serviceName"] for process in trace["processes"].values()} == {"a", "b"}
            names = [span["operationName"] for span in trace["spans"]]
            assert names.count("handoff triage -> billing") == 3
            assert names.count("handoff billing -> triage") == 2
            servers.eventually(lambda: is_one_tree(stack, trace["traceID"]))
            assert "ALL my orders" not in str(trace)

            for envelope, _ in bad_envelopes().values():
                post(url, envelope)
            counted = (
                f'hopguard_violations_total{{rule="envelope_rejected"}} == {len(bad_envelopes())}'
            )
            servers.eventually(lambda: stack.promql(counted))
            servers.eventually(lambda: any(b"HopguardTampering" in body for _, body in posts))
            assert stack.search("a", {"hopguard.violation": "envelope_rejected"})


def is_one_tree(stack, trace_id):
    spans = servers.get(f"{stack.jaeger}/api/traces/{trace_id}")["data"][0]["spans"]
    ids = {span["spanID"] for span in spans}
    roots = [span for span in spans if not any(r["spanID"] in ids for r in span["references"])]
    return len(roots) == 1
