import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from hopguard import Guard, HopLimitExceeded, NoRequest
from hopguard.testing import Chains
from tests.chains.team import provider_for, team

ask = team(None)  # built before any fixture, as an app's guard is


def test_what_a_chain_holds(chains):
    ask("b c read")
    ask("erase")
    first, second = chains
    assert (first.guard, first.text, first.path) == ("desk", "b c read", ("a", "b", "c"))
    assert first.handoffs == [("a", "b"), ("b", "c")]
    assert (first.tools, first.blocked, first.violations) == (["read"], [], [])
    assert (second.tools, second.blocked) == ([], ["erase"])
    assert (len(chains), chains[0], chains.last) == (2, first, second)


def test_assertions_that_hold(chains):
    ask("b read")
    chains.assert_no_violations()
    chains.last.assert_path("a", "b")
    chains.last.assert_ran("read")
    ask("erase")
    assert chains.last.assert_blocked("erase", by="C1").tool == "erase"
    ask("b a b a")
    found = chains.last.assert_violation("hop_limit", sender="b", receiver="a")
    assert chains.last.assert_violation(HopLimitExceeded) is found


@pytest.mark.parametrize(
    ("text", "method", "arguments", "options", "message"),
    [
        ("b done", "path", ["a", "c"], {}, "Expected the path a > c, but it was a > b."),
        ("b done", "path", ["a"], {}, "but it was a > b."),
        ("erase", "no_violations", [], {}, "but found tool_blocked of C1 from a."),
        ("done", "violation", ["hop_limit"], {}, "Expected hop_limit, but found none."),
        ("erase", "violation", [HopLimitExceeded], {}, "Expected HopLimitExceeded, but found tool"),
        ("b a b a", "violation", ["hop_limit"], {"sender": "a"}, "found hop_limit from b to a."),
        ("b a b a", "violation", ["hop_limit"], {"receiver": "b"}, "Expected hop_limit to b,"),
        ("erase", "violation", ["tool_blocked"], {"constraint": "C2"}, "tool_blocked of C2,"),
        ("read", "blocked", ["read"], {}, "Expected read to be blocked, but it ran."),
        ("read", "blocked", ["erase"], {}, "but it was never called."),
        ("erase", "blocked", ["erase"], {"by": "C2"}, "by C2, but found tool_blocked of C1"),
        ("erase", "ran", ["erase"], {}, "Expected erase to run, but it was blocked."),
        ("b done", "restored", ["b"], {}, "restored for b, but it was present."),
    ],
)
def test_a_failed_assertion_draws_its_chain(chains, text, method, arguments, options, message):
    ask("d done")
    ask(text)
    with pytest.raises(AssertionError) as failure:
        getattr(chains.last, f"assert_{method}")(*arguments, **options)
    said, drawing = str(failure.value).split("\n\n")
    assert message in said
    assert drawing.startswith("desk: a")
    assert "── a" in drawing
    assert "hands to d" not in drawing


def test_an_observed_tool_is_not_blocked(chains):
    team(None, mode="observe")("erase")
    assert (chains.last.tools, chains.last.blocked) == (["erase"], [])
    chains.last.assert_violation("tool_blocked")


def test_no_request_at_all_is_no_pass(chains):
    with pytest.raises(AssertionError, match="No guarded request was made"):
        chains.assert_no_violations()


def test_a_call_outside_any_request_is_captured(chains):
    with pytest.raises(NoRequest):
        Guard(max_hops=1).tool(lambda: None, name="pay")()
    with pytest.raises(AssertionError, match="calls pay  REFUSED no_request"):
        chains.assert_no_violations()


def test_a_request_that_is_still_open(chains):
    guard = Guard(max_hops=1)
    with guard.request("go"):
        guard.tool(lambda: None, name="pay")()
        chains.last.assert_ran("pay")


def test_requests_in_threads_and_tasks(chains):
    guard = Guard(max_hops=1)

    @guard.agent
    async def a(task):
        await asyncio.sleep(0)

    async def main():
        await asyncio.gather(guard.arun("a", "one"), guard.arun("a", "two"))

    asyncio.run(main())
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(ask, ["b read", "c done"]))
    assert {chain.text: (chain.path, chain.tools) for chain in chains} == {
        "one": (("a",), []),
        "two": (("a",), []),
        "b read": (("a", "b"), ["read"]),
        "c done": (("a", "c"), []),
    }


def test_providers_are_left_as_they_were(monkeypatch):
    memory = InMemorySpanExporter()
    ask, before = team(provider_for(memory)), trace.get_tracer_provider()
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    with Chains() as chains:
        ask("read")
        assert trace.get_tracer_provider() is before
    assert not memory.get_finished_spans()
    ask("done")
    assert len(memory.get_finished_spans()) == 2
    assert [chain.tools for chain in chains] == [["read"]]
