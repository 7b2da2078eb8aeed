"""Records requests to a file, and runs the commands on it."""

import copy
import io
import json
import tempfile
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter, SpanExportResult

from hopguard import Guard
from hopguard.cli import main


def command(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        status = main([str(argument) for argument in arguments])
    return SimpleNamespace(status=status, out=out.getvalue(), err=err.getvalue())


class OtlpLines(SpanExporter):
    """OpenTelemetry's own file exporter needs a newer SDK than some frameworks allow."""

    def __init__(self, path):
        self.path = path

    def export(self, spans):
        (span,) = spans
        kinds = {str: "stringValue", int: "intValue", bool: "boolValue", float: "doubleValue"}
        data = {
            "traceId": f"{span.context.trace_id:032x}",
            "spanId": f"{span.context.span_id:016x}",
            "parentSpanId": f"{span.parent.span_id:016x}" if span.parent else "",
            "startTimeUnixNano": str(span.start_time),
            "endTimeUnixNano": str(span.end_time),
            "status": {"code": span.status.status_code.value},
            "attributes": [
                {"key": key, "value": {kinds[type(value)]: value}}
                for key, value in span.attributes.items()
                if type(value) in kinds
            ],
        }
        group = {"scope": {"name": span.instrumentation_scope.name}, "spans": [data]}
        with self.path.open("a") as file:
            file.write(json.dumps({"resourceSpans": [{"scopeSpans": [group]}]}) + "\n")
        return SpanExportResult.SUCCESS


class Recorder:
    def __init__(self, folder):
        self.traces, self.policy = Path(folder, "traces.jsonl"), Path(folder, "policy.toml")
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(OtlpLines(self.traces)))

    def guard(self, **options):
        """By default, one that observes and has no rules."""
        options = {"max_hops": 100, "mode": "observe", **options}
        return Guard(**options, tracer_provider=self.provider)

    def enforcing(self, policy=None):
        """A live guard from this text or the last policy, and its violations as they were found."""
        if policy is not None:
            self.policy.write_text(policy, encoding="utf-8")
        found = []
        guard = Guard.from_file(self.policy, on_violation=lambda one: found.append(copy.copy(one)))
        return guard, found

    def run_replay(self, policy, *options):
        self.policy.write_text(policy, encoding="utf-8")
        return command("replay", self.policy, self.traces, *options)

    def replay(self, policy, *options):
        done = self.run_replay(policy, "--json", *options)
        assert done.err == ""
        result = SimpleNamespace(status=done.status, **json.loads(done.out))
        result.decisions = {
            (row["rule"], row["outcome"], row["agent"], row["target"]) for row in result.refusals
        }
        result.gaps = {gap["rule"] for gap in result.unjudged}
        return result

    def draft(self, *options):
        done = command("report", self.traces, "--policy", *options)
        assert (done.status, done.err) == (0, "")
        self.policy.write_text(done.out, encoding="utf-8")
        return done.out

    def edit_spans(self, change):
        """``change`` gets each span and its attributes. It returns False to drop the span."""
        lines = []
        for line in self.traces.read_text("utf-8").splitlines():
            document = json.loads(line)
            (span,) = document["resourceSpans"][0]["scopeSpans"][0]["spans"]
            attributes = {one["key"]: one["value"] for one in span["attributes"]}
            if change(span, attributes) is not False:
                span["attributes"] = [{"key": k, "value": v} for k, v in attributes.items()]
                lines.append(json.dumps(document) + "\n")
        self.traces.write_text("".join(lines), encoding="utf-8")

    def drop_notes(self):
        """Leaves the spans as a guard writes them that takes no notes."""
        self.edit_spans(lambda _, attributes: attributes.pop("hopguard.replay", None))


@contextmanager
def recording():
    with tempfile.TemporaryDirectory() as folder:
        recorder = Recorder(folder)
        try:
            yield recorder
        finally:
            recorder.provider.shutdown()


def assert_same_decisions(replayed, violations):
    """Compares a replay with a live guard, up to that guard's first stop or correction."""
    live = set()
    for found in violations:
        where = found.sender or "", found.tool or found.receiver or ""
        live.add((found.rule, found.outcome, *where))
        if found.outcome in ("stopped", "corrected"):
            break
    assert _placeless(replayed.decisions) == _placeless(live), (replayed.decisions, live)


def _placeless(decisions):
    """A budget may run out at a model call, which has no span."""
    return {one[:2] if one[0] == "budget" else one for one in decisions}
