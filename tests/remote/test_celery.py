"""Real workers on a real Redis, with this process as the sender."""

import datetime
import os
import signal
import time

import pytest
from celery import chain, chord

import hopguard
from hopguard import (
    Budget,
    BudgetExceeded,
    ConfigurationError,
    EnvelopeRejected,
    HopLimitExceeded,
    NoRequest,
    ToolBlocked,
    ToolLoopDetected,
)
from tests.guard.clocks import Clock
from tests.observability.servers import eventually, free_port
from tests.remote import processes
from tests.remote.team import LONG_WORDS, NO_ERASING, OTHER_KEY, WORDS, make_guard, make_team
from tests.remote.worker import make_app


@pytest.fixture(scope="module")
def broker():
    with processes.redis_server() as url, processes.worker(url, "--concurrency=2"):
        yield url


@pytest.fixture
def sender(broker):
    apps = []

    def sender(url=broker, **options):
        apps.append(app := make_app(url, **options))
        app.step = lambda agent: app.signature("step", (agent,))
        app.steps = lambda first, *rest: chain(
            app.signature("step", (None, first)), *map(app.step, rest)
        )
        return app

    yield sender
    for app in apps:
        app.close()


def result(sent):
    return sent.get(timeout=60)


@pytest.mark.parametrize("words", [WORDS, LONG_WORDS], ids=["short", "200KB"])
def test_a_chain_is_constrained_in_its_last_task_as_in_its_first(sender, words):
    app = sender()
    with app.guard.request(words, constraints=[NO_ERASING]):
        last = app.steps("careful", "witness", "careful").delay()
    first = result(last.parent.parent)
    assert (first["erased"], first["request"], first["path"]) == (None, words, ["careful"])
    assert result(last) == {**first, "path": ["careful", "witness", "careful"]}
    with app.guard.request(words):
        assert result(app.steps("witness", "wiper").delay()) == "erased"


@pytest.mark.parametrize("limit", ["max_hops", "max_total_hops"])
@pytest.mark.parametrize("names", [("witness", "careful"), ("front", "back")], ids=str)
def test_a_chain_stops_as_a_loop_in_one_process_does(sender, limit, names):
    guard = make_guard(**{limit: 3})
    team = make_team(guard)
    with pytest.raises(HopLimitExceeded) as alone, guard.request(WORDS):
        for name in names * 4:
            team.agents[name]("go")
    app = sender(guard={limit: 3})
    with app.guard.request(WORDS) as request:
        with pytest.raises(HopLimitExceeded) as error:
            result(app.steps(*names * 4).delay())
        app.team.witness("the sender is not tripped")
    assert str(error.value) == str(alone.value)
    assert request.violations == ()


def test_a_chain_that_an_agent_sends_goes_on_from_that_agent(sender):
    app = sender()
    boss = app.guard.agent(lambda: app.steps("witness", "careful").delay(), name="boss")
    with app.guard.request(WORDS):
        assert result(boss())["path"] == ["boss", "witness", "careful"]


def test_agents_that_queue_each_other_stop(sender):
    app = sender(guard={"max_hops": 4})
    with app.guard.request(WORDS):
        task_id = app.team.triage("go")
    with pytest.raises(HopLimitExceeded, match=r"'triage' to 'billing' \(hop 5\)"):
        for _ in range(10):
            task_id = result(app.AsyncResult(task_id))


def test_callbacks_chords_replacements_and_every_kind_of_task_carry_it(sender):
    app = sender()
    tighten = app.signature("tighten", (None,))
    header = [app.signature("step", (None, "witness")) for _ in range(3)]
    with app.guard.request(WORDS, constraints=[NO_ERASING]):
        callback = app.step("careful")
        linked = callback.freeze()
        tighten.clone().apply_async(link=callback)
        joined = chord(header, app.step("careful")).delay()
        replaced = app.send_task("replaced", (None,))
        own = chain(tighten.clone(), app.signature("own_request", ("careful",))).delay()
        shared, audited = app.send_task("shared", retries=1), app.send_task("audited")
    for sent in (linked, joined, replaced, own, shared):
        assert (result(sent)["erased"], result(sent)["request"]) == (None, WORDS)
    assert result(linked)["constraints"] == result(own)["constraints"] == ["C1", "LATE"]
    assert result(joined)["path"] == result(replaced)["path"] == ["witness", "careful"]
    assert result(audited) == {"audited": [audited.id, ["C1"]]}


