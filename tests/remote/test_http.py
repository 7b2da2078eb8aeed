"""Real services on loopback, with this process as the first caller."""

import asyncio
import contextlib
import json

import httpx
import httpx2
import pytest
import redis

import hopguard
from hopguard import HandoffRefused, HopLimitExceeded, ToolBlocked, UnknownReceiver
from tests.remote.team import LONG_WORDS, NO_ERASING, WORDS, described, make_guard, make_team


def in_one_process(agent, **options):
    guard = make_guard(**options)
    make_team(guard)
    with pytest.raises(hopguard.Violation) as error, guard.request(WORDS) as request:
        guard.run(agent, WORDS)
    return described(error.value), request.hops, request.path


@pytest.mark.parametrize("library", [httpx, httpx2])
@pytest.mark.parametrize(
    "limits", [{"max_hops": 4}, {"max_hops": 5}, {"max_total_hops": 3}, {"max_repeats": 2}], ids=str
)
def test_a_bounce_stops_as_in_one_process(pair, caller, library, limits):
    team = caller(pair[0], library=library, **limits)
    with pytest.raises(HopLimitExceeded) as error, team.guard.request(WORDS) as request:
        team.triage(WORDS)
    assert (described(error.value), request.hops, request.path) == in_one_process(
        "triage", **limits
    )
    assert {error.value.sender, error.value.receiver} == {"triage", "billing"}
    assert request.violations == (error.value,)


@pytest.mark.parametrize("limits", [{"max_hops": 6}, {"max_repeats": 2}], ids=str)
def test_a_loop_that_follows_handoffs_between_services_stops_as_in_one_process(
    pair, caller, limits
):
    team = caller(pair[0], **limits)
    with pytest.raises(HopLimitExceeded) as error, team.guard.request(WORDS) as request:
        for _ in range(20):
            team.front("go")
            team.reach("back")
    assert (described(error.value), request.hops, request.path) == in_one_process("front", **limits)


def test_a_tool_on_the_far_side_is_progress(pair, caller):
    team = caller(pair[0], max_hops=5, max_repeats=1)
    with pytest.raises(HopLimitExceeded, match="max_hops=5"), team.guard.request(WORDS):
        team.busy(WORDS)


def test_a_supervisor_stays_at_hop_one_and_spends_the_total(pair, caller):
    team = caller(pair[0], max_hops=1, max_total_hops=10)

    @team.guard.agent
    def supervisor(calls):
        return [team.reach("witness")["path"] for _ in range(calls)]

    with team.guard.request(WORDS) as request:
        assert supervisor(10) == [["supervisor", "witness"]] * 10
    assert request.hops == 10
    with pytest.raises(HopLimitExceeded, match="max_total_hops=10"), team.guard.request(WORDS):
        supervisor(11)


def test_a_call_that_fails_on_the_far_side_has_spent_its_hop(pair, caller):
    team = caller(pair[0], max_repeats=1)

    @team.guard.agent
    def supervisor():
        return [team.client.post("/agents/broken", json="go").status_code for _ in range(3)]

    with team.guard.request(WORDS) as request:
        assert supervisor() == [500] * 3
    assert request.hops == 3


def test_trying_a_failed_caller_again_is_no_repeat(pair, caller):
    team = caller(pair[0], max_repeats=1)

    @team.guard.agent
    def supervisor():
        team.reach("witness")
        raise TimeoutError

    with team.guard.request(WORDS) as request:
        for _ in range(3):
            with pytest.raises(TimeoutError):
                supervisor()
    assert request.hops == 3


@pytest.mark.parametrize("library", [httpx, httpx2])
def test_async_calls_side_by_side_add_up(pair, redis_url, library):
    guard = make_guard(store=redis.Redis.from_url(redis_url))

    @guard.agent
    async def supervisor(client, name, calls):
        posts = (client.post(f"/agents/{name}", json="go") for _ in range(calls))
        return [response.json() for response in await asyncio.gather(*posts)]

    async def main():
        async with library.AsyncClient(base_url=pair[0], trust_env=False) as client:
            hopguard.instrument(client, guard, hosts=[pair[0]])
            async with guard.request(LONG_WORDS, constraints=[NO_ERASING]) as request:
                seen = await supervisor(client, "witness", 5)
                assert request.hops == 5
                with pytest.raises(ToolBlocked):
                    await supervisor(client, "wiper", 1)
            return seen

    assert [seen["request"] for seen in asyncio.run(main())] == [LONG_WORDS] * 5


@pytest.mark.parametrize("words", [WORDS, LONG_WORDS], ids=["short", "200KB"])
def test_the_far_agent_gets_the_users_exact_words(pair, caller, redis_url, words):
    team = caller(pair[0], store=redis.Redis.from_url(redis_url))
    with team.guard.request(words, earlier=["最初の一言"], constraints=[NO_ERASING]):
        seen = team.reach("witness", "a summary")
    assert (seen["request"], seen["earlier"]) == (words, ["最初の一言"])
    assert words in seen["prompt"]
    assert "Never call erase" in seen["prompt"]
    assert seen["prompt"].endswith("a summary")


