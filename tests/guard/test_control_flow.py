"""A framework's pause is no error, and a request that ends early says so."""

import asyncio
import builtins
import sys

import pytest

from hopguard import ConfigurationError
from hopguard.telemetry._control_flow import declare_control_flow
from tests.watching import TEXT, relay


class Steering(Exception):
    pass


class Pause(Steering):
    pass


declare_control_flow(Steering)

ENDS = [
    (Pause(), False, "paused"),
    (ValueError(), True, None),
    (asyncio.CancelledError(), False, "cancelled"),
    (KeyboardInterrupt(), False, "cancelled"),
    (SystemExit(1), False, "cancelled"),
    (SystemExit(0), False, None),
]
if sys.version_info >= (3, 11):
    group = builtins.ExceptionGroup
    ENDS += [
        (group("", [Pause(), group("", [Pause()])]), False, "paused"),
        (group("", [Pause(), ValueError()]), True, None),
    ]


@pytest.mark.parametrize(("error", "failed", "early"), ENDS, ids=repr)
def test_an_exception_through_a_tool_an_agent_and_a_workflow(telemetry, error, failed, early):
    guard = telemetry.guard()

    @guard.tool
    def pay():
        raise error

    with pytest.raises(type(error)), guard.request(TEXT):
        relay(guard, "till")(then=pay)
    marks = [(not span.status.is_ok, "error.type" in span.attributes) for span in telemetry.spans]
    assert marks == [(failed, failed)] * 3
    found = telemetry.span("invoke_workflow agents").attributes
    said = {name for name in ("paused", "cancelled") if found.get(f"hopguard.{name}")}
    assert said == {early} - {None}


def test_a_pause_in_a_stream_is_no_error(telemetry):
    guard = telemetry.guard()

    @guard.agent
    async def till(task):
        yield "One moment."
        raise Pause

    @guard.workflow
    async def serve(task):
        async for chunk in till(task):
            yield chunk

    async def read():
        return [chunk async for chunk in serve(TEXT)]

    with pytest.raises(Pause):
        asyncio.run(read())
    assert [span.status.is_ok for span in telemetry.spans] == [True, True]


def test_a_dropped_stream_is_cancelled(telemetry):
    @telemetry.guard().workflow
    def serve(task):
        yield from task

    stream = serve(TEXT)
    next(stream)
    stream.close()
    assert telemetry.span("invoke_workflow agents").attributes["hopguard.cancelled"] is True


def test_only_exception_classes_can_be_declared():
    with pytest.raises(ConfigurationError, match="exception classes, not 'GraphInterrupt'"):
        declare_control_flow("GraphInterrupt")