@pytest.mark.parametrize("errback", ["queued_errback", "inline_errback"])
def test_an_errback_runs_under_the_constraints_after_a_trip(sender, errback):
    app = sender()
    with app.guard.request(WORDS, constraints=[NO_ERASING]):
        sent = app.send_task("step", (None, "lost"), link_error=app.signature(errback))
    assert eventually(lambda: app.notes.lrange(f"errbacks:{sent.id}", 0, -1)) == [b"['C1']"]


def test_a_retry_is_no_new_hop_and_keeps_what_was_added(sender):
    app = sender(guard={"max_hops": 1, "max_total_hops": 1})
    boss = app.guard.agent(lambda: app.send_task("flaky", (3,)), name="boss")
    with app.guard.request(WORDS, constraints=[NO_ERASING]):
        seen = result(boss())
    assert (seen["hops"], seen["path"]) == (1, ["boss", "careful"])
    assert seen["constraints"] == ["C1", "TRY0", "TRY1", "TRY2"]


@pytest.mark.parametrize(
    ("agent", "error"), [("wiper", ToolBlocked), ("careless", HopLimitExceeded)]
)
def test_a_violation_is_not_retried(sender, agent, error):
    app = sender(guard={"max_hops": 1})
    with app.guard.request(WORDS, constraints=[NO_ERASING]):
        if agent == "careless":
            app.team.witness("one hop is left")
            app.team.careful("and now none")
        sent = app.send_task("stubborn", (agent,))
    with pytest.raises(error):
        result(sent)
    assert app.notes.get(f"tries:{sent.id}") == b"1"


def test_killing_a_worker_loses_no_constraint_and_spends_no_hop(sender):
    app = sender(guard={"max_hops": 1, "max_total_hops": 1})
    boss = app.guard.agent(lambda: app.send_task("slow"), name="boss")
    with app.guard.request(WORDS, constraints=[NO_ERASING]):
        sent = boss()
    (pid,) = eventually(lambda: app.notes.lrange(f"pids:{sent.id}", 0, -1))
    os.kill(int(pid), signal.SIGKILL)
    seen = result(sent)
    assert (seen["erased"], seen["hops"], seen["path"]) == (None, 1, ["boss", "careful"])
    assert len(set(app.notes.lrange(f"pids:{sent.id}", 0, -1))) == 2


def test_killing_the_whole_worker_leaves_the_task_to_the_next(sender, broker):
    url = f"{broker}/3"
    app = sender(url, guard={"max_hops": 1, "max_total_hops": 1})
    boss = app.guard.agent(lambda: app.send_task("slow"), name="boss")
    with app.guard.request(WORDS, constraints=[NO_ERASING]):
        sent = boss()
    with processes.worker(url, "--concurrency=1"):
        eventually(lambda: app.notes.llen(f"pids:{sent.id}"))
    time.sleep(1)
    with processes.worker(url, "--concurrency=1", VISIBILITY="1"):
        seen = result(sent)
    assert (seen["erased"], seen["hops"], seen["path"]) == (None, 1, ["boss", "careful"])


def test_a_task_with_no_envelope_is_in_no_request(sender):
    app = sender()
    with app.guard.request(WORDS):
        for _ in range(4):
            result(app.steps("witness").delay())
    with pytest.raises(NoRequest):
        result(app.steps("witness").delay())
    assert result(app.send_task("own_request", (None, "witness")))["request"] == "other words"


@pytest.mark.parametrize("header", ["hg1.AAAA", "", 7, None])
def test_a_bad_envelope_fails_the_task_before_its_body(sender, header):
    app = sender(guard={"keys": [OTHER_KEY]})
    with app.guard.request(WORDS) as request:
        header = request.snapshot() if header is None else header
    sent = app.send_task("stubborn", ("witness",), headers={"hopguard-envelope": header})
    with pytest.raises(EnvelopeRejected, match="another key"):
        result(sent)
    assert app.notes.get(f"tries:{sent.id}") is None


def test_a_strict_worker_on_threads_whose_store_is_down(sender, broker):
    url, down = f"{broker}/1", f"redis://127.0.0.1:{free_port()}"
    app = sender(url)
    strict = {"MAX_AGE": "2", "REQUIRE": "1", "STORE": down}
    with app.guard.request(WORDS):
        stale = app.steps("witness").delay()
    time.sleep(3.1)
    with processes.worker(url, "--pool=threads", **strict):
        with pytest.raises(EnvelopeRejected, match="older than max_age"):
            result(stale)
        with pytest.raises(EnvelopeRejected, match="require_envelope"):
            result(app.send_task("own_request", (None, "witness")))
        soon = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(seconds=5)
        with app.guard.request(WORDS):
            waiting = [
                app.steps("witness").apply_async(countdown=5),
                app.send_task("step", (None, "witness"), eta=soon),
                app.send_task("step", (None, "witness"), eta=soon.replace(tzinfo=None)),
                app.send_task("flaky", (1, 5)),
            ]
        assert [result(sent)["request"] for sent in waiting] == [WORDS] * 4
        with app.guard.request(LONG_WORDS), pytest.raises(ConnectionError, match="Redis is up"):
            result(app.steps("witness").delay())
    assert app.notes.get("steps") == b"3"