def test_one_requests_constraint_blocks_the_far_tool_and_trips_nothing(pair, caller):
    team = caller(pair[0])
    with team.guard.request(WORDS, constraints=[NO_ERASING]):
        with pytest.raises(ToolBlocked, match="C1, set by user") as error:
            team.reach("wiper")
        assert team.reach("careful")["erased"] is None
    assert (error.value.tool, error.value.constraint_ids) == ("erase", ("C1",))
    with team.guard.request(WORDS):
        assert team.reach("wiper") == "erased"


def test_a_condition_crosses_too(pair, caller):
    team = caller(pair[0])
    with team.guard.request(WORDS, constraints=[{**NO_ERASING, "when": "hop > 0"}]):
        assert team.reach("wiper") == "erased"
        assert team.reach("careful")["erased"] is None


def test_a_constraint_added_on_the_far_side_comes_back(pair, caller):
    team = caller(pair[0])
    with team.guard.request(WORDS):
        team.client.post("/tighten")
        with pytest.raises(ToolBlocked, match="LATE"):
            team.erase()


def test_the_callers_routes_hold_on_the_far_side(pair, caller):
    team = caller(pair[0])
    picky = team.guard.agent(lambda name: team.reach(name), name="picky", hands_to=["wit*"])
    with team.guard.request(WORDS):
        assert picky("witness")["path"] == ["picky", "witness"]
    with pytest.raises(HandoffRefused, match="may hand to wit"), team.guard.request(WORDS):
        picky("wiper")


def test_a_trip_that_is_swallowed_on_both_sides_still_ends_the_request(pair, caller):
    team = caller(pair[0], max_hops=3)
    with pytest.raises(HopLimitExceeded) as error, team.guard.request(WORDS):
        with contextlib.suppress(HopLimitExceeded):
            team.reach("careless")
        before = httpx.get(f"{pair[0]}/calls", trust_env=False).json()
        with pytest.raises(HopLimitExceeded):
            team.reach("witness")
    assert error.value.path[0] == "careless"
    assert httpx.get(f"{pair[0]}/calls", trust_env=False).json() == before


def test_the_fallback_takes_over_after_a_far_trip(pair, caller):
    team = caller(pair[0], max_hops=3, fallback="witness")
    assert team.guard.run("triage", WORDS)["path"] == ["triage", "witness"]


def test_an_endpoint_that_opens_its_own_request_resets_nothing(pair, caller):
    team = caller(pair[0], max_hops=2)
    with pytest.raises(HopLimitExceeded) as error, team.guard.request(WORDS):
        assert team.client.post("/own-request/witness", json="other").json()["request"] == WORDS
        team.client.post("/own-request/billing", json="other")
    assert error.value.path == ("witness", "billing", "triage", "billing")


def test_with_no_envelope_nothing_is_started(pair, caller):
    client = caller(pair[0]).client
    refused = client.post("/agents/witness", json="mine")
    assert (refused.status_code, refused.text) == (500, "Internal Server Error")
    own = client.post("/own-request/witness", json="mine")
    assert own.json()["request"] == "mine"
    assert "hopguard-reply" not in {**refused.headers, **own.headers}


def test_a_refusal_shows_its_words_only_to_a_holder_of_the_key(pair, caller):
    team = caller(pair[0])
    with pytest.raises(UnknownReceiver, match="4242"), team.guard.request("card 4242") as request:
        stolen = {"hopguard-envelope": request.snapshot()}
        team.reach("lost")
    replayed = httpx.post(f"{pair[0]}/agents/lost", json="go", headers=stolen, trust_env=False)
    assert (replayed.status_code, replayed.json()["error"]) == (403, "unknown_receiver")
    assert "card" not in replayed.text + str(replayed.headers.raw)


def streamed(team, steps, lines):
    with team.client.stream("POST", "/stream", json=steps) as response:
        for line in response.iter_lines():
            lines.append(json.loads(line))


def test_a_streamed_response_stays_in_its_request(pair, caller):
    team, lines = caller(pair[0]), []
    with team.guard.request(WORDS, constraints=[NO_ERASING]):
        streamed(team, "tell,tell,erase", lines)
    assert [line["request"] for line in lines] == [WORDS] * 3
    assert (lines[-1]["erased"], lines[-1]["path"]) == (None, ["narrator", "careful"])


def test_a_violation_before_the_first_chunk_is_the_same_error(pair, caller):
    team = caller(pair[0], max_hops=2)
    with pytest.raises(HopLimitExceeded, match="narrator > triage"), team.guard.request(WORDS):
        streamed(team, "bounce", [])


@pytest.mark.parametrize("step", ["bounce", "swallow"])
def test_a_violation_in_mid_stream_breaks_the_connection(pair, caller, step):
    team, lines = caller(pair[0], max_hops=2), []
    with team.guard.request(WORDS), pytest.raises(httpx.RemoteProtocolError):
        streamed(team, f"tell,{step}", lines)
    assert lines[0]["request"] == WORDS


def test_1000_requests_from_50_clients_never_see_each_others_text(pair):
    async def user(number):
        async with httpx.AsyncClient(trust_env=False, timeout=120, verify=False) as client:
            for turn in range(20):
                text = f"用户 {number}, turn {turn}"
                seen = (await client.post(f"{pair[number % 2]}/chat", json=text)).json()
                assert [(s["request"], s["constraints"]) for s in seen] == [(text, [text])] * 3
                assert seen[-1]["path"] == ["relay", "narrator"]
        return turn + 1

    async def main():
        return await asyncio.gather(*map(user, range(50)))

    assert sum(asyncio.run(main())) == 1000
