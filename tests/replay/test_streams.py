"""Drafting and replaying for an agent that returns a stream, which the guard leaves unread."""

import asyncio

import pytest

from hopguard import ToolBlocked
from hopguard._api.policy_file import tomllib
from tests.guard.test_later_work import AsyncChunks, Chunks, read
from tests.replay.test_draft import prose
from tests.watching import TEXT, relay

NO_TOOLS = "max_hops = 3\n[agents.billing]\ntools = []\n"


def chat(guard, tool="refund", kind="object"):
    """Serve one request, in which the app reads the stream and runs the tool that it names."""
    run = guard.tool(lambda: "done", name=tool)

    async def later():
        yield {"name": tool}

    async def awaited(task):
        return AsyncChunks(later())

    make = {
        "object": lambda task: Chunks(iter([{"name": tool}])),
        "awaited": awaited,
        "lazy": lambda task: Chunks(run() for _ in "a"),
    }
    billing = guard.agent(make[kind], name="billing")
    with guard.request(TEXT):
        (chunk,) = read(asyncio.run(billing(TEXT)) if kind == "awaited" else billing(TEXT))
        return chunk if kind == "lazy" else run()


@pytest.fixture(params=["object", "awaited", "lazy"])
def kind(request):
    return request.param


def test_the_draft_lets_the_recorded_request_through_and_says_what_it_left_out(recorder, kind):
    for _ in range(2):
        chat(recorder.guard(), kind=kind)
    draft = recorder.draft()
    guard, found = recorder.enforcing()
    assert (chat(guard, kind=kind), found) == ("done", [])
    assert "tools is not set: it returned a stream" in prose(draft)
    assert "Trust: 0 of the 2" in draft


def test_recording_again_as_the_draft_says_gives_the_list(recorder, kind):
    chat(recorder.guard(), kind=kind)
    assert 'tools = ["*"]' in prose(recorder.draft())
    recorder.traces.unlink()
    observing = recorder.guard()
    observing.declare("billing", tools=["*"])
    chat(observing, kind=kind)
    assert tomllib.loads(recorder.draft())["agents"]["billing"]["tools"] == ["refund"]
    assert chat(recorder.enforcing()[0], kind=kind) == "done"
    with pytest.raises(ToolBlocked):
        chat(recorder.enforcing()[0], "wipe", kind)


def test_a_replay_says_that_it_cannot_judge_the_list(recorder, kind):
    chat(recorder.guard(), kind=kind)
    assert recorder.replay(NO_TOOLS).gaps == {"tools"}
    assert recorder.replay(NO_TOOLS, "--strict").status == 1
    assert recorder.replay("max_hops = 3").gaps == set()


def test_a_stream_that_no_call_follows_hides_nothing(recorder):
    guard, stream = recorder.guard(), Chunks(iter("ab"))
    look = guard.tool(int, name="look")
    with guard.request(TEXT):
        assert relay(guard, "billing")(then=lambda: (look(), stream)[1]) is stream
    draft = recorder.draft()
    assert tomllib.loads(draft)["agents"]["billing"]["tools"] == ["look"]
    assert recorder.replay(draft).gaps == set()
