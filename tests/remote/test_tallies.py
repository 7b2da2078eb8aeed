"""Versions, and the counts that envelopes and replies carry, with every guard in this process."""

import json
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest
import redis
from cryptography.fernet import Fernet
from fastapi.responses import JSONResponse
from fastapi.testclient import TestClient

import hopguard
from hopguard import (
    Budget,
    BudgetExceeded,
    Handoff,
    HopLimitExceeded,
    ToolBlocked,
    ToolLoopDetected,
    UnknownReceiver,
)
from hopguard._remote import calls
from tests.guard.clocks import Clock
from tests.guard.styles import tools
from tests.observability.servers import free_port
from tests.remote.team import KEY, WORDS, make_guard, make_team
from tests.watching import TEXT, relay, relays

NOT_BEFORE = {"id": "C1", "forbids": "erase", "when": "!('look' in ran)"}
NOT_AFTER = {"id": "C1", "forbids": "erase", "when": "'look' in started"}
ASK_FIRST = {"id": "C2", "forbids": "look", "unless_approved": True}


def payload(token):
    return json.loads(Fernet(KEY).decrypt(token[4:]))


def sealed(data):
    return f"hg{data['v']}.{Fernet(KEY).encrypt(json.dumps(data).encode()).decode()}"


class Peer:
    """Calling it runs a function in its endpoint. ``edit`` changes its reply."""

    def __init__(self, caller, edit=None, **options):
        self.guard, self._edit = make_guard(**options), edit
        self.team = make_team(self.guard)
        self._client = TestClient(hopguard.instrument(self._endpoint, self.guard))
        hopguard.instrument(self._client, caller, hosts=["testserver"])
        self._client.event_hooks["response"].insert(0, self._note)

    async def _endpoint(self, scope, receive, send):
        self.envelope = dict(scope["headers"])[b"hopguard-envelope"].decode()
        self._result = self._job()
        await JSONResponse(None)(scope, receive, send)

    def _note(self, response):
        self.reply = response.headers["hopguard-reply"]
        if self._edit:
            response.headers["hopguard-reply"] = sealed(self._edit(payload(self.reply)))

    def __call__(self, job=list):
        self._job = job
        self._client.post("/").raise_for_status()
        return self._result


@pytest.mark.parametrize("mode", ["enforce", "observe"])
@pytest.mark.parametrize(
    ("options", "version"),
    [
        ({}, 1),
        ({"corrections": 2, "fallback_message": "Sorry.", "repeatable": ["look"]}, 1),
        ({"budget": Budget()}, 1),
        ({"constraints": [{**NOT_AFTER, "when": "args.ran == 'started'"}]}, 1),
        ({"budget": Budget(tokens=9)}, 2),
        ({"max_tool_repeats": 4}, 2),
        ({"inherit_tools": True}, 2),
        ({"constraints": [NOT_BEFORE]}, 2),
        ({"constraints": [NOT_AFTER]}, 2),
    ],
    ids=str,
)
def test_version_2_is_only_for_what_version_1_would_lose(mode, options, version):
    guard = make_guard(mode=mode, **options)
    far = Peer(guard, max_tool_repeats=9)
    with guard.request(TEXT) as request:
        far()
        tokens = [far.envelope, far.reply, request.snapshot()]
    version = version if mode == "enforce" else 1
    assert {(token[:4], payload(token)["v"]) for token in tokens} == {(f"hg{version}.", version)}
    assert version == 2 or " in " not in str(payload(far.envelope)["constraints"])


def test_a_service_that_only_observes_passes_version_2_on():
    guard = make_guard(constraints=[NOT_BEFORE], budget=Budget(tool_calls=1))
    middle = Peer(guard, mode="observe")
    far = Peer(middle.guard)
    with guard.request(TEXT):
        assert middle(lambda: far(lambda: far.team.careful("go")))["erased"] is None
    assert payload(far.envelope)["options"]["budget"]["tool_calls"] == 1


