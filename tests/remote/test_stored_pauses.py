"""A framework's pause, resumed under another guard as it would be in another process."""

import re
import uuid

import pytest
import redis
from cryptography.fernet import Fernet

from hopguard import EnvelopeRejected, Guard, HopLimitExceeded, ToolBlocked
from hopguard.adapters import Run
from tests.watching import TEXT

RULES = [
    {"id": "R1", "forbids": "refund", "description": "Not to card 4111."},
    {"id": "R2", "forbids": "close", "when": "!('verify' in ran)"},
]


@pytest.fixture
def store(redis_url):
    with redis.Redis.from_url(redis_url) as client:
        yield client


@pytest.fixture
def shared(store):
    return {
        "name": uuid.uuid4().hex,
        "max_hops": 1,
        "keys": [Fernet.generate_key()],
        "store": store,
    }


def pause(guard, text=TEXT):
    with guard.request(text, constraints=RULES):
        run = Run(guard, text)

        def body():
            billing = run.start_agent("billing", after=run.start_agent("triage"))
            billing.call_tool("verify", {}).end()
            run.pause(("thread", "1"))

        run.call(body)


def resume(guard, then, text=TEXT):
    run = Run(guard, text, resume=("thread", "1"))
    return run.call(lambda: then(run.start_agent("billing")))


def names_in(store):
    return set(store.keys("hopguard:pause:*"))


def test_the_constraints_the_path_and_what_ran_come_back(shared, store, caplog):
    pause(Guard(**shared))
    other = Guard(**shared)
    with pytest.raises(ToolBlocked, match="R1"):
        resume(other, lambda agent: agent.call_tool("refund", {}))
    with pytest.raises(HopLimitExceeded):
        resume(other, lambda agent: agent.run.start_agent("orders", after=agent))
    resume(other, lambda agent: agent.call_tool("close", {}).end())
    assert "doesn't know" not in caplog.text
    for name in names_in(store):
        assert not re.search(rb"\b4111\b", store.get(name)) and store.ttl(name) > 0


@pytest.mark.parametrize("lost", ["no_store", "other_words"])
def test_a_pause_that_is_not_found_starts_anew_and_says_so(shared, lost, caplog):
    pause(Guard(**shared))
    other, text = (Guard(max_hops=1), TEXT) if lost == "no_store" else (Guard(**shared), "Bo here.")
    assert resume(other, lambda agent: agent.package.constraints, text) == ()
    assert "a pause that this process doesn't know" in caplog.text


def test_one_users_pause_cannot_stand_for_anothers(shared, store):
    before = names_in(store)
    pause(Guard(**shared))
    (anns,) = names_in(store) - before
    pause(Guard(**shared), "Bo here.")
    (bos,) = names_in(store) - before - {anns}
    store.set(anns, store.get(bos), ex=60)
    with pytest.raises(EnvelopeRejected, match="stored pause"):
        resume(Guard(**shared), lambda agent: None)


def test_while_the_store_is_down_only_the_same_process_resumes(shared, tmp_path):
    shared["store"] = redis.Redis(unix_socket_path=str(tmp_path / "none"), retry=None)
    pause(guard := Guard(**shared))
    assert resume(guard, lambda agent: agent.package.hop) == 1
    with pytest.raises(ConnectionError, match="Redis is up"):
        resume(Guard(**shared), lambda agent: None)
    assert resume(Guard(**shared, mode="observe"), lambda agent: agent.package.hop) == 0
