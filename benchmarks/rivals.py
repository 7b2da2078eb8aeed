"""Another library's tracing decorator beside a hand-written span. Nothing is sent anywhere."""

import contextlib
import io
import sys
from importlib.metadata import version

from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from timing import (
    Discard,
    calls_of,
    compare,
    hand_written_tool,
    read_records,
    recording_provider,
    show,
)


def traceloop(exporter):
    from traceloop.sdk import Traceloop
    from traceloop.sdk.decorators import tool

    with contextlib.redirect_stdout(io.StringIO()):
        Traceloop.init(
            app_name="benchmark",
            api_endpoint="unused",  # spans go to the processor alone
            processor=SimpleSpanProcessor(exporter),
            telemetry_enabled=False,
            instruments=set(),
        )
    return tool()(read_records)


def logfire(exporter):
    import logfire

    processors = [SimpleSpanProcessor(exporter)]
    logfire.configure(send_to_logfire=False, console=False, additional_span_processors=processors)
    return logfire.instrument()(read_records)


def openinference(exporter):
    from openinference.instrumentation import OITracer, TraceConfig

    tracer = recording_provider(exporter).get_tracer("app")
    return OITracer(tracer, config=TraceConfig()).tool(read_records)


def main(package):
    exporter = Discard()
    decorators = {f.__name__: f for f in (traceloop, logfire, openinference)}
    theirs = decorators[package.split("-")[0]](exporter)
    by_hand = hand_written_tool(recording_provider().get_tracer("app"))
    result = compare(lambda: calls_of(theirs), lambda: calls_of(by_hand), 21)
    if not exporter.count:
        sys.exit(f"{package} recorded no span, so its time says nothing.")
    show(f"{package} {version(package)}", result)


if __name__ == "__main__":
    main(sys.argv[1])
