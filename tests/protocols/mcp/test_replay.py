"""A call that passes two gates is replayed as one."""

import pytest

from tests.protocols.mcp.serving import WORDS, say
from tests.protocols.mcp.test_servers import reach, shop
from tests.replay.recorder import recording

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("sends", [True, False])
async def test_a_call_at_a_second_gate_counts_once(kind, sends):
    with recording() as recorder:
        guard = recorder.guard(keys=["k" * 43 + "="])

        @guard.tool
        async def refund():
            return await say(client, "refund")

        reached = reach(shop(kind, guard), guard if sends else None)
        async with reached as client, guard.request(WORDS):
            assert await refund() == "Refunded 5."
        replayed = recorder.replay("max_hops = 1\nmax_tool_repeats = 1\nbudget.tool_calls = 1")
        assert replayed.status == 0
        assert all("another service" in gap["reason"] for gap in replayed.unjudged)
        assert recorder.replay("max_hops = 1\nbudget.tool_calls = 0").status == 1
        assert recorder.replay(recorder.draft()).status == 0