def test_the_version_2_token_still_opens():
    """Never make this token again: it stands for those that users have stored."""
    token = (Path(__file__).parent / "fixtures/version2.token").read_text()
    guard = make_guard(corrections=1)
    team = make_team(guard)
    _, mail = tools(guard, "mail")

    def resumed(stop, work):
        with pytest.raises(stop) as caught, guard.resume(token, 100 * 365 * 86400) as request:
            assert (request.text, request.path) == (WORDS, ("boss", "clerk"))
            relay(guard, "clerk")(then=work)
        return caught.value

    assert token.startswith("hg2.")
    assert resumed(ToolLoopDetected, lambda: team.read("a")).outcome == "stopped"
    resumed(ZeroDivisionError, lambda: (team.erase(), team.look(), 1 / 0))
    assert "tool_calls=5" in str(resumed(BudgetExceeded, lambda: [team.look() for _ in "abc"]))
    assert "tokens=100" in str(resumed(BudgetExceeded, lambda: guard.count_model_call(91)))
    assert "inherit_tools" in str(resumed(ToolBlocked, mail))


def as_released(data):
    return {key: value for key, value in data.items() if key != "tallies"}


@pytest.mark.parametrize("rule", [NOT_BEFORE, NOT_AFTER], ids=["ran", "started"])
def test_lists_that_an_older_release_lost_block_only_what_reads_them(rule):
    old, guard = make_guard(), make_guard(constraints=[rule])
    team = make_team(guard)
    with old.request(TEXT) as request:
        token = sealed(as_released(payload(request.snapshot())))
    for _ in range(2):
        with guard.resume(token) as request:
            with pytest.raises(ToolBlocked, match="was lost"):
                team.erase()
            assert team.read("a") == "a"
            token = request.snapshot()


@pytest.mark.parametrize("through", ["nobody", "a service"])
def test_a_reply_from_an_older_release_loses_the_lists(through):
    guard = make_guard()
    team, middle = make_team(guard), Peer(guard)
    old = Peer(guard if through == "nobody" else middle.guard, as_released)
    with guard.request(TEXT) as request:
        old() if through == "nobody" else middle(old)
        request.add_constraint(NOT_AFTER)
        with pytest.raises(ToolBlocked, match="was lost"):
            team.erase()


def call_many_tools(guard):
    for tool in tools(guard, *(f"a_tool_with_a_long_name_{n}" for n in range(150)))[1:]:
        tool()


def test_many_tools_break_neither_a_header_nor_the_callers_lists():
    guard = make_guard()
    team, far = make_team(guard), Peer(guard, constraints=[NOT_AFTER])
    with guard.request(TEXT) as request:
        call_many_tools(guard)
        with pytest.raises(ToolBlocked, match="was lost"):
            far(far.team.erase)
        far(far.team.look)
        request.add_constraint(NOT_BEFORE)
        assert team.erase() == "erased"


def test_the_store_and_a_snapshot_have_room_for_every_tool(redis_url):
    store = redis.Redis.from_url(redis_url)
    guard = make_guard(constraints=[NOT_AFTER], store=store)
    team, far = make_team(guard), Peer(guard, store=store)
    with guard.request(TEXT) as request:
        call_many_tools(guard)
        assert far(far.team.erase) == "erased"
        assert far.envelope.startswith("hg2.") and payload(far.reply)["tallies"]["ran"] == ["erase"]
    with guard.resume(request.snapshot()):
        assert team.erase() == "erased"


def test_a_call_with_no_plain_data_over_there_is_new_here():
    guard = make_guard(max_tool_repeats=1)
    team, far = make_team(guard), Peer(guard)
    with guard.request(TEXT):
        for _ in range(3):
            team.look(), far(lambda: far.team.read(object()))


@pytest.mark.parametrize(("here", "there"), [(1, 9), (9, 1), (None, 1)])
def test_the_stricter_budget_holds(here, there):
    guard = make_guard(budget=Budget(tool_calls=here))
    team, far = make_team(guard), Peer(guard, budget=Budget(tool_calls=there))
    with pytest.raises(BudgetExceeded, match="tool_calls=1"), guard.request(TEXT):
        team.look(), far(far.team.look)