def test_a_sender_that_cannot_seal_sends_nothing(sender, broker):
    app = sender(f"{broker}/2", store=f"redis://127.0.0.1:{free_port()}")
    with app.guard.request(LONG_WORDS), pytest.raises(ConnectionError, match="Redis is up"):
        app.steps("witness").delay()
    assert app.notes.llen("celery") == 0


def test_an_eager_task_runs_in_the_senders_request(sender):
    app = sender()
    app.conf.task_always_eager = True
    with app.guard.request(WORDS, constraints=[NO_ERASING]):
        assert app.tasks["flaky"].delay(1).get()["constraints"] == ["C1"]
        assert app.tasks["step"](None, "careful")["erased"] is None


def test_only_the_app_can_be_instrumented(sender):
    app = sender()
    with pytest.raises(ConfigurationError, match="the Celery app"):
        hopguard.instrument(app.tasks["step"], app.guard)


def test_a_task_that_starts_no_agent_passes_on_the_sender_and_its_waiting_handoff(sender):
    app = sender(guard={"agents": ["witness"]})
    front = app.guard.agent(lambda: hopguard.Handoff("witness", context={"n": 1}), name="first")

    def send(hand_off):
        if hand_off:
            front()
        return chain(app.signature("tighten", (None,)), app.step("witness")).delay()

    boss = app.guard.agent(send, name="boss")
    with app.guard.request(WORDS):
        plain, handed = result(boss(False)), result(boss(True))
    assert plain["path"] == ["boss", "witness"]
    assert (handed["path"], handed["context"]) == (["boss", "first", "witness"], {"n": 1})


@pytest.mark.parametrize(
    ("options", "stop"),
    [
        ({"max_tool_repeats": 2}, ToolLoopDetected),
        ({"budget": Budget(tool_calls=2)}, BudgetExceeded),
        ({"budget": Budget(model_calls=2)}, BudgetExceeded),
        ({"budget": Budget(tokens=20)}, BudgetExceeded),
    ],
    ids=str,
)
def test_a_chain_shares_its_tool_counts_and_its_budget(sender, options, stop):
    app = sender(guard=options)
    with app.guard.request(WORDS):
        assert result(app.steps("reader", "reader").delay()) == ["next"]
        with pytest.raises(stop):
            result(app.steps("reader", "reader", "reader").delay())


def test_a_task_that_waited_past_the_time_budget_runs_no_agent(sender, monkeypatch):
    app = sender(guard={"budget": Budget(seconds=600)})
    with app.guard.request(WORDS):
        assert result(app.steps("looker").delay()) == "seen"
    Clock(monkeypatch).now = time.time() - 601
    with app.guard.request(WORDS), pytest.raises(BudgetExceeded, match="seconds=600"):
        result(app.steps("looker").delay())


def test_a_later_task_knows_which_tools_ran(sender):
    app = sender()
    with app.guard.request(WORDS, constraints=[{**NO_ERASING, "when": "!('look' in ran)"}]):
        last = app.steps("careful", "looker", "careful").delay()
    assert (result(last.parent.parent)["erased"], result(last)["erased"]) == (None, "erased")


@pytest.mark.parametrize(("tools", "erased"), [(["look"], None), (["erase"], "erased")])
def test_every_task_of_a_chain_inherits_the_senders_tools(sender, tools, erased):
    app = sender(guard={"inherit_tools": True})
    steps = app.steps("careful", "witness", "careful")
    with app.guard.request(WORDS):
        last = app.guard.agent(lambda: steps.delay(), name="boss", tools=tools)()
    assert (result(last.parent.parent)["erased"], result(last)["erased"]) == (erased, erased)


def test_retries_spend_the_budget(sender):
    app = sender(guard={"budget": Budget(tool_calls=2)})
    with app.guard.request(WORDS):
        assert result(app.send_task("flaky", (1,)))["erased"] == "erased"
        with pytest.raises(BudgetExceeded):
            result(app.send_task("flaky", (2,)))
