"""gRPC, and version 0.3 of the protocol."""

import grpc
import httpx
import pytest
from a2a.client import ClientConfig, ClientFactory
from a2a.types import AgentInterface

import hopguard
from hopguard import EnvelopeRejected, HopLimitExceeded, ToolBlocked
from tests.protocols.a2a.calling import STYLES, WORDS, ask, card
from tests.protocols.a2a.serving import log, runs
from tests.remote.team import NO_ERASING, OTHER_KEY, make_guard

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("style", STYLES)]


@pytest.fixture(scope="module", autouse=True)
async def one_event_loop():
    """anyio keeps its loop while this is open.

    gRPC can report the end of a dropped stream after the test has returned. If the test's loop has
    closed by then, the next test gets the error.
    """
    yield


@pytest.fixture(params=[("GRPC", "1.0"), ("JSONRPC", "0.3")], ids="-".join)
def connect(request, billing, style):
    binding, version = request.param
    url = f"127.0.0.1:{log(billing, 'grpc')[0]}" if binding == "GRPC" else f"{billing}/agent/rpc"
    theirs = card(billing)
    del theirs.supported_interfaces[:]
    theirs.supported_interfaces.append(
        AgentInterface(url=url, protocol_binding=binding, protocol_version=version)
    )

    def connect(guard):
        config = ClientConfig(
            streaming=style == "streamed",
            polling=style == "polled",
            httpx_client=httpx.AsyncClient(trust_env=False, timeout=60),
            grpc_channel_factory=lambda target: grpc.aio.insecure_channel(
                target, [("grpc.enable_http_proxy", 0)]
            ),
            supported_protocol_bindings=[binding],
        )
        return hopguard.instrument(ClientFactory(config).create(theirs), guard)

    return connect


async def test_the_words_and_the_constraints_cross(connect):
    guard = make_guard()
    async with connect(guard) as client:
        with guard.request(WORDS, constraints=[NO_ERASING]):
            assert (await ask(client, "look")).facts["request"] == WORDS
            with pytest.raises(ToolBlocked):
                await ask(client, "erase")


async def test_a_stop_comes_back(connect, pair, tag):
    guard = make_guard(max_hops=1)
    async with connect(guard) as client:
        with pytest.raises(HopLimitExceeded), guard.request(WORDS):
            await ask(client, "bounce", tag=tag, style="blocking", binding="JSONRPC")
    assert runs(pair, tag) == 2


async def test_a_bad_envelope_runs_nothing(connect, billing, tag):
    guard = make_guard(keys=[OTHER_KEY])
    async with connect(guard) as client:
        with pytest.raises(EnvelopeRejected), guard.request(WORDS):
            await ask(client, tag=tag)
    assert log(billing, tag) == []
