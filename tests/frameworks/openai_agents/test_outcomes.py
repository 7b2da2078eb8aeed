"""How a stream's end is traced. The SDK runs it in a task, and keeps its error for the reader."""

import asyncio

import agents
import pytest

import hopguard
from hopguard.testing.conformance.outcomes import outcomes
from hopguard.testing.conformance.teams import bouncing, handoff, make_guard
from hopguard.testing.conformance.world import REQUEST
from tests.frameworks.openai_agents.driver import driver


def streamed(agent, then, **options):
    async def main():
        runner = hopguard.instrument(agents.Runner, make_guard(max_hops=20))
        await then(runner.run_streamed(agent, REQUEST, **options))

    asyncio.run(main())


async def read(result):
    async for _ in result.stream_events():
        pass


def test_a_failure_is_traced_before_anyone_reads_it(spans):
    async def read_late(result):
        await asyncio.wait([result.run_loop_task])
        assert outcomes(spans) == ["failed"]
        await read(result)

    with pytest.raises(agents.MaxTurnsExceeded):
        streamed(driver.build(bouncing(driver))[0], read_late, max_turns=2)


def test_an_error_that_the_app_handles_is_no_failure(spans):
    handlers = {"max_turns": lambda _: "Sorry."}
    streamed(driver.build(bouncing(driver))[0], read, max_turns=2, error_handlers=handlers)
    assert outcomes(spans) == ["finished"]


@pytest.mark.parametrize("kind", ["input", "output"])
def test_a_guardrails_tripwire_is_a_failure(kind, spans):
    trips = getattr(agents, f"{kind}_guardrail")(
        lambda *_: agents.GuardrailFunctionOutput(None, tripwire_triggered=True)
    )
    with pytest.raises(agents.AgentsException, match="tripwire"):
        config = agents.RunConfig(**{f"{kind}_guardrails": [trips]})
        streamed(driver.build(handoff())[0], read, run_config=config)
    assert outcomes(spans) == ["failed"]


def test_a_run_that_is_cancelled_after_its_turn_has_not_finished(spans):
    async def cancel(result):
        async for _ in result.stream_events():
            result.cancel("after_turn")

    streamed(driver.build(bouncing(driver))[0], cancel)
    assert outcomes(spans) == ["cancelled"]
