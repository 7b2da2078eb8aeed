"""What ``instrument`` takes, and the agent's card."""

import subprocess
import sys

import pytest
from a2a.client import ClientConfig
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import InMemoryTaskStore

import hopguard
from hopguard import ConfigurationError, Guard
from tests.observability.servers import get
from tests.protocols.a2a.calling import card, connect
from tests.remote.team import make_guard

URL = "http://127.0.0.1"  # nothing is sent to it


class Idle(AgentExecutor):
    async def execute(self, context, event_queue): ...

    async def cancel(self, context, event_queue): ...


@pytest.mark.parametrize(
    ("path", "declares"), [("agent", True), ("legacy", True), ("plain", False), ("keyless", False)]
)
def test_the_served_card_declares_the_extension(billing, path, declares):
    served = get(f"{billing}/{path}/.well-known/agent-card.json")
    extensions = served["capabilities"].get("extensions", [])
    expected = [("urn:hopguard:a2a:envelope:v1", False)] * declares
    assert [(one["uri"], one.get("required", False)) for one in extensions] == expected


@pytest.mark.parametrize("instrumented_first", [True, False])
def test_a_signed_card_is_never_changed(caplog, instrumented_first):
    guard, signed = make_guard(), card(URL)
    if instrumented_first:
        assert hopguard.instrument(signed, guard) is signed
    signed.signatures.add(protected="e30", signature="e30")
    executor = hopguard.instrument(Idle(), guard, name="billing")
    DefaultRequestHandler(executor, InMemoryTaskStore(), signed)
    assert len(signed.capabilities.extensions) == instrumented_first
    assert ("before you sign it" in caplog.text) != instrumented_first


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (Idle, {}, "'name'"),
        (Idle, {"name": ""}, "the agent's name"),
        (Idle, {"name": "billing", "max_age": 0}, "max_age"),
        (Idle, {"name": "billing", "hosts": []}, "'hosts'"),
        (lambda: connect(URL), {"name": "billing"}, "'name'"),
        (lambda: connect(URL, make_guard()), {}, "already instrumented"),
        (lambda: Idle, {"name": "billing"}, "that you have made"),
        (ClientConfig, {}, "a Client, an AgentExecutor or an AgentCard"),
    ],
)
def test_misuse(make, options, message):
    with pytest.raises(ConfigurationError, match=message):
        hopguard.instrument(make(), make_guard(), **options)


def test_sending_or_requiring_an_envelope_needs_keys():
    with pytest.raises(ConfigurationError, match="keys"):
        connect(URL, Guard(max_hops=3))
    with pytest.raises(ConfigurationError, match="keys"):
        hopguard.instrument(Idle(), Guard(max_hops=3), name="billing", require_envelope=True)


def test_importing_the_adapter_does_not_import_the_sdk():
    code = "import sys, hopguard.adapters.a2a; print('a2a' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