def test_the_clock_stands_still_in_a_pause(monkeypatch):
    clock, guard = Clock(monkeypatch), make_guard(budget=Budget(seconds=10))
    team = make_team(guard)
    with guard.request(TEXT) as request:
        clock.advance(6)
        token = request.snapshot()
    clock.advance(100)
    with guard.resume(token):
        team.look(), clock.advance(3), team.look()
    with pytest.raises(BudgetExceeded), guard.resume(token):
        clock.advance(5), team.look()


@pytest.mark.parametrize("services", [1, 2])
def test_the_clock_stands_still_for_an_approval_over_there_and_not_for_work(monkeypatch, services):
    clock, guard = Clock(monkeypatch), make_guard(budget=Budget(seconds=10))
    middle = Peer(guard)
    options = {"constraints": [ASK_FIRST], "approver": lambda _: clock.advance(100) or True}
    far, rounds = Peer(guard if services == 1 else middle.guard, **options), []

    @guard.tool
    def ask():
        rounds.append(clock.now)
        job = lambda: (far.team.look(), clock.advance(6))  # noqa: E731
        far(job) if services == 1 else middle(lambda: far(job))

    with pytest.raises(BudgetExceeded), guard.request(TEXT):
        relay(guard, "a")(then=lambda: [ask() for _ in range(9)])
    assert len(rounds) == 2


def test_spent_corrections_cross_a_pause():
    guard = make_guard(corrections=1)
    team = make_team(guard)
    with guard.request(TEXT) as request, suppress(UnknownReceiver):
        team.lost("go")
    with pytest.raises(UnknownReceiver) as caught, guard.resume(request.snapshot()):
        team.lost("go")
    assert caught.value.outcome == "stopped"


@pytest.mark.parametrize("here", ["Sorry.", None])
@pytest.mark.parametrize("there", ["Sorry, from far away.", None])
def test_only_the_first_caller_answers_and_the_service_knows_whether_it_will(here, there):
    guard, seen = make_guard(max_hops=2, fallback_message=here), []
    far = Peer(guard, fallback_message=there, on_violation=lambda v: seen.append(v.outcome))
    boss = guard.agent(lambda task: far(lambda: far.guard.run("front", "go")), name="boss")
    with nullcontext() if here else pytest.raises(HopLimitExceeded):
        assert guard.run(boss, TEXT) == here
    assert seen == ["fallback" if here else "stopped"]


def test_partial_is_in_no_envelope_and_no_reply():
    guard = make_guard(max_hops=0)
    far = Peer(guard)
    a, b = relays(far.guard, "ab")
    with pytest.raises(HopLimitExceeded) as caught, guard.request(TEXT) as request:
        far(lambda: (a(then="card 4111 is due"), b()))
    assert caught.value.partial is None
    assert "is due" not in str([payload(far.reply), payload(request.snapshot())])


@pytest.mark.parametrize(("size", "warnings"), [(10, 0), (3000, 1)])
def test_with_no_store_a_long_reply_is_sent_whole_with_one_warning(caplog, size, warnings):
    calls._warn_of_long_replies.cache_clear()
    guard = make_guard()
    far = Peer(guard)
    for _ in range(2):
        with guard.request(TEXT):
            far(lambda: relay(far.guard, "a")(then=Handoff("back", task="x" * size)))
        assert payload(far.reply)["kind"] == "reply"
    assert caplog.text.count("proxy_buffer_size") == warnings


def test_a_long_reply_is_sent_whole_while_the_store_is_down(caplog):
    store = redis.Redis.from_url(f"redis://127.0.0.1:{free_port()}")
    guard = make_guard(store=store)
    far = Peer(guard, store=store)
    with guard.request(TEXT):
        far(lambda: relay(far.guard, "a")(then=Handoff("back", task="x" * 3000)))
    assert payload(far.reply)["kind"] == "reply" and "sent whole" in caplog.text
